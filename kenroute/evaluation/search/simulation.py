"""The route loop on whole columns, for many settings of one policy's thresholds at once.

It is here for speed alone. `replay` runs the real loop, and a test holds the two to the same routes and costs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from kenroute.cascades.plan import QUERY_TOKENS, Plan
from kenroute.evaluation.runs.columns import Costs, Table
from kenroute.policies.conditions import Condition
from kenroute.policies.schema import Route
from kenroute.signals.registry import REGISTRY, raw_signal
from kenroute.signals.signal import Key, Signal

# A threshold's place in a policy, such as ("direct", "verify", "glu", "at_least").
Place = tuple[str | int, ...]
COST_WEIGHT: Place = ("cost_weight",)
Predictions = Mapping[Key, np.ndarray]  # the calibrated signals, by row


@dataclass(frozen=True)
class Outcomes:
    """What one policy did with each row."""

    route: np.ndarray  # the number of the route among the table's; -1 where nothing was returned
    correct: np.ndarray
    cost: np.ndarray
    escalated: np.ndarray  # whether a model other than the small one was called


class Simulation:
    """Masks are [settings, rows], or [1, rows] while the settings make no difference."""

    def __init__(
        self, plan: Plan, table: Table, predictions: Predictions, settings: Mapping[Place, np.ndarray]
    ) -> None:
        self._plan, self._table, self._predictions, self._settings = plan, table, predictions, settings
        self._asked: dict[Key | str, list[np.ndarray]] = {}  # by signal or route: the masks under which it was paid
        self.taken: dict[str, np.ndarray] = {}
        left = np.ones((1, len(table)), bool)
        self.escalated = ~left
        small = table.policy.route(table.small).model
        for route in plan.policy.routes:
            columns = table.routes[route.name]
            rows = self._test(route.when, route, (route.name, "when"), left & ~columns.refused)
            self._ask(route.name, rows)
            if route.model != small:
                self.escalated = self.escalated | rows
            if route.verify:
                rows = rows & ~columns.blank
                for key in plan.captured(route.name):
                    self._ask(key, rows)
                rows = self._test(route.verify, route, (route.name, "verify"), rows)
            self.taken[route.name] = rows
            left = left & ~rows

    def payments(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each unit of work: where it is paid, and what it costs on each row."""
        units: dict[str, list[tuple[np.ndarray, list[np.ndarray]]]] = {}
        for item, masks in self._asked.items():
            for unit, cost in self._work(item).items():
                units.setdefault(unit, []).append((cost, masks))
        found = []
        for users in units.values():
            unit_cost = np.max([cost for cost, _ in users], axis=0)
            paid: dict[int, np.ndarray] = {}
            for cost, masks in users:
                everywhere = ((cost > 0) == (unit_cost > 0)).all()
                paid |= {id(m): m for m in (masks if everywhere else [mask & (cost > 0) for mask in masks])}
            found.append((reduce(np.logical_or, paid.values()), unit_cost))
        return found

    def outcomes(self) -> Outcomes:
        """Of the first setting."""
        names = list(self._table.routes)
        route, correct = np.full(len(self._table), -1), np.zeros(len(self._table), bool)
        for name, rows in self.taken.items():
            route[rows[0]] = names.index(name)
            correct |= rows[0] & self._table.routes[name].correct
        cost = sum((paid[0] * cost for paid, cost in self.payments()), np.zeros(len(route)))
        return Outcomes(route, correct, cost, self.escalated[0])

    def _work(self, item: Key | str) -> Costs:
        if isinstance(item, str):
            return self._table.routes[item].work
        return self._table.signals[item].work if item in self._table.signals else {}

    def _ask(self, item: Key | str, rows: np.ndarray) -> None:
        masks = self._asked.setdefault(item, [])
        if not any(mask is rows for mask in masks):
            masks.append(rows)

    def _setting(self, place: Place, given: float) -> np.ndarray:
        return self._settings[place][:, None] if place in self._settings else np.array([[given]])

    def _test(self, condition: Condition, route: Route, at: Place, rows: np.ndarray) -> np.ndarray:
        keys = {name: self._plan.policy.key(name, route) for name in condition.bounds}
        expensive = [name for name in keys if self._plan.is_expensive(keys[name])]
        for name in [name for name in keys if name not in expensive] + ["any"] + expensive:
            if name == "any":
                if not condition.any:
                    continue
                undecided = rows
                for number, alternative in enumerate(condition.any):
                    undecided = undecided & ~self._test(alternative, route, (*at, "any", number), undecided)
                rows = rows & ~undecided
                continue
            values, bound = self._value(keys[name], rows), condition.bounds[name]
            if bound.at_least is not None:
                rows = rows & (values >= self._setting((*at, name, "at_least"), bound.at_least))
            if bound.below is not None:
                rows = rows & (values < self._setting((*at, name, "below"), bound.below))
        return rows

    def _value(self, key: Key, rows: np.ndarray) -> np.ndarray:
        """Pays for the signal on these rows. NaN, which fails any bound, stands where it cannot be computed."""
        if isinstance(REGISTRY[key.name], Signal):
            for one in self._plan.gate if raw_signal(key.name).needs.source == "gate" else (key,):
                self._ask(one, rows)
            return column(self._table, self._predictions, key)
        if key.name == "advantage":
            return self._advantage(key, rows)
        for one in self._plan.fitted.inputs(key):
            rows = _where_known(rows, self._value(one, rows))
        return column(self._table, self._predictions, key)

    def _advantage(self, key: Key, rows: np.ndarray) -> np.ndarray:
        tokens = self._value(QUERY_TOKENS, rows)
        rows = _where_known(rows, tokens)
        weights, which = np.unique(self._setting(COST_WEIGHT, self._plan.policy.gate.cost_weight), return_inverse=True)
        worths = []
        for route in self._plan.rivals(key):
            refused = self._table.routes[route.name].refused
            confidence = self._value(Key("route_confidence", route.name), rows & ~refused if refused.any() else rows)
            worth = confidence - weights[:, None] * self._plan.fitted.expected_cost(route.name, tokens)  # type: ignore[arg-type]
            worths.append(np.where(refused, 0.0, worth))
            rows = _where_known(rows, worths[-1][0])
        return (worths[0] - reduce(np.maximum, worths[1:], np.zeros(1)))[which.ravel()]


def column(table: Table, predictions: Predictions, key: Key) -> np.ndarray:
    """A signal's value on each row, or a vector's first; NaN where there is none."""
    if key in table.signals:
        return np.where(table.signals[key].present, table.signals[key].values[:, 0], np.nan)
    agrees_with_itself = key.name == "route_confidence" and key.scope == table.run.grading.reference
    return predictions[key] if key in predictions else np.full(len(table), 1.0 if agrees_with_itself else np.nan)


def _where_known(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    unknown = np.isnan(values)
    return rows & ~unknown if unknown.any() else rows
