"""Shadow mode and audits: the second answer to a query, and whether the two agree."""

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kenroute.calls import Call
from kenroute.cascades.batching import Batch
from kenroute.cascades.live import LiveSupplier
from kenroute.cascades.needs import Draft
from kenroute.cascades.plan import Plan
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.walk import Walk
from kenroute.concurrency import in_thread
from kenroute.grading.final import final_answer, same_answer
from kenroute.measures.case import Case
from kenroute.messages.queries import Query
from kenroute.policies.conditions import Condition
from kenroute.policies.operations import Audit
from kenroute.policies.schema import Policy, Route
from kenroute.records import Decision, Result
from kenroute.router.pipeline import Pipeline
from kenroute.router.results import decision_of, result_of

_ALWAYS = Condition.model_validate({})
_UNCHECKED = {"verify": _ALWAYS, "verified_if": _ALWAYS}


@dataclass(frozen=True)
class Comparison:
    """`agrees` is None unless a cheap answer and the large model's were both there to compare."""

    outcome: Result
    cheap_route: str | None
    agrees: bool | None
    spent: float  # beyond what the caller's answer cost


class Shadow:
    """Serves one route, and afterwards walks the policy to see what it would have done."""

    def __init__(self, pipeline: Pipeline, route: str) -> None:
        self._pipeline, self._route = pipeline, route
        self._serving = pipeline.under(alone(pipeline.policy, route))

    async def serve(self, query: Query, call: Call, batch: Batch) -> Decision:
        result = await self._serving.run(query, call, batch)
        warning = (
            f"shadow mode: route '{self._route}' answers every query, unverified; remove operations.shadow to route"
        )
        return replace(result, warnings=(*result.warnings, warning))

    async def compare(self, query: Query, served: Result, call: Call) -> Comparison:
        started = call.clock.now()
        pipeline = self._pipeline.for_documents if query.documents else self._pipeline
        policy = pipeline.policy
        # The served answer is reused, so as not to pay twice. It kept no signals, so its own `verify` is left out.
        routes = tuple(r.model_copy(update=_UNCHECKED) if r.name == served.route else r for r in policy.routes)
        plan = await in_thread(Plan, policy.changed(routes=routes), pipeline.fitted)
        supplier, walk = _Reusing(pipeline, plan, served), Walk(plan)
        case = Case(query, replace(call, deadline=started + pipeline.timeout))
        await supplier.drive(walk, case, Batch())
        if walk.error:
            raise walk.error
        would = result_of(walk, decision_of(walk, [*walk.warnings, *walk.caveats], call.clock.now() - started), case)
        reused = supplier.work if would.route == served.route else {}
        spent = sum(cost for unit, cost in walk.work.items() if unit not in reused)
        is_cheap = would.route not in (self._route, served.route)
        return Comparison(would, would.route, _agreement(policy, query, would, served) if is_cheap else None, spent)


class _Reusing(LiveSupplier):
    def __init__(self, pipeline: Pipeline, plan: Plan, served: Result) -> None:
        super().__init__(pipeline.bench.under(plan.policy), plan.captured_by_route(), _left_after(served, pipeline))
        self._served = served
        self.work: Mapping[str, float] = {f"answer:{served.route}": 0.0, **served.cost.parts}

    async def draft(self, route: Route, case: Case, batch: Batch, *, held: bool = False) -> Draft:
        served = self._served
        if route.name != served.route:
            return await super().draft(route, case, batch, held=held)
        draft = Draft(
            served.answer,
            served.finish_reason,
            served.tool_calls,
            served.sources,
            served.model,
            served.usage,
            work=self.work,
        )
        self.restore(route.name, case, draft)  # it may be another route's second opinion
        return draft


class Auditor:
    """Asks the large model what a cheaper one has already answered."""

    def __init__(self, pipeline: Pipeline, options: Audit) -> None:
        self._pipeline, self._share, self._dice = pipeline, options.share, random.Random()
        route = pipeline.policy.route(options.route or pipeline.policy.answering[-1].name)
        self._policy = alone(pipeline.policy, route.name)
        same = [other.name for other in pipeline.policy.routes if other.model == route.model]
        self._exempt = {None, *same, *(f"{name}+docs" for name in same)}

    def picks(self, served: Result) -> bool:
        return served.route not in self._exempt and not served.tool_calls and self._dice.random() < self._share

    async def compare(self, query: Query, served: Result, call: Call) -> Comparison:
        budget = _left_after(served, self._pipeline)
        second = await self._pipeline.under(self._policy, budget=budget).run(query, call, Batch())
        assert isinstance(second, Result)
        return Comparison(
            second, served.route, _agreement(self._pipeline.policy, query, served, second), second.cost.total
        )


def _left_after(served: Result, pipeline: Pipeline) -> Budget:
    """The same ledger, and what is left of this request's cap."""
    budget = copy.copy(pipeline.budget)
    if budget.per_request is not None:
        budget.per_request = max(budget.per_request - served.cost.total, 0.0)
    return budget


def alone(policy: Policy, name: str) -> Policy:
    """The policy cut down to one route without conditions, after its twin that reads documents, if it has one."""
    bare = {f"{name}+docs": _UNCHECKED, name: {**_UNCHECKED, "when": _ALWAYS}}
    routes = tuple(route.model_copy(update=bare[route.name]) for route in policy.routes if route.name in bare)
    gate = policy.gate.model_copy(update={"model": policy.gate_model, "profile": None})
    return policy.changed(routes=routes, gate=gate, certificate=None)


def _agreement(policy: Policy, query: Query, cheap: Result, large: Result) -> bool | None:
    if any(result.route is None or result.tool_calls or not result.answer.strip() for result in (cheap, large)):
        return None
    ours, theirs = (final_answer(one.answer, question=query.question) for one in (cheap, large))
    return same_answer(ours, theirs, policy.operations.grader)
