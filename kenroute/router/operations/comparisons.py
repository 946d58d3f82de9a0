"""Shadow mode and audits: the second answer to a query, and whether the two agree."""

import random
from dataclasses import dataclass

from kenroute.calls import Call
from kenroute.cascades.live import drive
from kenroute.cascades.needs import Draft, fixed
from kenroute.cascades.plan import Plan
from kenroute.concurrency import in_thread
from kenroute.grading.final import final_answer, same_answer
from kenroute.messages.queries import Query
from kenroute.records import Result
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.plans import UNCHECKED, Plans
from kenroute.router.resources import Resources
from kenroute.router.results import outcome_of


@dataclass(frozen=True)
class Comparison:
    """`agrees` is None unless a cheap answer and the large model's were both there to compare."""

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
        if audit and served.route not in self._exempt and not served.tool_calls and self._dice.random() < audit.share:
            return "audit"
        return None

    async def compare(self, query: Query, served: Result, call: Call) -> Comparison:
        if self._options.shadow:
            return await self._shadow(query, served, call)
        started, plan = call.clock.now(), await self._plans.for_query(query, self._audited_by.name)
        ticket = self._resources.ticket(plan, query, call, {}, True, served.cost.total)
        second = outcome_of(await drive(plan, ticket), ticket, started)
        assert isinstance(second, Result)
        return Comparison(second, served.route, self._agree(query, served, second), second.cost.total)

    async def _shadow(self, query: Query, served: Result, call: Call) -> Comparison:
        """What the policy would have done."""
        started, whole = call.clock.now(), await self._plans.for_query(query)
        # The served answer is reused, so as not to pay twice. It kept no signals, so its own `verify` is left out.
        routes = [r.model_copy(update=UNCHECKED) if r.name == served.route else r for r in whole.policy.routes]
        plan = await in_thread(Plan, whole.policy.changed(routes=tuple(routes)), whole.profile)
        paid = fixed({f"answer:{served.route}": 0.0, **served.cost.parts})
        draft = Draft(
            served.answer,
            served.finish_reason,
            served.tool_calls,
            served.sources,
            served.model,
            served.usage,
            spent=paid,
        )
        ticket = self._resources.ticket(plan, query, call, {}, True, served.cost.total)
        walk = await drive(plan, ticket, {served.route: draft})
        if self._drift:
            self._drift.see(query, walk.predicted)
        would = outcome_of(walk, ticket, started)
        assert isinstance(would, Result)
        reused = paid if would.route == served.route else {}
        spent = sum(cost for unit, cost in walk.work.items() if unit not in reused)
        is_cheap = would.route not in (self._options.shadow, served.route)
        return Comparison(would, would.route, self._agree(query, would, served) if is_cheap else None, spent)

    def _agree(self, query: Query, cheap: Result, large: Result) -> bool | None:
        if any(result.route is None or result.tool_calls or not result.answer.strip() for result in (cheap, large)):
            return None
        ours, theirs = (final_answer(one.answer, question=query.question) for one in (cheap, large))
        return same_answer(ours, theirs, self._options.grader)
