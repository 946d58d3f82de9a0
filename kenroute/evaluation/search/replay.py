"""Drives the serving loop from a run, so that what a sweep reports is what serving does."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from kenroute.cascades.driver import drive
from kenroute.cascades.needs import Draft, Reading
from kenroute.cascades.plan import Plan
from kenroute.errors import SignalError, Unsupported
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.runs.run import Run, RunRow
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key, Value

_BATCH = 500  # rows whose walks are in memory at once
_ABSENT = Reading(SignalError("it was not recorded"))


class RecordedSupplier:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.answered: dict[str, set[str]] = {}  # by row: the routes that were asked for an answer

    def admit(self, route: str, rows: Sequence[RunRow]) -> list[Unsupported | None]:
        errors = [self._draft(row, route).error for row in rows]
        return [error if isinstance(error, Unsupported) else None for error in errors]

    def read(self, keys: Sequence[Key], rows: Sequence[RunRow]) -> list[dict[Key, Reading]]:
        return [{key: self._run.reading(row, key) or _ABSENT for key in keys} for row in rows]

    def answer(self, route: str, rows: Sequence[RunRow]) -> list[Draft]:
        for row in rows:
            self.answered.setdefault(row.key, set()).add(route)
        return [self._draft(row, route) for row in rows]

    def _draft(self, row: RunRow, route: str) -> Draft:
        return self._run.draft(row, route) or Draft(error=Unsupported("it was not recorded"))


class _Unwarned(Profile):
    def caveats(self, key: Key, values: Mapping[Key, Value]) -> tuple[str, ...]:
        return ()  # they change no route, and would double the time


class _Remembering(Plan):
    """The loop asks these for every row."""

    def __init__(self, policy: Policy, profile: Profile) -> None:
        super().__init__(policy, _Unwarned(profile.heads, costs=profile.costs, reference=profile.reference))
        self.is_expensive, self.captured = cache(self.is_expensive), cache(self.captured)  # type: ignore[method-assign]


def replay(policy: Policy, profile: Profile, table: Table) -> tuple[Outcomes, np.ndarray]:
    """Also gives each row's seconds: those recorded for the work that the policy did."""
    plan = _Remembering(policy, profile)
    supplier, names = RecordedSupplier(table.run), list(table.routes)
    route, cost, seconds = [], [], []
    for start in range(0, len(table), _BATCH):
        rows = table.rows[start : start + _BATCH]
        for row, walk in zip(rows, drive(plan, supplier, rows), strict=True):
            route.append(names.index(walk.route.name) if walk.route else -1)
            cost.append(walk.cost)
            seconds.append(sum(table.run.seconds[row.query].get(unit, 0.0) for unit in walk.work))
    correct = [number >= 0 and table.routes[names[number]].correct[i] for i, number in enumerate(route)]
    small = table.policy.route(table.small).model
    larger = {one.name for one in policy.routes if one.model != small}
    escalated = [bool(larger & supplier.answered.get(row.key, set())) for row in table.rows]
    return Outcomes(np.array(route), np.array(correct), np.array(cost), np.array(escalated)), np.array(seconds)
