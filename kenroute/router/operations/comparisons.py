"""Shadow mode and audits: the second answer to a query, and whether the two agree."""

import copy
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kenroute.calls import Call
from kenroute.cascades.driver import drive
from kenroute.cascades.live import LiveSupplier
from kenroute.cascades.needs import Draft, Fitted
from kenroute.cascades.plan import Plan
from kenroute.errors import KenrouteError
from kenroute.grading.words import agrees
from kenroute.measures.case import Case
from kenroute.policies.conditions import Condition
from kenroute.policies.documents_first import documents_first
from kenroute.policies.operations import Audit
from kenroute.policies.schema import Policy
from kenroute.queries import Query
from kenroute.records import Decision, Result
from kenroute.router.pipeline import Pipeline
from kenroute.router.results import decision_of, result_of

_ALWAYS = Condition.model_validate({})


@dataclass(frozen=True)
class Comparison:
    """`agrees` is None unless a cheap answer and the large model's were both there to compare."""

    outcome: Result
    cheap_route: str | None
    agrees: bool | None
    spent: float  # beyond what the caller's answer cost


class Shadow:
    """Serves one route, and afterwards walks the policy to see what it would have done."""

    def __init__(self, pipeline: Pipeline, route: str, fitted: Fitted | None) -> None:
        self._pipeline, self._route, self._fitted = pipeline, route, fitted
        self._serving = pipeline.under(alone(pipeline.policy, route))

    def serve(self, queries: Sequence[Query], calls: Sequence[Call]) -> list[Decision | KenrouteError]:
        warning = (
            f"shadow mode: route '{self._route}' answers every query, unverified; remove operations.shadow to route"
        )
        return [
            replace(one, policy_hash=self._pipeline.policy.hash, warnings=(*one.warnings, warning))
            if isinstance(one, Decision)
            else one
            for one in self._serving.run(queries, calls)
        ]

    def compare(self, query: Query, served: Result, call: Call) -> Comparison | KenrouteError:
        started, policy, fitted = time.monotonic(), self._pipeline.policy, self._fitted
        if query.documents:
            policy = documents_first(policy)
            fitted = self._pipeline.under(policy).profile
        # The served answer is reused, so as not to pay twice. It kept no signals, so its own `verify` is left out.
        routes = tuple(r.model_copy(update={"verify": _ALWAYS}) if r.name == served.route else r for r in policy.routes)
        plan = Plan(policy.changed(routes=routes), fitted)
        supplier = _Reusing(self._pipeline, plan, served)
        case = Case(query, replace(call, deadline=started + (policy.limits.deadline_seconds or math.inf)))
        (walk,) = drive(plan, supplier, [case])
        if walk.error:
            return walk.error
        would = result_of(walk, decision_of(walk, [*walk.warnings, *walk.caveats], time.monotonic() - started))
        reused = supplier.work if would.route == served.route else {}
        spent = sum(cost for unit, cost in walk.work.items() if unit not in reused)
        cheap = would.route not in (self._route, served.route)
        return Comparison(would, would.route, _agreement(policy, would, served) if cheap else None, spent)


class _Reusing(LiveSupplier):
    def __init__(self, pipeline: Pipeline, plan: Plan, served: Result) -> None:
        captured = {route.name: plan.captured(route.name) for route in plan.policy.routes}
        super().__init__(pipeline.bench.under(plan.policy), captured, pipeline.budget)
        self._served = served
        self.work: Mapping[str, float] = {f"answer:{served.route}": 0.0, **served.cost.parts}

    def answer(self, route: str, rows: Sequence[Case]) -> list[Draft]:
        if route != (r := self._served).route:
            return super().answer(route, rows)
        return [Draft(r.answer, r.finish_reason, r.tool_calls, r.sources, r.model, r.usage, work=self.work)] * len(rows)


class Auditor:
    """Asks the large model what a cheaper one has already answered."""

    def __init__(self, pipeline: Pipeline, options: Audit) -> None:
        self._pipeline, self._share, self._dice = pipeline, options.share, random.Random()
        route = pipeline.policy.route(options.route or pipeline.policy.routes[-1].name)
        self._bench = pipeline.bench.under(alone(pipeline.policy, route.name))
        same = [other.name for other in pipeline.policy.routes if other.model == route.model]
        self._exempt = {None, *same, *(f"{name}+docs" for name in same)}

    def picks(self, served: Result) -> bool:
        return served.route not in self._exempt and not served.tool_calls and self._dice.random() < self._share

    def compare(self, query: Query, served: Result, call: Call) -> Comparison | KenrouteError:
        budget = copy.copy(self._pipeline.budget)  # the same ledger, and what is left of this request's cap
        if budget.per_request is not None:
            budget.per_request = max(budget.per_request - served.cost.total, 0.0)
        (second,) = Pipeline(self._bench, budget).run([query], [call])
        if isinstance(second, KenrouteError):
            return second
        assert isinstance(second, Result)
        return Comparison(second, served.route, _agreement(self._pipeline.policy, served, second), second.cost.total)


def alone(policy: Policy, name: str) -> Policy:
    """The policy cut down to one route without conditions, after its twin that reads documents, if it has one."""
    bare = {f"{name}+docs": {"verify": _ALWAYS}, name: {"verify": _ALWAYS, "when": _ALWAYS}}
    routes = tuple(route.model_copy(update=bare[route.name]) for route in policy.routes if route.name in bare)
    gate = policy.gate.model_copy(update={"model": policy.gate_model, "profile": None})
    return policy.changed(routes=routes, gate=gate, certificate=None)


def _agreement(policy: Policy, cheap: Result, large: Result) -> bool | None:
    if any(result.route is None or result.tool_calls or not result.answer.strip() for result in (cheap, large)):
        return None
    return agrees(cheap.answer, large.answer, policy.operations.grader)
