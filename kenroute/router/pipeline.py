"""A policy wired to its models, retrievers, profile and budget: checked queries in, results out."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kenroute.calls import Call
from kenroute.cascades.budget import Budget
from kenroute.cascades.driver import drive
from kenroute.cascades.live import LiveSupplier
from kenroute.cascades.loop import Walk
from kenroute.cascades.plan import Plan
from kenroute.errors import KenrouteError
from kenroute.measures.case import Case
from kenroute.measures.side_models import load_side_models
from kenroute.measures.workbench import Workbench
from kenroute.policies.documents_first import documents_first
from kenroute.policies.loading import load_policy, locate, parse_policy
from kenroute.policies.schema import Policy
from kenroute.queries import Query
from kenroute.records import Decision
from kenroute.router.binding import BoundProfile, bind_profile
from kenroute.router.results import decision_of, result_of
from kenroute.signals.registry import raw_signal

PathLike = str | os.PathLike[str]


class Pipeline:
    def __init__(self, bench: Workbench, budget: Budget | None = None, notices: Sequence[str] = ()) -> None:
        self.bench, self.policy = bench, bench.policy
        limits = self.policy.limits
        self.budget = budget or Budget(
            limits.max_cost_per_request, limits.max_cost_per_period, limits.period, limits.ledger, self.policy.cost_unit
        )
        self._notices = tuple(notices)  # warnings that go with every result

    @classmethod
    def open(
        cls,
        policy: PathLike | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        docs: PathLike | Sequence[PathLike] | None = None,
        needs_profile: bool = True,
        pack_weights: bool = True,
    ) -> "Pipeline":
        """Loads no weights. `policy` is a path, a ready policy's name, or None for the default."""
        notices: list[str] = []
        if policy is None and models:
            loaded, notices = _default_with(models)
        else:
            loaded = load_policy(policy, supplied=models or (), needs_profile=needs_profile)
        if docs is not None:
            loaded, skipped = _with_docs(loaded, [docs] if isinstance(docs, str | os.PathLike) else docs)
            notices += skipped
        pipeline = cls(Workbench(loaded, models, retrievers, pack_weights=pack_weights), notices=notices)
        if needs_profile:
            _ = pipeline.plan  # a profile that does not suit the policy is refused now, not at the first query
            for route in loaded.routes:
                if loaded.models[route.model].billed:
                    pipeline.bench.backend(route.model)
        return pipeline

    def under(self, policy: Policy) -> "Pipeline":
        """The same models, retrievers and budget, for another arrangement of routes."""
        return Pipeline(self.bench.under(policy), self.budget, self._notices)

    @cached_property
    def profile(self) -> BoundProfile | None:
        return bind_profile(self.policy, self.bench.identity)

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.policy, self.profile)

    @cached_property
    def _for_documents(self) -> "Pipeline":
        return self.under(documents_first(self.policy))

    def load(self) -> None:
        """Load every model and index that a query may need."""
        models = [route.model for route in self.policy.routes]
        models += [self.policy.gate_model] * any(raw_signal(key.name).needs.needs_gate for key in self.plan.keys)
        for model in dict.fromkeys(models):
            self.bench.backend(model).load()
        for retriever in filter(self.bench.has_retriever, self.policy.retrievers):
            self.bench.retriever(retriever).load()
        load_side_models(self.policy, [key.name for key in self.plan.keys])

    def close(self) -> None:
        self.bench.close()

    def run(
        self, queries: Sequence[Query], calls: Sequence[Call], *, decide_only: bool = False
    ) -> list[Decision | KenrouteError]:
        """One batch. Each entry is a Result, or with `decide_only` a Decision, or that row's error."""
        started = time.monotonic()
        deadline = started + (self.policy.limits.deadline_seconds or float("inf"))
        cases = [
            Case(query, replace(call, deadline=min(call.deadline, deadline)), will_answer=not decide_only)
            for query, call in zip(queries, calls, strict=True)
        ]
        outcomes: dict[Case, Decision | KenrouteError] = {}
        for has_documents in (False, True):
            if group := [case for case in cases if bool(case.query.documents) == has_documents]:
                pipeline = self._for_documents if has_documents else self
                outcomes |= zip(group, pipeline._run(group, started, decide_only), strict=True)
        return [outcomes[case] for case in cases]

    def _run(self, cases: Sequence[Case], started: float, decide_only: bool) -> list[Decision | KenrouteError]:
        captured = {route.name: self.plan.captured(route.name) for route in self.policy.routes}
        walks = drive(self.plan, LiveSupplier(self.bench, captured, self.budget), cases, decide_only=decide_only)
        seconds = time.monotonic() - started
        return [w.error or self._outcome(c, w, seconds, decide_only) for c, w in zip(cases, walks, strict=True)]

    def _outcome(self, case: Case, walk: Walk, seconds: float, decide_only: bool) -> Decision:
        caveats = [*walk.caveats, *(self.profile.query_caveats(case.query) if self.profile else ())]
        decision = decision_of(walk, [*self._notices, *walk.warnings, *caveats], seconds)
        decision = replace(decision, request_id=case.call.id, policy_hash=self.policy.hash)
        if decide_only:
            return decision
        certificate = self.profile.certificate if self.profile and not caveats else None
        if certificate and decision.route is not None and decision.route == certificate.get("excludes"):
            certificate = None  # the reference route is what the others were graded against
        result = replace(result_of(walk, decision), certificate=certificate)
        if case.call.on_text and result.answer and not (walk.draft and walk.draft.released):
            case.call.on_text(result.answer)
        return result


def _default_with(models: Mapping[str, Any]) -> tuple[Policy, list[str]]:
    """The default policy's checks were fitted on its own models, and say nothing of the caller's."""
    plain = load_policy(None).to_dict()
    unchecked = {r["model"] for r in plain["routes"] if r["model"] in models and r.pop("verify", None)}
    notices = [
        f"answers of your model '{name}' are not verified; give a policy that does" for name in sorted(unchecked)
    ]
    return parse_policy(plain, locate(None).parent, "the default policy", supplied=models), notices


def _with_docs(policy: Policy, paths: Sequence[PathLike]) -> tuple[Policy, list[str]]:
    from kenroute.retrievers.store.building import cached_index

    index, report = cached_index([Path(path) for path in paths])
    policy = documents_first(policy)
    retrievers = {name: spec.model_copy(update={"index": index}) for name, spec in policy.retrievers.items()}
    return policy.changed(retrievers=retrievers), report.notes()
