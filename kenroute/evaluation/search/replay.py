"""Drives the serving loop from a run, so that what a sweep reports is what serving does."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kenroute.cascades.checkpoint import rest_unit
from kenroute.cascades.needs import Admit, Answer, Consult, Draft, Finish, Read, Reading
from kenroute.cascades.plan import Plan
from kenroute.cascades.staying import Stay
from kenroute.cascades.walk import Walk
from kenroute.errors import SignalError, Unsupported
from kenroute.evaluation.runs.caches import cache_unit
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.evaluation.search.warming import Warming
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key, Values

_ABSENT = Reading(SignalError("it was not recorded"))
_UNRECORDED = Draft(error=Unsupported("it was not recorded"))


class Replayed:
    """One row of a table. `names` gives the table's name for each route of the policy."""

    def __init__(self, table: Table, names: Mapping[str, str | None], row: int) -> None:
        self._table, self._names, self._row = table, names, row

    def admit(self, route: str) -> Unsupported | None:
        columns = self._table.routes.get(self._names[route] or "")
        error = None if columns and columns.graded[self._row] else self.answer(route).error
        return error if isinstance(error, Unsupported) else None

    def read(self, keys: Sequence[Key]) -> dict[Key, Reading]:
        return {key: self._reading(key) or _ABSENT for key in keys}

    def answer(self, route: str) -> Draft:
        name = self._names[route]
        return (name and self._table.run.draft(self._table.rows[self._row], name)) or _UNRECORDED

    def _reading(self, key: Key) -> Reading | None:
        if key.name != "agreement":
            return self._table.run.reading(self._table.rows[self._row], key)
        shares = self._table.signals.get(key)
        return Reading(float(shares.values[self._row, 0])) if shares and shares.present[self._row] else None


def walked(plan: Plan, row: Replayed, *, decide_only: bool = False, stay: Stay | None = None) -> Walk:
    walk = Walk(plan, stay)
    steps = walk.go(decide_only=decide_only)
    reply: object = None
    with suppress(StopIteration):
        while True:
            match steps.send(reply):
                case Admit(route):
                    reply = row.admit(route)
                case Read(keys):
                    reply = row.read(keys)
                case Answer(route):
                    reply = row.answer(route)
                case Consult(routes):
                    reply = list(map(row.answer, routes))
                case Finish(route, keep):
                    draft = row.answer(route)
                    # A draft that is stopped at its checkpoint never writes the rest.
                    spent = {unit: spends for unit, spends in draft.spent.items() if keep or unit != rest_unit(route)}
                    reply = replace(draft, spent=spent)
    return walk


class _Unwarned(Profile):
    def caveats(self, key: Key, values: Values) -> tuple[str, ...]:
        return ()  # they change no route, and would double the time


def replay(policy: Policy, profile: Profile, table: Table) -> tuple[Outcomes, np.ndarray]:
    """Also gives each row's seconds: those recorded for the work that the policy did."""
    plan, table = Plan(policy, _Unwarned(profile.heads, reference=profile.reference)), table.with_opinions(policy)
    names = {route.name: table.recorded_as(policy, route) for route in policy.all_routes}
    numbers, small = list(table.routes), table.policy.model_of(table.small)
    larger = {route.name for route in policy.all_routes if route.model != small}
    found, warming = {}, Warming(table, set(table.routes), 1) if table.chains else None
    for row in np.concatenate(table.chains.levels).tolist() if table.chains else range(len(table)):
        walk = walked(plan, Replayed(table, names, row), stay=_stay(plan, names, warming, row) if warming else None)
        timed, cost = table.run.seconds[table.rows[row].query], walk.cost
        if warming:
            called, surcharges = {str(names[route]): True for route in walk.drafts}, warming.surcharges([row])
            for name in called.keys() & surcharges.keys():
                cost += table.routes[name].work[cache_unit(name)][row] + surcharges[name].item()
            warming.note([row], called, {walk.route.name: True} if walk.route else {})
        number, is_correct = -1, False
        if walk.route:
            number, is_correct = numbers.index(walk.route.name), table.routes[walk.route.name].correct[row]
        seconds = sum(timed.get(unit, 0.0) for unit in walk.work)
        found[row] = number, is_correct, cost, not larger.isdisjoint(walk.drafts), seconds
    *outcomes, times = (np.array([found[row][column] for row in range(len(table))]) for column in range(5))
    return Outcomes(*outcomes), times


def _stay(plan: Plan, names: Mapping[str, str | None], warming: Warming, row: int) -> Stay:
    warm = {route: warming.share(str(names[route]), [row]).item() for route in plan.rates}
    holder = next(
        (r.name for r in plan.policy.answering if r.name in warm and warming.holds(r.name, [row]).any()), None
    )
    return Stay(warming.sizes[row], warm, holder, warming.last_output(holder, row).item() if holder else 0)
