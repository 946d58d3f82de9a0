"""LiteLLM's two logs, and OpenAI's Batch files."""

from collections.abc import Iterator
from typing import Any

from kenroute.evaluation.sources.logs.entries import (
    CUT,
    FAILED,
    NO_CHAT,
    NO_TEXT,
    REDACTED,
    UNKNOWN,
    LeftOut,
    LoggedCall,
    Origin,
    at,
    first,
    nested,
)
from kenroute.evaluation.sources.logs.messages import outcome_of, prompt_of
from kenroute.evaluation.sources.logs.settings import settings_of
from kenroute.messages.fields import Fields
from kenroute.models.providers import provider_shown
from kenroute.records import Json

_CHATS = ("completion", "responses", "messages", "generate_content")  # in a call's type or its URL


def is_litellm(record: Json) -> bool:
    if "response_cost" in record or {"call_type", "messages", "response"} <= record.keys():
        return True
    return "messages" in record and bool(at(record, "response", "choices"))


def litellm(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    _check(record)
    request = {**record, **(nested(record.get("model_parameters")) or {}), "messages": record.get("messages")}
    yield _litellm_call(record, request, record.get("response_cost"))


def is_spend_log(record: Json) -> bool:
    return "spend" in record and ("proxy_server_request" in record or "request_id" in record)


def spend_log(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    _check(record)
    request: Any = nested(record.get("proxy_server_request"))
    request = at(request, "body") or request or {"messages": nested(record.get("messages"))}
    if isinstance(request, str):
        raise LeftOut(CUT if "litellm_truncated" in request else UNKNOWN)
    yield _litellm_call(record, request, record.get("spend"), " (turn on store_prompts_in_spend_logs)")


def _check(record: Json) -> None:
    if (record.get("status") or at(record, "metadata", "status")) == "failure":
        raise LeftOut(FAILED)
    if str(record.get("cache_hit")).strip().lower() in ("true", "t", "1"):
        raise LeftOut("cache hits")
    if record.get("call_type") and not any(word in record["call_type"] for word in _CHATS):
        raise LeftOut(NO_CHAT)
    if at(record, "response", "text") == "redacted-by-litellm":
        raise LeftOut(REDACTED)


def _litellm_call(record: Json, request: object, cost: object, fix: str = "") -> LoggedCall:
    if not nested(first(request, "messages", "input", "prompt", "contents")):
        raise LeftOut(NO_TEXT + fix)
    usage = Fields(record).only("prompt_tokens", "completion_tokens")
    places = (record, record.get("hidden_params"), record.get("litellm_params"), record.get("metadata"), request)
    address = next(filter(None, (first(nested(place), "api_base", "base_url") for place in places)), None)
    return LoggedCall(
        prompt_of(request),
        first(record, "model", "model_group") or "",
        outcome_of(nested(record.get("response")), usage, cost),
        settings_of(request),
        id=first(record, "request_id", "id") or "",
        provider=provider_shown(address, record.get("custom_llm_provider")),
    )


def is_batch_input(record: Json) -> bool:
    return "custom_id" in record and "body" in record


def batch_input(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    request, body = str(record["custom_id"]), record["body"]
    if record.get("url") and not any(word in record["url"] for word in _CHATS):
        raise LeftOut(NO_CHAT, request)
    yield LoggedCall(prompt_of(body), body.get("model", ""), None, settings_of(body), label=request, request=request)


def is_batch_output(record: Json) -> bool:
    return "custom_id" in record and ("response" in record or "error" in record)


def batch_output(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    request, body = str(record["custom_id"]), at(record, "response", "body")
    if record.get("error") or at(record, "response", "status_code") not in (200, None) or not body:
        raise LeftOut(FAILED, request)
    if "choices" not in body and "output" not in body:
        raise LeftOut(NO_CHAT, request)
    yield LoggedCall(
        None, body.get("model", ""), outcome_of(body), id=record.get("id") or "", label=request, request=request
    )
