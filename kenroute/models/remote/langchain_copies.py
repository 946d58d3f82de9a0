"""Shallow copies of a caller's LangChain model, through `bind`, `with_retry` and `with_fallbacks`."""

from typing import Any

from langchain_core.runnables import Runnable
from pydantic import BaseModel

_USUAL_RETRIES = 2  # of the providers' clients
_ARGUMENTS = ("model_kwargs", "extra_body", "kwargs")  # the fields of a layer that hold more request fields
_BILLED_FIELDS = ("service_tier", "modalities", "audio", "cached_content")


def core_of(model: Any) -> Any:
    """The chat model inside its wrappers."""
    return _layers(model)[-1]


def own_fields(model: Any) -> dict[str, Any]:
    """What the model's owner adds to each request, such as bound tools or a service tier."""
    core = core_of(model)
    fields = {name: value for name in _BILLED_FIELDS if (value := getattr(core, name, None))}
    for layer in reversed(_layers(model)):
        for name in _ARGUMENTS:
            fields |= vars(layer).get(name) or {}
    return fields


def own_retries(model: Any) -> int:
    """How often the model would try again by itself."""
    retries = getattr(core_of(model), "max_retries", 0)
    attempts = 1 + (retries if isinstance(retries, int) else _USUAL_RETRIES)
    return max(attempts, *(getattr(layer, "max_attempt_number", 1) for layer in _layers(model))) - 1


def has_fallbacks(model: Any) -> bool:
    return any(vars(layer).get("fallbacks") for layer in _layers(model))


def with_fields(model: Any, changes: dict[str, Any]) -> Any:
    """Each layer takes the changes that it has a field for. It shares the model's clients."""
    own = vars(model) if isinstance(model, BaseModel) else {}
    update = {name: value for name, value in changes.items() if name in own and own[name] != value}
    for name in _ARGUMENTS:
        arguments = update.get(name) or own.get(name) or {}
        if arguments.keys() & changes.keys():  # an argument would win over the field
            update[name] = {key: changes.get(key, value) for key, value in arguments.items()}
    if slot := _slot(model):
        update[slot] = with_fields(own[slot], changes)
        if own.get("fallbacks"):
            update.setdefault("fallbacks", [with_fields(fallback, changes) for fallback in model.fallbacks])
    return model.model_copy(update=update) if update else model


def trying_once(model: Any) -> Any:
    """It makes one call and no more: a retry or a fallback would be billed with no reservation."""
    core = core_of(model)
    retries = 1 if "Google" in type(core).__name__ else 0  # Google's counts attempts
    update: dict[str, Any] = {"max_retries": retries, "max_attempt_number": 1, "fallbacks": []}
    if getattr(core, "n", None) or own_fields(model).get("n"):  # each answer is billed, and only the first is read
        update["n"] = 1
    # The clients were made with the old number. OpenAI's, and those built like it, can be copied with another.
    for name, value in vars(core).items():
        client: Any = getattr(value, "_client", None)
        if _can_retry(value):
            update[name] = value.with_options(max_retries=0)
        elif _can_retry(client):
            update[name] = type(value)(client.with_options(max_retries=0))
    return with_fields(model, update)


def _can_retry(client: object) -> bool:
    return hasattr(client, "with_options") and hasattr(client, "max_retries")


def _slot(model: Any) -> str | None:
    """The field in which a wrapper keeps its model."""
    return next((slot for slot in ("bound", "runnable") if isinstance(vars(model).get(slot), Runnable)), None)


def _layers(model: Any) -> list[Any]:
    """From the outside in."""
    slot = _slot(model)
    return [model, *_layers(vars(model)[slot])] if slot else [model]
