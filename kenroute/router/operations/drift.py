"""Compares the calibrated signals of live queries with those that the profile was fitted on."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kenroute.messages.queries import Query
from kenroute.policies.operations import Drift
from kenroute.signals.signal import Key, Keys

_FALSE_ALARMS = 1e-3  # for each signal and window, from the window's sampling noise
_SLACK = 0.01  # a probability that moves by less has not moved, however narrow its distribution
_log = logging.getLogger(__name__)


def distance(values: Sequence[float], quantiles: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance between a sample and evenly spaced quantiles."""
    live, levels = np.sort(values), np.linspace(0, 1, len(quantiles))
    too_few = levels - np.searchsorted(live, quantiles + _SLACK, side="right") / len(live)
    too_many = np.searchsorted(live, quantiles - _SLACK, side="left") / len(live) - levels
    return float(max(too_few.max(), too_many.max(), 0.0))


class DriftWatch:
    def __init__(self, profile: Any, options: Drift, on_value: Callable[[Key, float], None]) -> None:
        self._profile, self._options, self._on_value = profile, options, on_value
        self._values: dict[Key, list[float]] = defaultdict(list)
        self._queries = 0
        # These three describe the last full window.
        self.distances: Mapping[Key, float] = {}
        self.drifted: Keys = ()
        self.warnings: tuple[str, ...] = ()

    def see(self, query: Query, predicted: Mapping[Key, float]) -> None:
        """What the profile gave for one more query, the values behind `advantage` too. For the shared loop only."""
        if query.documents:  # such queries take other routes
            return
        for key, value in predicted.items():
            if key.name not in ("expected_cost", "rival_confidence"):  # they move with the signals that are watched
                self._on_value(key, value)
                self._values[key].append(value)
        self._queries += 1
        if self._queries >= self._options.window:
            self._compare()
            self._values.clear()
            self._queries = 0

    def _compare(self) -> None:
        distances, warnings = {}, {}
        for key, values in self._values.items():
            quantiles = self._profile.quantiles.get(key)  # of its out-of-fold values on the fitting rows
            if quantiles is None or not self._profile.inputs(key):  # with no inputs it is a constant
                continue
            distances[key] = distance(values, quantiles)
            noise = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * len(values)))  # Dvoretzky-Kiefer-Wolfowitz
            # The profile saw every row. Queries that never reach the signal can shift it by up to their share.
            unseen = max(1 - len(values) / self._queries, 0.0)
            if distances[key] > max(self._options.distance, noise) + unseen:
                warnings[key] = (
                    f"{key} has drifted from the profile: its median over {len(values):,} recent queries is "
                    f"{np.median(values):.2f}, against {np.median(quantiles):.2f} when fitted (distance "
                    f"{distances[key]:.2f}). Record recent queries and calibrate again"
                )
                if key not in self.drifted:
                    _log.warning("%s", warnings[key])
        self.distances, self.drifted, self.warnings = distances, tuple(warnings), tuple(warnings.values())
