"""What a route's answers and a signal's values depend on, so that a run or a profile is never used for other ones."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from kenroute.errors import InputError
from kenroute.messages.queries import BOOKKEEPING_FIELDS, Query
from kenroute.models.backend import Identity
from kenroute.policies.schema import Policy, Route
from kenroute.records import filled
from kenroute.retrievers.manifest import describe_index
from kenroute.signals.registry import REGISTRY, raw_signal
from kenroute.signals.signal import Key, Signal
from kenroute.storage import digest

Fingerprint = dict[str, str]


# By the policy's name for a model. With None, a fingerprint holds only what the policy file itself says.
Identify = Callable[[str], Identity] | None

# These count even at their defaults. Other keys do not, so that a release can add one without voiding stored things.
_ANSWER_KEYS = {"system", "examples", "with_passages", "max_tokens", "temperature", "stop"}
_PROMPT_OPTIONS = {"prompt", "examples", "words"}
_READOUT_OPTIONS = {"centre", "locality"}  # they weigh the evidence, and so touch no other signal
_HARMLESS_FIELDS = {*BOOKKEEPING_FIELDS, "include", "stream_options", "logprobs", "top_logprobs"}
_HASHED = {"template", "prompt", "probe prompt", "options", "index"}


def route_fingerprint(policy: Policy, route: Route, identify: Identify) -> Fingerprint:
    given = policy.generation_of(route)
    generation = given.model_dump(mode="json", exclude_defaults=True) | given.model_dump(
        mode="json", include=_ANSWER_KEYS
    )
    if route.retriever is None:
        del generation["with_passages"]
        generation["examples"] = [[example["query"], example["answer"]] for example in generation["examples"]]
    if route.verify_after:
        generation["verify_after"] = route.verify_after  # the route's signals are read from that many tokens
    spec = policy.models[route.model]
    price = spec.price and f"{spec.price.input_per_million:g}/{spec.price.output_per_million:g}"
    return {
        **_model(policy, route.model, identify),
        "prompt": digest(generation),
        "price": str(price if policy.cost_unit == "usd" else spec.parameters),
        **(_retriever(policy, route.retriever) if route.retriever else {"index": "none"}),
    }


def signal_fingerprint(policy: Policy, key: Key, identify: Identify) -> Fingerprint:
    """Of a training-free signal. For one read from an answer, the route's fingerprint counts as well."""
    signal = raw_signal(key.name)
    kin = [signal]
    parts: Fingerprint = {"method": str(signal.method)} if signal.method > 1 else {}
    if signal.needs.needs_gate:
        parts |= {f"gate {name}": value for name, value in _model(policy, policy.gate_model, identify).items()}
    if signal.needs.source == "retrieval":
        parts |= _retriever(policy, key.scope or "")
    if key.name == "agreement":
        models = policy.route(key.scope).second_opinions
        parts["second opinion"] = ", ".join(sorted(_portable(policy.models[m].model_name or m) for m in models))
    if signal.needs.source in ("gate", "extra"):
        # A probe's prompt stands under one signal's name, and shapes every signal that reads the same evidence.
        kin = [other for other in REGISTRY.values() if isinstance(other, Signal) and other.needs is signal.needs]
    if signal.needs.source == "gate":
        parts["layout"] = policy.gate.layout
        if policy.gate.layout == "shared":
            spec = policy.generation
            parts["prompt"] = digest([spec.system, [[example.query, example.answer] for example in spec.examples]])
    prompts, options = {}, {}
    for other in kin:
        given = policy.options(other.name)
        prompts[other.name] = given.model_dump(mode="json", include=_PROMPT_OPTIONS)
        ignored = _PROMPT_OPTIONS if other is signal else _PROMPT_OPTIONS | _READOUT_OPTIONS
        options[other.name] = given.model_dump(mode="json", exclude=ignored, exclude_defaults=True)
    for name, by_signal in (("probe prompt", prompts), ("options", options)):
        parts[name] = digest(filled(by_signal))
    return parts


def in_policy(policy: Policy, key: Key) -> bool:
    """Whether the signal is registered and the policy has the route or retriever that it belongs to."""
    signal = REGISTRY.get(key.name)
    if signal is None or key.scope is None:
        return signal is not None
    if isinstance(signal, Signal) and signal.needs.source == "retrieval":
        return key.scope in policy.retrievers
    return any(route.name == key.scope for route in policy.all_routes)


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """For each part that both name and that differs, a phrase such as "another model (a, now b)"."""
    if "options" in then and "options" in now:  # of a signal, whose first method goes unnamed
        then, now = {"method": "1", **then}, {"method": "1", **now}
    return {
        part: f"{'other' if part == 'options' else 'another'} {part}"
        + ("" if part.removeprefix("gate ") in _HASHED else f" ({was}, now {now[part]})")
        for part, was in then.items()
        if now.get(part, was) != was
    }


def is_decisive(part: str) -> bool:
    """Whether a change in this part makes fitted weights meaningless, and not only less exact."""
    decisive = ("model", "revision", "layout", "probe prompt", "options", "method", "second opinion")
    return part.removeprefix("gate ") in decisive


def query_traits(query: Query) -> list[str]:
    """What a caller brought besides the question that can change how often a route is right."""
    settings = query.settings
    brought = {
        "system prompt": any(message.role == "system" for message in query.messages),
        "history": sum(message.role != "system" for message in query.messages) > 1,
        "documents": query.documents is not None,
        "images": any(message.media for message in query.messages),
        "sampling settings": settings.temperature or settings.frequency_penalty or settings.presence_penalty,
        "length limit": settings.max_tokens or settings.stop,
        "tools or response format": settings.has_form,
        "reasoning effort": settings.reasoning_effort,
        "other request fields": {*(settings.extra_body or ()), *(settings.responses_body or ())} - _HARMLESS_FIELDS,
    }
    return [trait for trait, present in brought.items() if present]


def _model(policy: Policy, model: str, identify: Identify) -> Fingerprint:
    if identify:
        known = identify(model)
        parts = {"revision": known.revision, "precision": known.precision, "template": known.template}
        return {"model": _portable(known.name), **parts}
    spec = policy.models[model]
    name, revision = spec.model_name, getattr(spec, "revision", None)
    pinned = {"revision": revision} if revision and re.fullmatch("[0-9a-f]{40}", revision) else {}
    return {"model": _portable(name), **pinned} if name else {}


def _portable(name: str) -> str:
    """A model in a folder goes by the folder's name, wherever it lies."""
    return Path(name).name if Path(name).is_absolute() else name


def _retriever(policy: Policy, name: str) -> Fingerprint:
    spec = policy.retrievers[name]
    try:
        index = describe_index(spec.index).fingerprint if spec.index else "given at run time"
    except InputError:
        index = "missing"
    # One part holds both, so that adding `read_tokens` differs from what was stored without it.
    read = f" with read_tokens {spec.read_tokens}" if spec.read_tokens else ""
    return {"index": index, "top_k": f"{spec.top_k}{read}"}
