"""The providers' caches as a simulated policy fills them, turn by turn."""

from typing import Any

import numpy as np

from kenroute.evaluation.runs.columns import Table


class Warming:
    """Arrays are [settings, rows]. `at` picks rows, and routes go by the table's names."""

    def __init__(self, table: Table, routes: set[str], settings: int) -> None:
        assert table.chains
        self._table, self._chains, self._rows = table, table.chains, np.arange(len(table))
        self.sizes = table.chains.sizes
        self._caches = {name: cache for name in routes if (cache := table.routes[name].cache)}
        self._numbers = {name: number for number, name in enumerate(table.routes)}
        shape = (settings, len(table))
        # After each row: the last row that the route was asked, and the route that served it.
        self._last = {name: np.full(shape, -1, np.int32) for name in self._caches}
        self._served = np.full(shape, -1, np.int16)

    def note(self, at: Any, called: dict[str, Any], taken: dict[str, Any]) -> None:
        """What became of these rows, whose parents have been noted."""
        for name, last in self._last.items():
            last[:, at] = np.where(called.get(name, False), self._rows[at], self._before(last, at))
        for name, rows in taken.items():
            self._served[:, at] = np.where(rows, self._numbers[name], self._served[:, at])

    def share(self, route: str, at: Any) -> np.ndarray:
        if route not in self._caches:
            return np.zeros((1, 1))
        return self._caches[route].warm_share(self._chains, at, self._before(self._last[route], at))

    def holds(self, route: str, at: Any) -> np.ndarray:
        return self._before(self._served, at) == self._numbers[route]

    def last_output(self, route: str, at: Any) -> np.ndarray:
        return self._table.routes[route].output_tokens[self._chains.parents[at]]

    def surcharges(self, at: Any) -> dict[str, np.ndarray]:
        return {
            name: cache.surcharge(self._chains, at, self._before(self._last[name], at))
            for name, cache in self._caches.items()
        }

    def _before(self, column: np.ndarray, at: Any) -> np.ndarray:
        parents = self._chains.parents[at]
        return np.where(parents >= 0, column[:, parents], -1)
