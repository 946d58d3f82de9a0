"""What the schema cannot see alone: names that must exist, and signals that must suit their place."""

from collections.abc import Iterator

from kenroute.errors import unknown
from kenroute.policies.conditions import Bound
from kenroute.policies.schema import Policy, Route
from kenroute.policies.yaml_text import KeyPath
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Calibrated, Signal

Problem = tuple[KeyPath, str]
_WHOLE_ANSWER = ("agreement", "cut_off", "passage_support")


def problems(policy: Policy, *, needs_profile: bool) -> Iterator[Problem]:
    if strangers := list(_unknown_names(policy)):
        yield from strangers
        return
    for number, route in enumerate(policy.routes):
        for stage, condition in route.conditions.items():
            for place, name, bound in condition.terms(("routes", number, stage)):
                message = _misplaced(policy, route, stage, name, needs_profile) or _out_of_range(name, bound)
                if message:
                    yield place, message
    for place, name, bound in policy.caveat.when.terms(("caveat", "when")) if policy.caveat else ():
        if message := _misplaced(policy, policy.answering[0], "when", name, needs_profile) or _out_of_range(
            name, bound
        ):
            yield place, message
    for name, spec in policy.models.items():
        if spec.key and not spec.in_process and policy.cost_unit == "tflop" and spec.parameters is None:
            yield ("models", name), "cost_unit is tflop, so give `parameters` (such as 70B), or set cost_unit: usd"
        is_capped = policy.limits.max_cost_per_request is not None or policy.limits.max_cost_per_period is not None
        if spec.key and spec.billed and policy.cost_unit == "usd" and is_capped and spec.rates is None:
            fix = "give `price`, with zeros if it is free"
            yield ("models", name), f"the price table lacks '{spec.model_name}', so no spend cap could hold; {fix}"
    if policy.limits.max_cost_per_period is not None and policy.limits.ledger is None:
        yield ("limits", "max_cost_per_period"), "needs `ledger`, the file that keeps the spend across restarts"
    if policy.gate.layout == "shared" and policy.signals.get("internal_confidence", {}).get("examples"):
        yield ("signals", "internal_confidence", "examples"), "Yes/No examples need their own prompt: use layout: paper"


def _unknown_names(policy: Policy) -> Iterator[Problem]:
    operations, answering = policy.operations, [route.name for route in policy.answering]
    compared = {("shadow",): operations.shadow, ("audit", "route"): operations.audit and operations.audit.route}
    for keys, name in compared.items():
        if isinstance(name, str) and name not in answering:
            yield ("operations", *keys), policy.why_not_answering(name)
    if operations.judge is not None and operations.judge not in policy.models:
        yield ("operations", "judge"), unknown("model", operations.judge, policy.models)
    if not policy.answering:
        yield ("routes",), "every route abstains; add one with a `model`"
    if policy.gate.model is not None and policy.gate.model not in policy.models:
        yield ("gate", "model"), unknown("model", policy.gate.model, policy.models)
    for number, route in enumerate(policy.routes):
        if route.abstain:
            if not route.when:
                yield ("routes", number), "it would abstain on every query; give it a `when`"
            for key in sorted(route.model_fields_set - {"name", "abstain", "when", "retriever"}):
                yield ("routes", number, key), f"a route that abstains generates nothing; remove `{key}`"
        elif not route.model:
            yield ("routes", number), "the key 'model' is missing; add it"
        elif route.model not in policy.models:
            yield ("routes", number, "model"), unknown("model", route.model, policy.models)
        for model in route.second_opinions:
            place = ("routes", number, "second_opinions")
            if model not in policy.models:
                yield place, unknown("model", model, policy.models)
            elif [route.model, *route.second_opinions].count(model) > 1:
                yield place, f"'{model}' would be asked twice for one answer; name each other model once"
        if route.stream and (route.verify or route.verify_after):
            yield (
                ("routes", number, "stream"),
                "an answer waits for `verify`, so it cannot stream; remove one of the two",
            )
        if route.second_opinions and route.verify_after:
            yield ("routes", number, "verify_after"), "second opinions need the whole answer; remove one of the two"
        if route.retriever is not None and route.retriever not in policy.retrievers:
            yield ("routes", number, "retriever"), unknown("retriever", route.retriever, policy.retrievers)
        if any(earlier.name == route.name for earlier in policy.routes[:number]):
            yield ("routes", number, "name"), f"two routes are named '{route.name}'; rename one"


def _misplaced(policy: Policy, route: Route, stage: str, name: str, needs_profile: bool) -> str | None:
    signal = REGISTRY.get(name)
    if signal is None or signal.vector:
        return unknown("signal", name, (s.name for s in REGISTRY.values() if not s.vector))
    if stage == "when" and signal.stage == "verify":
        return f"{name} is read from an answer, so it belongs under `verify`, not `when`"
    if route.abstain and isinstance(signal, Calibrated) and signal.per_route:
        return f"{name} is about a route's own answer, and this route gives none; test `confidence`"
    if reason := why_unsuited(policy, route, signal):
        return reason
    if isinstance(signal, Calibrated) and needs_profile and policy.gate.profile is None:
        return f"{name} is calibrated: run `kenroute record` and `kenroute calibrate`, then set gate.profile"
    return None


def why_unsuited(policy: Policy, route: Route, signal: Signal | Calibrated) -> str | None:
    """Why this route cannot give the signal, or None if it can."""
    name = signal.name
    needed = signal.needs_answerer if isinstance(signal, Calibrated) else signal.needs.needs_answerer
    if needed and not policy.gives(route.model, needed):
        return (
            f"{name} needs {needed.value} from the model that answered, and '{route.model}' cannot give that. "
            "Use mean_logprob (from the server's log-probabilities), proxy_glu or proxy_logprob"
        )
    if isinstance(signal, Calibrated):
        return None
    if route.verify_after and name in _WHOLE_ANSWER:
        return f"{name} needs the whole answer, and verify_after tests only its start; remove one of them"
    if name == "agreement" and not route.second_opinions:
        return "agreement compares this answer with other models'; name them, as in second_opinions: [other]"
    needed = signal.needs_gate
    if needed and not policy.gives(policy.gate_model, needed):
        return (
            f"{name} needs {needed.value} from the gate's model, and '{policy.gate_model}' cannot give that; "
            "set gate.model to a model with `hf` or `gguf`. A model with `url` gives p_yes and top_k_entropy"
        )
    if signal.needs.needs_passages and route.retriever is None and name not in route.signal_names:
        return f"{name} reads the route's passages; give this route a retriever"
    if signal.needs.source == "retrieval" and route.retriever is None and len(policy.retrievers) != 1:
        return f"{name} needs a retriever: give this route one, or define exactly one under `retrievers`"
    return None


def _out_of_range(name: str, bound: Bound) -> str | None:
    low, high = REGISTRY[name].bounds
    for value in (bound.at_least, bound.below):
        if value is not None and not low <= value <= high:
            hint = f"did you mean {value / 100:g}?" if (low, high) == (0, 1) and 1 < value <= 100 else "correct it"
            return f"{name} lies between {low:g} and {high:g}, so {value:g} cannot bound it; {hint}"
    return None
