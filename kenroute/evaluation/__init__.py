"""From your logs or questions to a policy with measured figures: `tune`, or its steps one by one."""

from typing import TYPE_CHECKING

from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.evaluation.calibration import calibrate
    from kenroute.evaluation.recording import record
    from kenroute.evaluation.sweeping import sweep
    from kenroute.evaluation.tuning.tune import tune

__all__ = ["calibrate", "record", "sweep", "tune"]

# Imported on first use, so that reading a question file loads neither scikit-learn nor the router.
_HOMES = {
    "calibrate": "evaluation.calibration",
    "record": "evaluation.recording",
    "sweep": "evaluation.sweeping",
    "tune": "evaluation.tuning.tune",
}
__getattr__ = exports(__name__, _HOMES)
