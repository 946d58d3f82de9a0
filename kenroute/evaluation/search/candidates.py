"""The policies that a sweep tries: arrangements of routes and conditions, each with a grid of thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy.stats import qmc

from kenroute.cascades.plan import ADVANTAGES, Plan
from kenroute.errors import PolicyError
from kenroute.evaluation.fitting.selection import COVERAGE
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.simulation import COST_WEIGHT, Place, Predictions, column
from kenroute.policies.conditions import Bound, Condition
from kenroute.policies.schema import Policy, Route
from kenroute.signals.profile import Profile
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Key

_POINTS = (0, 6, 8, 8, 9)  # log2 of a grid's size, by its number of thresholds
_MAX_WEIGHT = 8.0
# `advantage` has a margin only on a route that verifies, where a failed try costs no more than the draft.
_MARGINS = {"advantage": (-0.25, 0.1), "answer_advantage": (-0.05, 0.1)}
_NONE = Condition.model_validate({})


@dataclass(frozen=True)
class Candidates:
    """A policy, and the settings to try in it: for each threshold, one value per setting."""

    plan: Plan
    settings: Mapping[Place, np.ndarray]
    predictions: Predictions | None = None  # where its profile has heads of its own
    freedom: float | None = None  # how much it can fit to noise, in thresholds; by default, as many as it has

    def __len__(self) -> int:
        return len(next(iter(self.settings.values()), [0]))

    def some(self, start: int, stop: int) -> dict[Place, np.ndarray]:
        return {place: values[start:stop] for place, values in self.settings.items()}

    def policy(self, index: int) -> Policy:
        policy, values = self.plan.policy, {place: float(column[index]) for place, column in self.settings.items()}
        routes = []
        for route in policy.routes:
            keys = route.model_dump(exclude={"when", "verify"}, exclude_unset=True)
            for name, needed in (
                ("second_opinions", route.verify),
                ("verify_after", route.verify or route.verified_if),
            ):
                if not (needed and keys.get(name)):
                    keys.pop(name, None)
            for stage, condition in (("when", route.when), ("verify", route.verify)):
                keys |= {stage: _filled(condition, (route.name, stage), values)} if condition else {}
            routes.append(Route.model_validate(keys))
        gate = policy.gate.model_copy(update={"cost_weight": values[COST_WEIGHT]} if COST_WEIGHT in values else {})
        return policy.changed(routes=tuple(routes), gate=gate)


def candidates(table: Table, profile: Profile, predictions: Predictions, routes: Sequence[Route]) -> list[Candidates]:
    """Every subset of these routes, under every scheme of conditions. The count grows fast, so give few routes."""
    unsearched = {"verified_if", "if_rejected"}
    routes = [Route.model_validate(route.model_dump(exclude=unsearched, exclude_unset=True)) for route in routes]
    subsets = (some for size in range(1, len(routes) + 1) for some in combinations(routes, size))
    shapes = [shape for some in subsets for shape in _shapes(table, profile, some)]
    distinct = {str([(r.name, r.when.model_dump(), r.verify.model_dump()) for r in shape]): shape for shape in shapes}
    return [found for shape in distinct.values() if (found := arrange(table, profile, predictions, shape))]


def arrange(table: Table, profile: Profile, predictions: Predictions, routes: Sequence[Route]) -> Candidates | None:
    """None where the run or the profile lacks a signal that these routes read."""
    policy = table.policy.changed(routes=tuple(routes))
    try:
        plan = Plan(policy, profile)
    except PolicyError:
        return None
    if not is_recorded(table, plan):
        return None
    thresholds = dict(_thresholds(policy))
    if not thresholds:
        return Candidates(plan, {})
    settings = {}
    for (place, (key, given)), levels in zip(thresholds.items(), _levels(len(thresholds)).T, strict=True):
        if key is None:
            values = 0.05 * np.expm1(levels**1.3 * np.log1p(_MAX_WEIGHT / 0.05))  # even near 0, then geometric
        elif key.name in ADVANTAGES:
            values = np.interp(levels, (0, 1), _MARGINS[key.name])
        else:
            values = np.sort(column(table, predictions, key))  # NaN goes last
            values = values[(levels * np.isfinite(values).sum()).astype(int)]
        settings[place] = np.array([given, *rounded(values)])
    valid = np.ones(len(settings[place]), bool)
    for place in settings:
        if place[-1] == "below" and (low := (*place[:-1], "at_least")) in settings:
            valid &= settings[low] < settings[place]
    return Candidates(plan, {place: values[valid] for place, values in settings.items()})


def is_recorded(table: Table, plan: Plan) -> bool:
    """Whether the run holds the answers and the signals that the plan reads."""
    if any(table.recorded_as(plan.policy, route) not in table.routes for route in plan.policy.all_routes):
        return False
    signals = table.with_opinions(plan.policy).signals
    for read in plan.keys:
        rows = table.routes[read.scope].graded if REGISTRY[read.name].stage == "verify" and read.scope else slice(None)
        if read not in signals or signals[read].present[rows].mean() < COVERAGE:
            return False
    return True


def rounded(values: Iterable[float]) -> list[float]:
    """Four digits read well in a policy, and it is the rounded value that is measured."""
    return [float(f"{value:.4g}") for value in values]


def gated(route: Route, when: str | None = None, verify: str | None = None) -> Route:
    """The route with a lower bound on these signals, and no other condition."""
    keys = route.model_dump(include={"name", "model", "retriever", "generation", "verify_after"}, exclude_unset=True)
    keys |= {stage: _at_least(name) for stage, name in (("when", when), ("verify", verify)) if name}
    return Route.model_validate(keys)


def _shapes(table: Table, profile: Profile, routes: Sequence[Route]) -> Iterator[Sequence[Route]]:
    def informative(name: str, route: Route) -> bool:
        head = profile.heads.get(table.policy.key(name, route))
        return bool(head and head.inputs)

    def confidence(route: Route) -> str | None:
        names = ["confidence", "route_confidence"] if route.name == table.direct else ["route_confidence"]
        return next((name for name in names if informative(name, route)), None)

    def check(route: Route) -> str | None:
        if informative("answer_confidence", route):
            return "answer_confidence"
        return next((name for name in ("glu", "mean_logprob") if Key(name, route.name) in table.signals), None)

    def options(*schemes: Sequence[Condition]) -> list[Sequence[Condition]]:
        # A condition on the last route declines or abstains; a reference cannot be doubted.
        open_ended = [[*scheme[:-1], _NONE] for scheme in schemes]
        return open_ended + ([] if routes[-1].name == table.run.grading.reference else list(schemes))

    def searched(route: Route, otherwise: str | None = None) -> Condition:
        return _at_least("retrieval_score" if route.retriever else otherwise)

    whens = [[_NONE] * len(routes)] + options(
        [_at_least("advantage") for _ in routes],
        [_at_least(confidence(route)) for route in routes],
        [searched(route) for route in routes],
        [route.when for route in routes],
    )
    orders = [(routes, whens)]
    # A search is cheaper than the gate, so a query with a relevant passage can be spared the gate altogether.
    early = [*sorted(routes[:-1], key=lambda route: route.retriever is None), routes[-1]]
    if early[0].retriever:
        others = ([None] * len(early), [confidence(route) for route in early], ["advantage"] * len(early))
        orders.append((early, options(*([*map(searched, early, names)] for names in others))))
    for order, whens in orders:
        verifies = options([_at_least(check(route)) for route in order], [route.verify for route in order])
        for when, verify in product(whens, [[_NONE] * len(order), *verifies]):
            shape = [r.model_copy(update={"when": w, "verify": v}) for r, w, v in zip(order, when, verify, strict=True)]
            if all(route.when or route.verify or table.routes[route.name].refused.any() for route in shape[:-1]):
                yield shape


def _thresholds(policy: Policy) -> Iterator[tuple[Place, tuple[Key | None, float]]]:
    """Each setting to search, with its signal and its value as written."""
    for route in policy.routes:
        for stage, condition in (("when", route.when), ("verify", route.verify)):
            for place, name, bound in condition.terms((route.name, stage)):
                if name in ADVANTAGES:
                    yield COST_WEIGHT, (None, policy.gate.cost_weight)
                    if not route.verify or route is policy.routes[-1] or bound.below is not None:
                        continue
                for side, given in (("at_least", bound.at_least), ("below", bound.below)):
                    if given is not None:
                        yield (*place, side), (policy.key(name, route), given)


@cache
def _levels(thresholds: int) -> np.ndarray:
    """[settings, thresholds], spread evenly over the unit cube."""
    return qmc.Sobol(thresholds, scramble=False).random_base2(_POINTS[min(thresholds, len(_POINTS) - 1)])


def _at_least(name: str | None) -> Condition:
    return Condition.model_validate({name: Bound(at_least=0.0)}) if name else _NONE


def _filled(condition: Condition, at: Place, values: Mapping[Place, float]) -> dict[str, Any]:
    plain: dict[str, Any] = {
        name: {
            side: values.get((*at, name, side), given) for side, given in bound.model_dump(exclude_none=True).items()
        }
        for name, bound in condition.bounds.items()
    }
    if condition.any:
        plain["any"] = [_filled(one, (*at, "any", number), values) for number, one in enumerate(condition.any)]
    return plain
