"""The second answer to a query, and which of the two is better: for shadow mode, audits and the learner's watch."""

import logging
import random
from dataclasses import dataclass, replace

from kenroute.calls import Call
from kenroute.cascades.judging import shown, verdict_of
from kenroute.cascades.live import drive
from kenroute.cascades.needs import Draft, fixed
from kenroute.cascades.plan import Plan
from kenroute.cascades.spending.account import Account
from kenroute.concurrency import in_thread
from kenroute.errors import KenrouteError
from kenroute.grading.final import agrees, final_answer, same_answer
from kenroute.grading.judge import both_orders, parse_gain
from kenroute.messages.queries import Query
from kenroute.records import Result
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.plans import UNCHECKED, Plans
from kenroute.router.resources import Resources
from kenroute.router.results import outcome_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    outcome: Result
    cheap_route: str | None
    gain: int | None  # of the cheap answer: 1 better, 0 as good, -1 worse. None where nothing can be said
    spent: float  # beyond what the caller's answer cost

    @property
    def agrees(self) -> bool | None:
        return None if self.gain is None else self.gain >= 0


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
        gain = None
        if cheap.route not in (shadow, large.route):
            account = Account(self._resources.budget, ticket.account.total)
            gain = await self._gain(plan, query, cheap, large, call, account)
            spent += account.total - ticket.account.total
        return Comparison(second, cheap.route, gain, spent)

    async def _gain(
        self, plan: Plan, query: Query, cheap: Result, large: Result, call: Call, account: Account
    ) -> int | None:
        if cheap.route is None or large.route is None or not (large.tool_calls or large.said.strip()):
            return None
        if not (cheap.tool_calls or cheap.said.strip()):
            return -1
        ours, theirs = (final_answer(one.said, one.tool_calls, query.question) for one in (cheap, large))
        judge = self._options.judge
        if not judge:
            return {True: 0, False: -1, None: None}[agrees(ours, theirs, self._options.grader)]
        texts = [shown(_as_draft(one)) for one in (cheap, large)]
        if same_answer(ours, theirs) or texts[0] == texts[1]:
            return 0
        place = self._dice.randrange(2)  # a random place favours no side, since wins count too
        asked = Query(tuple(both_orders(query.messages, *texts)[place]))
        ticket = replace(self._resources.ticket(plan, asked, call, {}, True), account=account)
        try:
            return parse_gain(await verdict_of(judge, ticket), place)
        except KenrouteError as error:  # the second answer is paid for, and worth keeping
            _log.info("the judge gave no verdict: %s", error)
            return None


def _unchecked(plan: Plan, served: str | None) -> Plan:
    """The served answer kept no signals, so its own `verify` is left out."""
    routes = [route.changed(**UNCHECKED) if route.name == served else route for route in plan.policy.routes]
    return Plan(plan.policy.changed(routes=tuple(routes)), plan.profile)


def _as_draft(served: Result) -> Draft:
    spent = fixed({f"answer:{served.route}": 0.0, **served.cost.parts})
    return Draft(
        served.said, served.finish_reason, served.tool_calls, served.sources, served.model, served.usage, spent=spent
    )
