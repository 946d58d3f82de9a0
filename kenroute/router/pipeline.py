"""A policy wired to its models, retrievers, profile and budget: checked queries in, results out."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kenroute.calls import Call
from kenroute.cascades.batching import Batch
from kenroute.cascades.live import LiveSupplier
from kenroute.cascades.needs import Fitted
from kenroute.cascades.plan import Plan
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.walk import Walk
from kenroute.errors import NoMemory, TooLong, Unsupported
from kenroute.measures.case import Case
from kenroute.measures.side_models import load_side_models
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import BOOKKEEPING_FIELDS, Query
from kenroute.policies.documents_first import documents_first
from kenroute.policies.loading import load_policy, locate, parse_policy
from kenroute.policies.schema import Policy
from kenroute.policies.thresholds import borrowed_thresholds
from kenroute.records import Decision
from kenroute.router.binding import BoundProfile, bind_profile
from kenroute.router.results import decision_of, result_of
from kenroute.signals.registry import raw_signal

PathLike = str | os.PathLike[str]


class Pipeline:
    def __init__(self, bench: Workbench, notices: Sequence[str] = (), timeout: float | None = None) -> None:
        self.bench, self.policy = bench, bench.policy
        limits = self.policy.limits
        self.budget = Budget(
            limits.max_cost_per_request, limits.max_cost_per_period, limits.period, limits.ledger, self.policy.cost_unit
        )
        self.timeout = timeout or limits.deadline_seconds or math.inf
        self._notices = tuple(notices)  # warnings that go with every result
        self._policy_hash = self.policy.hash
        self._watch: Fitted | None = None
        self._is_checked = False

    @classmethod
    def open(
        cls,
        policy: Policy | PathLike | None = None,
        *,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        docs: PathLike | Sequence[PathLike] | None = None,
        timeout: float | None = None,
        max_retries: int | None = None,
        needs_profile: bool = True,
        pack_weights: bool = True,
    ) -> "Pipeline":
        """Loads no weights. `policy` may also be a path, a ready policy's name, or None for the default."""
        notices: list[str] = []
        if isinstance(policy, Policy):
            loaded = parse_policy(policy.to_dict(), Path.cwd(), supplied=models or (), needs_profile=needs_profile)
        elif policy is None and models:
            loaded, notices = _default_with(models)
        else:
            loaded = load_policy(policy, supplied=models or (), needs_profile=needs_profile)
        if models:
            loaded = _with_listed_prices(loaded, models)
        notices += borrowed_thresholds(loaded)
        if docs is not None:
            loaded = _with_docs(loaded, [docs] if isinstance(docs, str | os.PathLike) else docs)
        bench = Workbench(loaded, models, retrievers, pack_weights=pack_weights, max_retries=max_retries)
        pipeline = cls(bench, notices, timeout)
        if needs_profile:
            _ = pipeline.plan  # a profile that does not suit the policy is refused now, not at the first query
            for route in loaded.all_routes:
                if not loaded.in_process(route.model):
                    bench.backend(route.model)
        return pipeline

    def under(self, policy: Policy, *, budget: Budget | None = None, watch: Fitted | None = None) -> "Pipeline":
        """The same models, retrievers, budget and hash, for another arrangement of routes.

        `watch` stands between the route loop and the profile.
        """
        other = Pipeline(self.bench.under(policy), self._notices, self.timeout)
        other.budget, other._policy_hash, other._watch = budget or self.budget, self._policy_hash, watch
        if policy is self.policy:
            other.profile = self.profile
        return other

    @cached_property
    def profile(self) -> BoundProfile | None:
        return bind_profile(self.policy, self.bench.identity)

    @property
    def fitted(self) -> Fitted | None:
        return self._watch or self.profile

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.policy, self.fitted)

    @cached_property
    def for_documents(self) -> "Pipeline":
        return self.under(documents_first(self.policy))

    @cached_property
    def _supplier(self) -> LiveSupplier:
        return LiveSupplier(self.bench, self.plan.captured_by_route(), self.budget)

    def load(self) -> None:
        """Load every model and index that a query may need."""
        models = [route.model for route in self.policy.all_routes]
        if any(raw_signal(key.name).needs.needs_gate for key in self.plan.keys):
            models.append(self.policy.gate_model)
        left_out = []
        for model in dict.fromkeys(models):
            try:
                self.bench.backend(model).load()
            except NoMemory as error:  # its routes are skipped, and the others are the service
                left_out.append(error)
                if len(left_out) == len(set(models)):
                    raise
                logging.getLogger("kenroute").warning(str(error))
        for retriever in filter(self.bench.has_retriever, self.policy.retrievers):
            self.bench.retriever(retriever).load()
        load_side_models(self.policy, [key.name for key in self.plan.keys])

    def close(self) -> None:
        self.bench.close()

    async def run(self, query: Query, call: Call, batch: Batch, *, decide_only: bool = False) -> Decision:
        """A Result, or with `decide_only` a Decision. Raises KenrouteError."""
        started = call.clock.now()
        case = Case(query, replace(call, deadline=started + self.timeout), will_answer=not decide_only)
        pipeline = self.for_documents if query.documents else self
        if pipeline.policy.gate.profile and not pipeline._is_checked:
            await batch.together(pipeline, pipeline._check_profile, case)
        walk = Walk(pipeline.plan)
        await pipeline._supplier.drive(walk, case, batch, decide_only=decide_only)
        if walk.error:
            raise walk.error
        return pipeline._outcome(case, walk, call.clock.now() - started, decide_only)

    def _check_profile(self, cases: Sequence[Case]) -> Sequence[object]:
        """The first comparison of the profile with the models may fetch their files, so it is done on a thread."""
        assert self.profile and self.plan
        caveats = [self.profile.query_caveats(case.query) for case in cases]
        self._is_checked = True
        return caveats

    def _outcome(self, case: Case, walk: Walk, seconds: float, decide_only: bool) -> Decision:
        caveats = list(walk.caveats)
        if self.profile:
            query = case.query
            if query.settings.max_tokens and not _limit_mattered(case, walk):
                query = replace(query, settings=replace(query.settings, max_tokens=None))
            caveats += self.profile.query_caveats(query, was_read=walk.predicts_success)
            # A route that cannot take a query was skipped in the certified run too. One that failed was not.
            out = [route for route, error in walk.errors.items() if not isinstance(error, Unsupported)]
            if out and self.policy.certificate:
                caveats.append(f"the certificate is for the whole policy, and route '{out[0]}' was out of service")
            caveats += _moved_aliases(case, self.policy)
        decision = decision_of(walk, [*self._notices, *walk.warnings, *_unused(case, walk), *caveats], seconds)
        decision = replace(decision, request_id=case.call.id, policy_hash=self._policy_hash)
        if decide_only:
            return decision
        certificate = self.profile.certificate if self.profile and not caveats else None
        if certificate and decision.route is not None and decision.route == certificate.get("excludes"):
            certificate = None  # the reference route is what the others were graded against
        return replace(result_of(walk, decision, case), certificate=certificate)


def _unused(case: Case, walk: Walk) -> list[str]:
    """A warning for the fields that only a remote model gets, where a local one answered."""
    settings = case.query.settings
    names = [name[:80] for name in settings.extra_body or () if name not in BOOKKEEPING_FIELDS]
    if settings.reasoning_effort:
        names.append("reasoning_effort")
    if not (names and walk.route and walk.draft) or not walk.plan.policy.in_process(walk.route.model):
        return []
    return [f"{walk.draft.model} runs here, and does not use {', '.join(names)}"]


def _moved_aliases(case: Case, policy: Policy) -> list[str]:
    """A rejected draft counts too, since it decided the route."""
    if not (policy.certificate and policy.certificate.versions):
        return []
    caveats = []
    for route in policy.all_routes:
        then = policy.certificate.versions.get(route.model)
        now = case.answered[route.name].generation.version if route.name in case.answered else ""
        if then and now and now not in then:
            caveats.append(
                f"the certificate was made with {', '.join(then)}, and '{route.model}' is now {now}; "
                "name the dated model in the policy, or record a new run and sweep again"
            )
    return caveats


def _limit_mattered(case: Case, walk: Walk) -> bool:
    """Whether the walk might have gone otherwise under the policy's token limits than under the caller's."""
    policy = walk.plan.policy
    if any(isinstance(error, TooLong) for error in walk.errors.values()):
        return True
    for route in (asked for one in policy.answering for asked in (one, *policy.opinions(one))):
        own = policy.generation_of(route).max_tokens
        if route.name in case.answered and own != case.query.settings.max_tokens:
            answer = case.answered[route.name].generation
            if answer.finish_reason == "length" or answer.usage.output_tokens > (own or math.inf):
                return True
    return False


def _default_with(models: Mapping[str, Any]) -> tuple[Policy, list[str]]:
    """The default policy's prompts, limits and fitted checks are for its own models, not the caller's."""
    plain, unchecked = load_policy(None).to_dict(), set()
    for route in plain["routes"]:
        if route.get("model") in models:
            route["generation"] = {"system": None, "examples": [], "max_tokens": None, "temperature": None}
            if "retriever" not in route and route.pop("verify", None):
                unchecked.add(route["model"])
                for key in ("verify_after", "verified_if"):
                    route.pop(key, None)
    notices = [
        f"answers of your model '{name}' are not verified; give a policy that does" for name in sorted(unchecked)
    ]
    return parse_policy(plain, locate(None).parent, "the default policy", supplied=models), notices


def _with_listed_prices(policy: Policy, models: Mapping[str, Any]) -> Policy:
    from kenroute.models.remote.langchain import sold_as

    specs = {name: policy.models[name].sold_as(*sold_as(model)) for name, model in models.items()}
    return policy.changed(models=policy.models | specs)


def _with_docs(policy: Policy, paths: Sequence[PathLike]) -> Policy:
    from kenroute.retrievers.store.building import cached_index

    index, report = cached_index([Path(path) for path in paths])
    for line in report.news():
        logging.getLogger("kenroute").warning(line)
    policy = documents_first(policy)
    retrievers = {name: spec.model_copy(update={"index": index}) for name, spec in policy.retrievers.items()}
    return policy.changed(retrievers=retrievers)
