"""The route loop on whole columns, for many settings of one policy's thresholds at once.

It is here for speed alone. `replay` runs the real loop, and a test holds the two to the same routes and costs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain

import numpy as np

from kenroute.cascades.checkpoint import rest_unit
from kenroute.cascades.plan import ADVANTAGES, Plan, score_keys
from kenroute.cascades.staying import is_false_thrift
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.warming import Warming
from kenroute.fitting.readings import Costs
from kenroute.policies.conditions import Condition
from kenroute.policies.schema import Route
from kenroute.signals.profile import Profile
from kenroute.signals.registry import is_calibrated
from kenroute.signals.signal import Key

# A threshold's place in a policy, such as ("direct", "verify", "glu", "at_least").
Slot = tuple[str | int, ...]
COST_WEIGHT: Slot = ("cost_weight",)
Item = Key | str | tuple[str, str]
Predictions = Mapping[Key, np.ndarray]  # the calibrated signals, by row


@dataclass(frozen=True)
class Outcomes:
    """What one policy did with each row."""

    route: np.ndarray  # the number of the route among the table's; -1 where nothing was returned
    correct: np.ndarray
    cost: np.ndarray
    escalated: np.ndarray  # whether a model other than the small one was called

    def score(self, table: Table) -> np.ndarray:
        """As a route's: a win over the reference counts too."""
        better = np.column_stack([*(route.better for route in table.routes.values()), np.zeros(len(table), bool)])
        return self.correct + better[np.arange(len(table)), self.route].astype(float)

    def checked(self, table: Table) -> np.ndarray:
        """The rows whose answer a grader saw, which a reference's is not."""
        return np.isin(self.route, [n for n, name in enumerate(table.routes) if name != table.reference])


class Simulation:
    """Masks are [settings, rows], or [1, rows] while the settings make no difference."""

    def __init__(self, plan: Plan, table: Table, predictions: Predictions, settings: Mapping[Slot, np.ndarray]) -> None:
        self._plan, self._predictions, self._settings = plan, predictions, settings
        self._table = table = table.with_opinions(plan.policy)
        self._column = cache(partial(column, table, predictions))
        self.opinions = {
            route.name: [str(table.recorded_as(plan.policy, one)) for one in plan.policy.opinions(route)]
            for route in plan.policy.routes
        }
        self.checked = {route.name for route in plan.policy.routes if route.verify}
        self._warming: Warming | None = None
        asked = {*self.opinions, *chain(*self.opinions.values())}
        if table.chains and any(name in table.routes and table.routes[name].cache for name in asked):
            # What a turn does depends on the turns before it, so those are settled first.
            self._warming = Warming(table, asked & table.routes.keys(), len(next(iter(settings.values()), [0])))
            for level in table.chains.levels[:-1]:
                self._walk(level)
                self._warming.note(level, self._called(), self.taken)
        self._walk(slice(None))

    def _walk(self, at: np.ndarray | slice) -> None:
        plan, table, self._at = self._plan, self._table, at
        # By signal, route, or (route, unit of work): the masks under which it was paid.
        self._asked: dict[Item, list[np.ndarray]] = {}
        self.drafted: dict[str, np.ndarray] = {}  # on its own turn
        self.taken: dict[str, np.ndarray] = {}
        left = np.ones((1, len(table.groups[at])), bool)
        self.escalated = ~left
        small = table.policy.model_of(table.small)
        wary = dict.fromkeys(plan.policy.models, ~left)  # where a model may give only a verified answer
        for route in plan.policy.routes:
            if route.abstain:
                left = left & ~self._test(route.when, route, (route.name, "when"), left)
                continue
            is_wary = bool(wary[route.model].any())
            admitted = left & ~wary[route.model] if is_wary and not route.can_verify else left
            admitted = self._not_staying(route, admitted)
            drafted = self._test(route.when, route, (route.name, "when"), admitted & ~self._refused(route))
            for name in (route.name, *self.opinions[route.name]):
                self._ask(name, drafted)
                if table.policy.model_of(name) != small:
                    self.escalated = self.escalated | drafted
            taken = self._verified(route, drafted, wary[route.model] if is_wary else None)
            if route.if_rejected == "verified":
                wary[route.model] = wary[route.model] | (drafted & ~taken)
            if route.verify_after:
                self._ask((route.name, rest_unit(route.name)), taken)
            self.drafted[route.name], self.taken[route.name] = drafted, taken
            left = left & ~(drafted if route.if_rejected == "abstain" else taken)

    def called(self) -> np.ndarray:
        """[rows, the table's routes]: which were asked, be it for a second opinion. Of the first setting."""
        called, nowhere = self._called(), np.zeros((1, len(self._table)), bool)
        return np.column_stack([called.get(route, nowhere)[0] for route in self._table.routes])

    def surcharge(self) -> np.ndarray:
        """What each row pays for finding a cache colder than its route alone would have left it."""
        total, called = np.zeros((1, len(self._table))), self._called()
        for route, amounts in self._warming.surcharges(slice(None)).items() if self._warming else ():
            total = total + called[route] * amounts
        return total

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
        cost = sum((paid[0] * cost for paid, cost in self.payments()), self.surcharge()[0])
        return Outcomes(route, correct, cost, self.escalated[0])

    def _called(self) -> dict[str, np.ndarray]:
        return {item: reduce(np.logical_or, masks) for item, masks in self._asked.items() if isinstance(item, str)}

    def _refused(self, route: Route) -> np.ndarray:
        names = (route.name, *self.opinions[route.name])
        return reduce(np.logical_or, (self._table.routes[name].refused[self._at] for name in names))

    def _not_staying(self, route: Route, rows: np.ndarray) -> np.ndarray:
        warming, at = self._warming, self._at
        if not warming:
            return rows
        for holder in self._plan.holders(route):
            own, held = ((self._plan.rates[one.name], warming.share(one.name, at)) for one in (route, holder))
            is_dearer = is_false_thrift(own, held, warming.sizes[at], warming.last_output(holder.name, at))
            rows = rows & ~(is_dearer & warming.holds(holder.name, at) & ~self._refused(holder))
        return rows

    def _verified(self, route: Route, rows: np.ndarray, wary: np.ndarray | None) -> np.ndarray:
        columns = self._table.routes[route.name]
        is_final, calls = self._plan.policy.is_final(route), columns.calls[self._at]
        broken = columns.broken[self._at] & ~columns.cut[self._at] if is_final else columns.broken[self._at]
        if (route.verify or not is_final) and broken.any():
            rows = rows & ~broken
        if not (route.verify or route.verified_if):
            return rows
        unjudged = None
        if calls.any() and not self._plan.verifies_calls(route):
            unjudged, rows = rows & calls, rows & ~calls
        for key in self._plan.captured(route.name):
            self._ask(key, rows)
        rows = self._test(route.verify, route, (route.name, "verify"), rows)
        if not route.never_verified:
            verified = self._test(route.verified_if, route, (route.name, "verified_if"), rows)
            rows = rows if wary is None else verified | (rows & ~wary)
        return rows if unjudged is None else rows | unjudged

    def _work(self, item: Item) -> Costs:
        if isinstance(item, Key):
            return self._table.signals[item].work if item in self._table.signals else {}
        if isinstance(item, str):
            return {unit: cost for unit, cost in self._table.routes[item].work.items() if unit != rest_unit(item)}
        return {unit: cost for unit, cost in self._table.routes[item[0]].work.items() if unit == item[1]}

    def _ask(self, item: Item, rows: np.ndarray) -> None:
        masks = self._asked.setdefault(item, [])
        if not any(mask is rows for mask in masks):
            masks.append(rows)

    def _setting(self, slot: Slot, given: float) -> np.ndarray:
        return self._settings[slot][:, None] if slot in self._settings else np.array([[given]])

    def _test(self, condition: Condition, route: Route, at: Slot, rows: np.ndarray) -> np.ndarray:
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
        if not is_calibrated(key.name):
            for one in self._plan.read_with(key):
                self._ask(one, rows)
            return self._column(key)[self._at]
        if key.name in ADVANTAGES:
            return self._advantage(key, rows)
        for one in self._plan.fitted.inputs(key):
            rows = _where_known(rows, self._value(one, rows))
        return self._column(key)[self._at]

    def _advantage(self, key: Key, rows: np.ndarray) -> np.ndarray:
        gate = self._plan.policy.gate
        weights = self._setting(COST_WEIGHT, gate.cost_weight).ravel()
        which: np.ndarray | slice = slice(None)
        if not self._warming:  # settings with one weight then have one advantage
            weights, which = np.unique(weights, return_inverse=True)
        scores, is_open = [], np.ones(rows.shape[1], bool)  # open: no route so far ends the row's walk
        for route in self._plan.rivals(key):
            counts = is_open & ~self._refused(route)
            asked = rows if counts.all() else rows & counts
            chance, cost = (self._value(one, asked) if one else np.zeros(1) for one in score_keys(key, route.name))
            if self._warming and route.name in self._plan.rates and score_keys(key, route.name)[1]:
                sizes, share = self._warming.sizes[self._at], self._warming.share(route.name, self._at)
                cost = cost - self._plan.saved(route.name, sizes, share)
            scores.append(np.where(counts, chance - weights[:, None] * cost, -np.inf))
            rows = _where_known(rows, scores[-1][0])
            if self._plan.ends_walk(route) and not (is_open := is_open & ~counts).any():
                break
        best = reduce(np.maximum, scores[1:], np.full((1, 1), 0.0 if gate.may_abstain else -np.inf))
        with np.errstate(invalid="ignore"):  # on a row that neither the route nor a rival can take
            advantage = scores[0] - best
        return np.where(advantage == np.inf, 1.0, advantage)[which]


def column(table: Table, predictions: Predictions, key: Key) -> np.ndarray:
    """A signal's value on each row, or a vector's first; NaN where there is none."""
    if key in table.signals:
        return np.where(table.signals[key].present, table.signals[key].values[:, 0], np.nan)
    if key in predictions:
        return predictions[key]
    return np.full(len(table), 1.0 if Profile(reference=table.reference).is_certain(key) else np.nan)


def _where_known(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    unknown = np.isnan(values)
    return rows & ~unknown if unknown.any() else rows
