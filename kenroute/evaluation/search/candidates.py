"""The policies that a sweep tries: arrangements of routes and conditions, each with a grid of thresholds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations, product
from operator import getitem
from typing import Any

import numpy as np
from scipy.stats import qmc

from kenroute.cascades.plan import ADVANTAGES, Plan
from kenroute.errors import PolicyError
from kenroute.evaluation.fitting.selection import COVERAGE
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.simulation import COST_WEIGHT, Predictions, Slot, column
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
    settings: Mapping[Slot, np.ndarray]
    predictions: Predictions | None = None  # where its profile has heads of its own
    freedom: float | None = None  # how much it can fit to noise, in thresholds; by default, as many as it has

    def __len__(self) -> int:
        return len(next(iter(self.settings.values()), [0]))

    def some(self, start: int, stop: int) -> dict[Slot, np.ndarray]:
        return {slot: values[start:stop] for slot, values in self.settings.items()}

    def policy(self, index: int) -> Policy:
        policy = self.plan.policy
        blocks: Any = {route.name: route.model_dump(exclude_unset=True) for route in policy.routes}
        gate = policy.gate
        for slot, values in self.settings.items():
            if slot == COST_WEIGHT:
                gate = gate.changed(cost_weight=float(values[index]))
            else:
                *path, side = slot
                reduce(getitem, path, blocks)[side] = float(values[index])
        routes = []
        for route in policy.routes:
            keys = blocks[route.name]
            needed = {
                "when": route.when,
                "verify": route.verify,
                "second_opinions": route.verify and route.second_opinions,
                "verify_after": (route.verify or route.verified_if) and route.verify_after,
            }
            routes.append(Route.model_validate({key: keys[key] for key in keys if needed.get(key, True)}))
        return policy.changed(routes=tuple(routes), gate=gate)


def candidates(table: Table, profile: Profile, predictions: Predictions, routes: Sequence[Route]) -> list[Candidates]:
    """Every subset of these routes, under every scheme of conditions. The count grows fast, so give few routes."""
    unsearched = {"verified_if", "never_verified", "if_rejected"}
    routes = [Route.model_validate(route.model_dump(exclude=unsearched, exclude_unset=True)) for route in routes]
    subsets = (some for size in range(1, len(routes) + 1) for some in combinations(routes, size))
    shapes = [shape for some in subsets for shape in _shapes(table, profile, some)]
    distinct = {str([(r.name, r.when.model_dump(), r.verify.model_dump()) for r in shape]): shape for shape in shapes}
    return [found for shape in distinct.values() if (found := arrange(table, profile, predictions, shape))]


def arrange(table: Table, profile: Profile, predictions: Predictions, routes: Sequence[Route]) -> Candidates | None:
    """These routes, with a grid for every threshold in them. None where they cannot be measured."""
    policy = table.policy.changed(routes=tuple(routes))
    plan = recorded_plan(table, policy, profile)
    if plan is None:
        return None
    thresholds = dict(_thresholds(policy))
    if not thresholds:
        return Candidates(plan, {})
    settings = {}
    for (slot, (key, given)), levels in zip(thresholds.items(), _levels(len(thresholds)).T, strict=True):
        if key is None:
            values = 0.05 * np.expm1(levels**1.3 * np.log1p(_MAX_WEIGHT / 0.05))  # even near 0, then geometric
        elif key.name in ADVANTAGES:
            values = np.interp(levels, (0, 1), _MARGINS[key.name])
        else:
            values = np.sort(column(table, predictions, key))  # NaN goes last
            values = values[(levels * np.isfinite(values).sum()).astype(int)]
        settings[slot] = np.array([given, *rounded(values)])
    valid = np.ones(len(settings[slot]), bool)
    for slot in settings:
        if slot[-1] == "below" and (low := (*slot[:-1], "at_least")) in settings:
            valid &= settings[low] < settings[slot]
    return Candidates(plan, {slot: values[valid] for slot, values in settings.items()})


def recorded_plan(table: Table, policy: Policy, profile: Profile) -> Plan | None:
    """None unless the run and the profile hold the answers and the signals that the policy reads."""
    if any(route.stream and route.verify for route in policy.routes):
        return None
    try:
        plan = Plan(policy, profile)
    except PolicyError:
        return None
    if any(table.recorded_as(policy, route) not in table.routes for route in policy.all_routes):
        return None
    signals = table.with_opinions(policy).signals
    for read in plan.keys:
        rows = table.routes[read.scope].graded if REGISTRY[read.name].stage == "verify" and read.scope else slice(None)
        if read not in signals or signals[read].present[rows].mean() < COVERAGE:
            return None
    return plan


def rounded(values: Iterable[float]) -> list[float]:
    """Four digits read well in a policy, and it is the rounded value that is measured."""
    return [float(f"{value:.4g}") for value in values]


def gated(route: Route, when: str | None = None, verify: str | None = None) -> Route:
    """The route with a lower bound on these signals, and no other condition."""
    keys = route.model_dump(
        include={"name", "model", "retriever", "generation", "verify_after", "stream"}, exclude_unset=True
    )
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
        return open_ended + ([] if routes[-1].name == table.reference else list(schemes))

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
            shape = [r.changed(when=w, verify=v) for r, w, v in zip(order, when, verify, strict=True)]
            if all(route.when or route.verify or table.routes[route.name].refused.any() for route in shape[:-1]):
                yield shape


def _thresholds(policy: Policy) -> Iterator[tuple[Slot, tuple[Key | None, float]]]:
    """Each setting to search, with its signal and its value as written."""
    for route in policy.routes:
        for stage, condition in (("when", route.when), ("verify", route.verify)):
            for slot, name, bound in condition.terms((route.name, stage)):
                if name in ADVANTAGES:
                    yield COST_WEIGHT, (None, policy.gate.cost_weight)
                    if not route.verify or route is policy.routes[-1] or bound.below is not None:
                        continue
                for side, given in (("at_least", bound.at_least), ("below", bound.below)):
                    if given is not None:
                        yield (*slot, side), (policy.key(name, route), given)


@cache
def _levels(thresholds: int) -> np.ndarray:
    """[settings, thresholds], spread evenly over the unit cube."""
    return qmc.Sobol(thresholds, scramble=False).random_base2(_POINTS[min(thresholds, len(_POINTS) - 1)])


def _at_least(name: str | None) -> Condition:
    return Condition.model_validate({name: Bound(at_least=0.0)}) if name else _NONE
