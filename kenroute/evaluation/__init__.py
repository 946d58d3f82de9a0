"""From your logs or questions to a policy with measured figures: `tune`, or its steps one by one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kenroute.evaluation.calibration import calibrate
    from kenroute.evaluation.recording import record
    from kenroute.evaluation.sweeping import sweep
    from kenroute.evaluation.tuning import tune

__all__ = ["calibrate", "record", "sweep", "tune"]

# Imported on first use, so that reading a question file loads neither scikit-learn nor the router.
_HOMES = {"calibrate": "calibration", "record": "recording", "sweep": "sweeping", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
