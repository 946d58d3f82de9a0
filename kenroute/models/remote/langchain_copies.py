"""Shallow copies of a caller's LangChain model, through `bind`, `with_retry` and `with_fallbacks`."""

from collections.abc import Iterator
from typing import Any

from langchain_core.runnables import Runnable

_USUAL_RETRIES = 2  # of the providers' clients
_BILLED_FIELDS = ("service_tier", "modalities", "audio", "cached_content")


def core_of(model: Any) -> Any:
    """The chat model inside its wrappers."""
    return list(_layers(model))[-1]


def own_fields(model: Any) -> dict[str, Any]:
    """What the model's owner adds to each request, such as bound tools or a service tier."""
    core = core_of(model)
    fields = {name: value for name in _BILLED_FIELDS if (value := getattr(core, name, None))}
    for name in ("model_kwargs", "extra_body"):
        fields |= getattr(core, name, None) or {}
    for layer in reversed(list(_layers(model))[:-1]):
        fields |= vars(layer).get("kwargs", {})
    return fields


def own_retries(model: Any) -> int:
    """How often the model would try again by itself."""
    retries = getattr(core_of(model), "max_retries", 0)
    attempts = 1 + (retries if isinstance(retries, int) else _USUAL_RETRIES)
    return max(attempts, *(getattr(layer, "max_attempt_number", 1) for layer in _layers(model))) - 1


def has_fallbacks(model: Any) -> bool:
    return any(vars(layer).get("fallbacks") for layer in _layers(model))


def with_fields(model: Any, changes: dict[str, Any]) -> Any:
    """It shares the model's clients. The model itself where nothing would differ."""
    if slot := _slot(model):
        update = {slot: with_fields(vars(model)[slot], changes)}
        if "kwargs" in vars(model):  # a bound argument would win over the field
            update["kwargs"] = _changed(model.kwargs, changes)
        if "fallbacks" in vars(model):
            update["fallbacks"] = [with_fields(fallback, changes) for fallback in model.fallbacks]
        return model.model_copy(update=update)
    fields = getattr(type(model), "model_fields", {})
    update = {name: value for name, value in changes.items() if name in fields and getattr(model, name) != value}
    for name in ("model_kwargs", "extra_body"):
        arguments = update.get(name) or getattr(model, name, None) or {}
        if name in fields and arguments.keys() & changes.keys():
            update[name] = _changed(arguments, changes)
    return model.model_copy(update=update) if update else model


def trying_once(model: Any) -> Any:
    """It makes one call and no more: a retry or a fallback would be billed with no reservation."""
    update: dict[str, Any] = {}
    if slot := _slot(model):
        single = {"max_attempt_number": 1, "fallbacks": []}
        update = {name: value for name, value in single.items() if name in vars(model)}
        return model.model_copy(update=update | {slot: trying_once(vars(model)[slot])})
    if "max_retries" in getattr(type(model), "model_fields", {}):
        update["max_retries"] = 1 if "Google" in type(model).__name__ else 0  # Google's counts attempts
    # The clients were made with the old number. OpenAI's, and those built like it, can be copied with another.
    for name, value in vars(model).items():
        client: Any = getattr(value, "_client", None)
        if _can_retry(value):
            update[name] = value.with_options(max_retries=0)
        elif _can_retry(client):
            update[name] = type(value)(client.with_options(max_retries=0))
    return model.model_copy(update=update) if update else model


def _can_retry(client: object) -> bool:
    return hasattr(client, "with_options") and hasattr(client, "max_retries")


def _changed(arguments: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return {name: changes.get(name, value) for name, value in arguments.items()}


def _slot(model: Any) -> str | None:
    """The field in which a wrapper keeps its model."""
    return next((slot for slot in ("bound", "runnable") if isinstance(vars(model).get(slot), Runnable)), None)


def _layers(model: Any) -> Iterator[Any]:
    yield model
    if slot := _slot(model):
        yield from _layers(vars(model)[slot])
