"""A run as columns, one entry per row, for fitting and searching."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kenroute.cascades.needs import Work
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.applications import applications_of
from kenroute.evaluation.runs.caches import Cache, Chains, cache_unit, found_cold, measured_cache
from kenroute.evaluation.runs.groups import groups_of
from kenroute.evaluation.runs.run import Run, RunRow, links_of
from kenroute.fitting.readings import Costs, Grades, Readings, SignalColumns
from kenroute.grading.final import Final, same_answer
from kenroute.policies.fingerprints import in_policy
from kenroute.policies.schema import Policy, Route
from kenroute.records import Json, Usage
from kenroute.signals.signal import Key

_MOST_SETS = 100


@dataclass(frozen=True)
class RouteColumns(Grades):
    refused: np.ndarray  # it cannot take the row
    broken: np.ndarray  # empty, or not in the form that was asked for
    cut: np.ndarray  # broken only by a token limit of ours, which the last route may still serve
    calls: np.ndarray  # it calls a tool
    output_tokens: np.ndarray  # 0 where a log does not say
    better: np.ndarray  # than the reference's answer, by a judge
    work: Costs  # where the route has served the whole conversation
    has_text: bool  # on most rows, which a log of grades alone has not
    cache: Cache | None = None

    @property
    def score(self) -> np.ndarray:
        """1 for a right answer or a tie, 0 for a wrong or a worse one, and 2 for a better one."""
        return self.correct + self.better.astype(float)

    @property
    def cost(self) -> np.ndarray:
        return sum(self.work.values(), np.zeros(len(self.graded)))

    @property
    def mean_cost(self) -> float:
        return float(self.cost[self.graded].mean()) if self.graded.any() else 0.0


@dataclass(frozen=True)
class Table(Readings):
    """Its policy is the run's, less the routes that answered no row."""

    routes: Mapping[str, RouteColumns]
    run: Run
    rows: Sequence[RunRow]
    large: str  # the route that a user with no router would run: the baseline
    small: str
    agreements: "Agreements"  # on all of the run's rows
    places: np.ndarray  # each row's place among those
    applications: np.ndarray  # the name of each row's
    chains: Chains | None  # None where no cache plays a part

    @property
    def reference(self) -> str | None:
        return self.run.grading.reference

    @property
    def best(self) -> str:
        return max(self.routes, key=lambda name: (self.routes[name].score.mean(), -self.routes[name].mean_cost))

    @cached_property
    def by_application(self) -> dict[str, np.ndarray]:
        """The rows of each, the largest first."""
        return {name: self.applications == name for name, _ in Counter(self.applications).most_common(_MOST_SETS)}

    @property
    def large_cost(self) -> float:
        return float(self.routes[self.large].cost.mean())

    def take(self, mask: np.ndarray) -> "Table":
        if mask.all():
            return self

        def cut(work: Costs) -> Costs:
            return {unit: cost[mask] for unit, cost in work.items()}

        routes = {}
        for name, route in self.routes.items():
            arrays: dict[str, Any] = {k: v[mask] for k, v in vars(route).items() if isinstance(v, np.ndarray)}
            routes[name] = replace(route, **arrays, work=cut(route.work), cache=route.cache and route.cache.take(mask))
        signals = {
            key: SignalColumns(s.present[mask], s.values[mask], s.shape, cut(s.work)) for key, s in self.signals.items()
        }
        rows = [self.rows[i] for i in np.flatnonzero(mask).tolist()]
        own: Json = {name: getattr(self, name)[mask] for name in ("groups", "places", "applications")}
        chains = self.chains and self.chains.take(mask)
        return replace(self, rows=rows, routes=routes, signals=signals, chains=chains, **own)

    def recorded_as(self, policy: Policy, route: Route) -> str | None:
        """The table's name for a route of this policy. A second opinion needs no route there, but has one here."""
        if any(route.name == one.name for one in policy.routes):
            return route.name
        twin = self.policy.twin(route, route.model, self.policy.routes)
        return twin.name if twin else None

    def with_opinions(self, policy: Policy) -> "Table":
        """With `agreement` as it is under this policy's second opinions."""
        signals = {key: columns for key, columns in self.signals.items() if key.name != "agreement"}
        for route in policy.routes:
            others = [self.recorded_as(policy, opinion) for opinion in policy.opinions(route)]
            if others and all(name in self.routes for name in others):
                pairs = [self.agreements.between(route.name, str(name)) for name in others]
                share = np.mean(pairs, axis=0)[self.places]
                values = np.nan_to_num(share)[:, None]
                signals[Key("agreement", route.name)] = SignalColumns(~np.isnan(share), values, (), {})
        return replace(self, signals=signals)

    @property
    def complete(self) -> np.ndarray:
        """The rows on which every route is recorded."""
        return np.all([route.graded | route.refused for route in self.routes.values()], axis=0)

    @property
    def direct(self) -> str | None:
        """The route on which the gate's model answers from memory."""
        return next((route.name for route in self.policy.routes if self.policy.action(route) == "answer"), None)

    @cached_property
    def cost_scale(self) -> float:
        """The most expensive route's mean cost, or 1 where all are free."""
        return max(route.mean_cost for route in self.routes.values()) or 1.0

    @cached_property
    def baseline_cost(self) -> float:
        return self.routes[self.large].mean_cost or self.cost_scale

    def against(self, baseline: str) -> "Table":
        """With this route as the large one."""
        return replace(self, large=baseline, small=_small(self.policy, self.routes, baseline))


def tabulate(run: Run, among: Sequence[RunRow] | None = None) -> Table:
    """The rows that have a grade on some route."""
    recorded, among = run.policy.all_routes, run.rows if among is None else among
    grades = {row.key: [run.grade(row, route.name) for route in recorded] for row in among}
    rows = [row for row in among if any(grade is not None for grade in grades[row.key])]
    if not rows:
        raise InputError(f"{run.folder} has no graded answer yet; run `kenroute record` to its end")
    routes = {}
    for number, route in enumerate(recorded):
        marks = [grades[row.key][number] for row in rows]
        if any(mark is not None for mark in marks):
            routes[route.name] = _route(run, rows, route.name, marks)
    policy = run.policy.changed(
        routes=tuple(route for route in recorded if route.name in routes),
        gate=run.policy.gate.changed(model=run.policy.gate_model),
        caveat=None,
        certificate=None,
    )
    signals = {key: found for key in run.signals if in_policy(policy, key) and (found := _signal(run, rows, key))}
    larger = [route for route in policy.routes if route.model != policy.gate_model] or policy.routes
    large = max(reversed(larger), key=lambda route: routes[route.name].mean_cost).name
    large = str(run.grading.reference) if run.grading.reference in routes else large
    links = links_of(rows)
    groups, chains = groups_of(rows, links), None
    if max(links.parents) >= 0 or any(o.get("cached_tokens") for row in rows for o in row.outcomes.values()):
        chains = Chains.of(rows, links)
        routes = {name: _with_cache(run, rows, name, route, chains) for name, route in routes.items()}
    known = (Agreements(run, rows), np.arange(len(rows)), applications_of(rows, groups), chains)
    table = Table(policy, groups, routes, signals, run, rows, large, _small(policy, routes, large), *known)
    return table.with_opinions(policy)


def _with_cache(run: Run, rows: Sequence[RunRow], name: str, route: RouteColumns, chains: Chains) -> RouteColumns:
    spec = run.policy.models[run.policy.model_of(name)]
    if spec.in_process or not spec.rates or run.policy.cost_unit != "usd":
        return route
    usages = [draft.usage if (draft := run.draft(row, name)) else Usage() for row in rows]
    is_logged = np.array([name in row.outcomes for row in rows])
    cache, correction = measured_cache(usages, is_logged, spec.rates, chains, found_cold(rows))
    if not cache.per_token.any():
        return route
    return replace(route, cache=cache, work={**route.work, cache_unit(name): correction})


def _route(run: Run, rows: Sequence[RunRow], name: str, marks: Sequence[bool | None]) -> RouteColumns:
    drafts = [run.draft(row, name) for row in rows]
    return RouteColumns(
        graded=np.array([mark is not None for mark in marks]),
        refused=np.array([bool(draft and draft.error) for draft in drafts]),
        correct=np.array([bool(mark) for mark in marks]),
        broken=np.array([not draft or bool(draft.fault) for draft in drafts]),
        cut=np.array([bool(draft and draft.is_only_cut) for draft in drafts]),
        calls=np.array([bool(draft and draft.tool_calls) for draft in drafts]),
        output_tokens=np.array([draft.usage.output_tokens if draft else 0 for draft in drafts], float),
        better=np.array([run.is_better(row, name) for row in rows]),
        work=_costs([draft.work if draft and not draft.error else {} for draft in drafts]),
        has_text=sum(row.has_text(name) for row in rows) > len(rows) / 2,
    )


def _small(policy: Policy, routes: Mapping[str, RouteColumns], large: str) -> str:
    others = [route for route in policy.routes if route.name != large] or policy.routes
    return min(others, key=lambda route: (route.retriever is not None, routes[route.name].mean_cost)).name


def _signal(run: Run, rows: Sequence[RunRow], key: Key) -> SignalColumns | None:
    readings = [run.reading(row, key) for row in rows]
    found = {i: r.value for i, r in enumerate(readings) if r and not isinstance(r.value, KenrouteError)}
    shapes = Counter(getattr(value, "shape", ()) for value in found.values())
    if len(shapes) != 1:  # a vector whose size changes from row to row cannot be a feature
        return None
    shape, at = next(iter(shapes)), list(found)
    values = np.zeros((len(rows), int(np.prod(shape))), np.float32 if np.prod(shape) > 32 else np.float64)
    values[at] = np.reshape(list(found.values()), (len(at), -1))
    present = np.zeros(len(rows), bool)
    present[at] = np.isfinite(values[at]).all(axis=1)
    values[~present] = 0
    return SignalColumns(present, values, shape, _costs([reading.work if reading else {} for reading in readings]))


def _costs(works: Sequence[Work]) -> Costs:
    units = dict.fromkeys(unit for work in works for unit in work)
    return {unit: np.array([work.get(unit, 0.0) for work in works]) for unit in units}


class Agreements:
    """Which routes gave the same final answer. Each is worked out on first use, since most never are."""

    def __init__(self, run: Run, rows: Sequence[RunRow]) -> None:
        self._run, self._rows = run, rows
        self._finals: dict[str, list[Final | None]] = {}
        self._pairs: dict[frozenset[str], np.ndarray] = {}

    def between(self, route: str, other: str) -> np.ndarray:
        """By row: 1 or 0, and NaN where the run lacks either one's text."""
        pair = frozenset((route, other))
        if pair not in self._pairs:
            both = zip(self._of(route), self._of(other), strict=True)
            self._pairs[pair] = np.array([same_answer(a, b) if a and b else np.nan for a, b in both], float)
        return self._pairs[pair]

    def _of(self, route: str) -> list[Final | None]:
        if route not in self._finals:
            self._finals[route] = [self._run.final(row, route) for row in self._rows]
        return self._finals[route]
