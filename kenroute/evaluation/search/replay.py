"""Drives the serving loop from a run, so that what a sweep reports is what serving does."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from kenroute.cascades.driver import drive
from kenroute.cascades.needs import Draft, Reading
from kenroute.cascades.plan import Plan
from kenroute.errors import SignalError, Unsupported
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key, Value

_BATCH = 500  # rows whose walks are in memory at once
_ABSENT = Reading(SignalError("it was not recorded"))


class RecordedSupplier:
    """Its rows are places in the table."""

    def __init__(self, table: Table, policy: Policy) -> None:
        self._table, self._run = table.with_opinions(policy), table.run
        self._names = {route.name: table.recorded_as(policy, route) for route in policy.all_routes}
        self.answered: dict[int, set[str]] = {}  # by row: the routes that were asked for an answer

    def admit(self, route: str, rows: Sequence[int]) -> list[Unsupported | None]:
        columns = self._table.routes.get(self._names[route] or "")
        errors = [None if columns and columns.graded[row] else self._draft(row, route).error for row in rows]
        return [error if isinstance(error, Unsupported) else None for error in errors]

    def read(self, keys: Sequence[Key], rows: Sequence[int]) -> list[dict[Key, Reading]]:
        return [{key: self._reading(row, key) or _ABSENT for key in keys} for row in rows]

    def answer(self, route: str, rows: Sequence[int]) -> list[Draft]:
        for row in rows:
            self.answered.setdefault(row, set()).add(route)
        return [self._draft(row, route) for row in rows]

    def _reading(self, row: int, key: Key) -> Reading | None:
        if key.name != "agreement":
            return self._run.reading(self._table.rows[row], key)
        shares = self._table.signals.get(key)
        return Reading(float(shares.values[row, 0])) if shares and shares.present[row] else None

    def _draft(self, row: int, route: str) -> Draft:
        name = self._names[route]
        return (name and self._run.draft(self._table.rows[row], name)) or Draft(
            error=Unsupported("it was not recorded")
        )


class _Unwarned(Profile):
    def caveats(self, key: Key, values: Mapping[Key, Value]) -> tuple[str, ...]:
        return ()  # they change no route, and would double the time


class _Remembering(Plan):
    """The loop asks these for every row."""

    def __init__(self, policy: Policy, profile: Profile) -> None:
        super().__init__(policy, _Unwarned(profile.heads, reference=profile.reference))
        self.is_expensive, self.captured = cache(self.is_expensive), cache(self.captured)  # type: ignore[method-assign]


def replay(policy: Policy, profile: Profile, table: Table) -> tuple[Outcomes, np.ndarray]:
    """Also gives each row's seconds: those recorded for the work that the policy did."""
    plan = _Remembering(policy, profile)
    supplier, names = RecordedSupplier(table, policy), list(table.routes)
    route, cost, seconds = [], [], []
    for start in range(0, len(table), _BATCH):
        rows = range(len(table))[start : start + _BATCH]
        for row, walk in zip(rows, drive(plan, supplier, rows), strict=True):
            route.append(names.index(walk.route.name) if walk.route else -1)
            cost.append(walk.cost)
            seconds.append(sum(table.run.seconds[table.rows[row].query].get(unit, 0.0) for unit in walk.work))
    correct = [number >= 0 and table.routes[names[number]].correct[i] for i, number in enumerate(route)]
    small = table.policy.route(table.small).model
    larger = {one.name for one in policy.all_routes if one.model != small}
    escalated = [bool(larger & supplier.answered.get(row, set())) for row in range(len(table))]
    return Outcomes(np.array(route), np.array(correct), np.array(cost), np.array(escalated)), np.array(seconds)
