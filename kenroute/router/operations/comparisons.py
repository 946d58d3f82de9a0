"""Shadow mode and audits: the second answer to a query, and whether the two agree."""

import random
from dataclasses import dataclass

from kenroute.calls import Call
from kenroute.cascades.live import drive
from kenroute.cascades.needs import Draft, fixed
from kenroute.cascades.plan import Plan
from kenroute.concurrency import in_thread
from kenroute.grading.final import agrees, final_answer
from kenroute.messages.queries import Query
from kenroute.records import Result
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.plans import UNCHECKED, Plans
from kenroute.router.resources import Resources
from kenroute.router.results import outcome_of


@dataclass(frozen=True)
class Comparison:
    """`agrees` is None unless a cheap answer and the large model's were both there, and were no paragraphs."""

    outcome: Result
    cheap_route: str | None
    agrees: bool | None
    spent: float  # beyond what the caller's answer cost


class Comparer:
    """Both kinds of comparison spend what is left of the request's cap."""

    def __init__(self, plans: Plans, resources: Resources, drift: DriftWatch | None) -> None:
        self._plans, self._resources, self._drift = plans, resources, drift
        policy, audit = plans.policy, plans.policy.operations.audit
        self._options, self._dice = policy.operations, random.Random()
        self._audited_by = policy.route(audit.route) if audit and audit.route else policy.answering[-1]
        same = [route.name for route in policy.routes if route.model == self._audited_by.model]
        self._exempt = {None, *same, *(f"{name}+docs" for name in same)}

    def mode(self, served: Result) -> str | None:
        """The comparison that this answer is to have, if any."""
        if self._options.shadow:
            return "shadow"
        audit = self._options.audit
        if audit and served.route not in self._exempt and self._dice.random() < audit.share:
            return "audit"
        return None

    async def compare(self, query: Query, served: Result, call: Call) -> Comparison:
        """In shadow mode, with what the policy would have done. In an audit, with the large model's answer."""
        started, shadow = call.clock.now(), self._options.shadow
        plan = await self._plans.for_query(query, None if shadow else self._audited_by.name)
        known = {}
        if shadow:
            plan = await in_thread(_unchecked, plan, served.route)
            known[served.route] = _as_draft(served)  # so as not to pay twice
        ticket = self._resources.ticket(plan, query, call, {}, True, served.cost.total)
        walk = await drive(plan, ticket, known)
        if shadow and self._drift:
            self._drift.see(query, walk.predicted)
        second = outcome_of(walk, ticket, started)
        assert isinstance(second, Result)
        reused = known[second.route].spent if second.route in known else {}
        spent = sum(cost for unit, cost in walk.work.items() if unit not in reused)
        cheap, large = (second, served) if shadow else (served, second)
        is_compared = cheap.route not in (shadow, large.route)
        return Comparison(second, cheap.route, self._agree(query, cheap, large) if is_compared else None, spent)

    def _agree(self, query: Query, cheap: Result, large: Result) -> bool | None:
        if any(result.route is None or not (result.tool_calls or result.answer.strip()) for result in (cheap, large)):
            return None
        ours, theirs = (final_answer(one.said, one.tool_calls, query.question) for one in (cheap, large))
        return agrees(ours, theirs, self._options.grader)


def _unchecked(plan: Plan, served: str | None) -> Plan:
    """The served answer kept no signals, so its own `verify` is left out."""
    routes = [route.changed(**UNCHECKED) if route.name == served else route for route in plan.policy.routes]
    return Plan(plan.policy.changed(routes=tuple(routes)), plan.profile)


def _as_draft(served: Result) -> Draft:
    spent = fixed({f"answer:{served.route}": 0.0, **served.cost.parts})
    return Draft(
        served.said, served.finish_reason, served.tool_calls, served.sources, served.model, served.usage, spent=spent
    )
