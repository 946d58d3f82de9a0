"""LiteLLM's two logs, and OpenAI's Batch files."""

from collections.abc import Iterator
from typing import Any

from kenroute.evaluation.sources.logs.entries import (
    CACHED,
    CUT,
    FAILED,
    NO_CHAT,
    NO_TEXT,
    REDACTED,
    UNKNOWN,
    Call,
    Record,
    Skip,
    Source,
    at,
    first,
    is_true,
    nested,
)
from kenroute.evaluation.sources.logs.messages import outcome_of, prompt_of, settings_of
from kenroute.models.providers import provider_shown

_CHATS = ("completion", "responses", "messages", "generate_content")  # in a call's type or its URL


def is_litellm(record: Record) -> bool:
    if "response_cost" in record or {"call_type", "messages", "response"} <= record.keys():
        return True
    return "messages" in record and bool(at(record, "response", "choices"))


def litellm(record: Record, source: Source) -> Iterator[Call]:
    _check(record)
    request = {**(nested(record.get("model_parameters")) or {}), "messages": record.get("messages")}
    yield _litellm_call(record, request, record.get("response_cost"))


def is_spend_log(record: Record) -> bool:
    return "spend" in record and ("proxy_server_request" in record or "request_id" in record)


def spend_log(record: Record, source: Source) -> Iterator[Call]:
    _check(record)
    request: Any = nested(record.get("proxy_server_request"))
    request = at(request, "body") or request or {"messages": nested(record.get("messages"))}
    if isinstance(request, str):
        raise Skip(CUT if "litellm_truncated" in request else UNKNOWN)
    if not first(request, "messages", "input", "prompt", "contents"):
        raise Skip(f"{NO_TEXT} (turn on store_prompts_in_spend_logs)")
    yield _litellm_call(record, request, record.get("spend"))


def _check(record: Record) -> None:
    if (record.get("status") or at(record, "metadata", "status")) == "failure":
        raise Skip(FAILED)
    if is_true(record.get("cache_hit")):
        raise Skip(CACHED)
    if record.get("call_type") and not any(word in record["call_type"] for word in _CHATS):
        raise Skip(NO_CHAT)
    if at(record, "response", "text") == "redacted-by-litellm":
        raise Skip(REDACTED)


def _litellm_call(record: Record, request: object, cost: object) -> Call:
    if not nested(first(request, "messages", "input", "prompt", "contents")):
        raise Skip(NO_TEXT)
    usage = {name: record.get(name) for name in ("prompt_tokens", "completion_tokens")}
    address = (
        record.get("api_base") or at(record, "hidden_params", "api_base") or first(request, "api_base", "base_url")
    )
    return Call(
        prompt_of(request),
        first(record, "model", "model_group") or "",
        outcome_of(nested(record.get("response")), usage, cost),
        settings_of(request),
        id=first(record, "request_id", "id") or "",
        provider=provider_shown(address, record.get("custom_llm_provider")),
    )


def is_batch_input(record: Record) -> bool:
    return "custom_id" in record and "body" in record


def batch_input(record: Record, source: Source) -> Iterator[Call]:
    request, body = str(record["custom_id"]), record["body"]
    if record.get("url") and not any(word in record["url"] for word in _CHATS):
        raise Skip(NO_CHAT, request)
    yield Call(prompt_of(body), body.get("model", ""), None, settings_of(body), label=request, request=request)


def is_batch_output(record: Record) -> bool:
    return "custom_id" in record and ("response" in record or "error" in record)


def batch_output(record: Record, source: Source) -> Iterator[Call]:
    request, body = str(record["custom_id"]), at(record, "response", "body")
    if record.get("error") or at(record, "response", "status_code") not in (200, None) or not body:
        raise Skip(FAILED, request)
    if "choices" not in body and "output" not in body:
        raise Skip(NO_CHAT, request)
    yield Call(None, body.get("model", ""), outcome_of(body), id=record.get("id") or "", label=request, request=request)
