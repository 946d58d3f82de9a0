"""Prometheus metrics. Every label's values come from the policy or from a fixed list, never from a request."""

from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from kenroute.cascades.needs import Draft
from kenroute.errors import Cancelled, KenrouteError
from kenroute.policies.schema import Policy
from kenroute.records import Decision, Result
from kenroute.router.operations.background import Dropped
from kenroute.router.operations.comparisons import Comparison
from kenroute.router.operations.requests import Ended, Observer
from kenroute.router.router import Router
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import PROBABILITY, Calibrated, Key

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_TOKENS = ("input", "output", "cached", "cache_write")
_PROBABILITIES = tuple(step / 20 for step in range(1, 21))
_MAGNITUDES = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
_SIGNED = (*(-size for size in reversed(_MAGNITUDES)), 0, *_MAGNITUDES)


class Metrics(Observer):
    """With `replica`, every series carries that label, so that replicas behind one address stay apart."""

    def __init__(self, replica: str | None = None) -> None:
        self._registry, self._replica = CollectorRegistry(), replica
        ProcessCollector(registry=self._registry)
        new = self._new
        self._responses = new(Counter, "http_responses", "Responses to queries.", "endpoint status")
        self._actions = new(Counter, "actions", "Queries by what became of them.", "kind action route")
        self._errors = new(Counter, "errors", "Queries that ended in an error.", "kind type")
        self._steps = new(Counter, "steps", "What became of each route that was tried.", "kind route outcome")
        self._latency = new(Histogram, "latency_seconds", "From query to result.", "kind action", buckets=_SECONDS)
        self._cost = new(Counter, "cost", "What results and comparisons cost.", "kind unit")
        self._tokens = new(Counter, "tokens", "Tokens of every draft.", "direction")
        self._model_cost = new(Counter, "model_cost", "What the drafts of requests cost.", "model route unit")
        self._model_tokens = new(Counter, "model_tokens", "Their tokens.", "model route kind")
        self._series: dict[tuple[str, str], Any] = {}  # of those two, by policy and route
        self._confidence = new(Histogram, "confidence", "Probabilities.", "signal route", buckets=_PROBABILITIES)
        self._signal = new(Histogram, "signal", "Signals on other scales.", "signal route", buckets=_SIGNED)
        self._comparisons = new(Counter, "comparisons", "Cheap answers against the large model's.", "mode route result")
        self._distance = new(Gauge, "drift_distance", "Kolmogorov-Smirnov distance from the profile.", "signal route")
        self._drifted = new(Gauge, "drifted", "1 while the drift warning is on.", "signal route")
        self._queue = new(Gauge, "queue_length", "Requests under way or waiting.")
        self._policy = new(Gauge, "policy_info", "The policy's hash.", "hash")

    def _new(self, kind: Any, name: str, about: str, labels: str = "", **options: Any) -> Any:
        return kind(f"kenroute_{name}", about, labels.split(), registry=self._registry, **options)

    def responded(self, endpoint: str, status: int) -> None:
        self._responses.labels(endpoint, status).inc()

    def finished(self, request: Ended) -> None:
        kind, outcome, seconds = request.kind, request.outcome, request.seconds
        for route, draft in request.drafts.items():
            self._drafted(request.policy, route, draft)
        self._latency.labels(kind, outcome.action if isinstance(outcome, Decision) else "error").observe(seconds)
        if isinstance(outcome, KenrouteError):
            self._errors.labels(kind, type(outcome).__name__).inc()
            return
        self._routed(kind, outcome, outcome.cost.total)
        if isinstance(outcome, Result):
            self._tokens.labels("input").inc(outcome.usage.input_tokens)
            self._tokens.labels("output").inc(outcome.usage.output_tokens)

    def billed(self, request: Ended, cost: float) -> None:
        self._cost.labels(request.kind, request.policy.cost_unit).inc(cost)

    def learnt(self, cost: float) -> None:
        self._cost.labels("learning", "usd").inc(cost)

    def _drafted(self, policy: Policy, route: str, draft: Draft) -> None:
        if (policy.hash, route) not in self._series:
            names = [one.model for one in policy.all_routes if route.removesuffix("+docs") == one.name] or [""]
            model = (names[0] and policy.models[names[0]].model_name) or names[0]
            tokens = [self._model_tokens.labels(model, route, kind) for kind in _TOKENS]
            self._series[policy.hash, route] = self._model_cost.labels(model, route, policy.cost_unit), tokens
        cost, tokens = self._series[policy.hash, route]
        cost.inc(sum(draft.work.values()))
        for kind, counter in zip(_TOKENS, tokens, strict=True):
            counter.inc(getattr(draft.usage, f"{kind}_tokens"))

    def compared(self, mode: str, comparison: Comparison | KenrouteError) -> None:
        if isinstance(comparison, KenrouteError):
            result = "dropped" if isinstance(comparison, Dropped | Cancelled) else "failed"
            self._comparisons.labels(mode, "", result).inc()
            return
        if comparison.agrees is not None:
            self._comparisons.labels(mode, comparison.cheap_route, "agree" if comparison.agrees else "disagree").inc()
        if mode == "shadow":
            self._routed(mode, comparison.outcome, comparison.spent)
        elif mode == "audit":  # the watch's cost is part of learning's
            self._cost.labels(mode, comparison.outcome.cost.unit).inc(comparison.spent)

    def predicted(self, key: Key, value: float) -> None:
        self._confidence.labels(key.name, key.scope or "").observe(value)

    def _routed(self, kind: str, decision: Decision, spent: float) -> None:
        self._actions.labels(kind, decision.action, decision.route or "").inc()
        self._cost.labels(kind, decision.cost.unit).inc(spent)
        values: dict[tuple[str, str], float] = {}
        for step in decision.steps:
            self._steps.labels(kind, step.route, step.outcome).inc()
            for name, value in step.signals.items():
                signal = REGISTRY[name]
                if name == "advantage":
                    values[name, step.route] = value
                elif not isinstance(signal, Calibrated):  # `predicted` has those
                    values[name, step.route if signal.stage == "verify" else ""] = value
        for (name, route), value in values.items():
            histogram = self._confidence if REGISTRY[name].bounds == PROBABILITY else self._signal
            histogram.labels(name, route).observe(value)

    def collect(self) -> Iterable[Any]:
        for family in self._registry.collect():
            label = {"replica": self._replica} if self._replica else {}
            kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [sample._replace(labels=sample.labels | label) for sample in kept]
            yield family

    def text(self, router: Router, queue_length: int) -> bytes:
        self._queue.set(queue_length)
        self._policy.clear()
        self._policy.labels(router.policy.hash).set(1)
        if drift := router._drift:
            self._distance.clear()
            self._drifted.clear()
            for key, distance in drift.distances.items():
                self._distance.labels(key.name, key.scope or "").set(distance)
                self._drifted.labels(key.name, key.scope or "").set(key in drift.drifted)
        return generate_latest(self)
