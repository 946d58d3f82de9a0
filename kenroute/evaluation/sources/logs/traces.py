"""Traces from Langfuse, LangSmith and OpenTelemetry."""

import re
from collections.abc import Iterator
from typing import Any

from kenroute.evaluation.sources.logs.dialects import chat_tools, is_part
from kenroute.evaluation.sources.logs.entries import (
    FAILED,
    NO_CHAT,
    NO_TEXT,
    UNKNOWN,
    LeftOut,
    LoggedCall,
    Origin,
    Score,
    amount,
    at,
    first,
    nested,
)
from kenroute.evaluation.sources.logs.messages import is_envelope, outcome_of, prompt_of, tokens_of
from kenroute.evaluation.sources.logs.settings import settings_of
from kenroute.models.providers import provider_shown
from kenroute.records import Json, as_text

_TRACE = ("trace_id", "traceId")
_OBSERVATION = ("observation_id", "observationId")
_TRANSCRIPT = re.compile(r"(?:system|developer|user|human): ", re.IGNORECASE)  # messages run together as one text


def is_langfuse(record: Json) -> bool:
    if record.get("type") == "GENERATION" or "provided_model_name" in record:
        return True
    return "type" in record and "attributes" not in record and any(key in record for key in _TRACE)


def langfuse(record: Json, origin: Origin) -> Iterator[LoggedCall]:
    if str(record.get("type")).strip().upper() != "GENERATION":
        raise LeftOut(NO_CHAT)
    if record.get("level") == "ERROR":
        raise LeftOut(FAILED)
    usage = _langfuse_usage(nested(first(record, "usage_details", "usageDetails")) or {})
    cost = first(record, "total_cost", "totalCost", "calculatedTotalCost")
    request, reply = _unpacked(record.get("input")), _unpacked(record.get("output"))
    if isinstance(request, str) and _TRANSCRIPT.match(request):
        raise LeftOut(UNKNOWN)
    request, defined = _without_tools(request)
    metadata = record.get("metadata")
    attributes = at(metadata, "attributes")
    echoed = reply if at(reply, "object") == "response" else None  # the Responses API repeats the request's settings
    settings = settings_of({"tools": defined or at(attributes, "gen_ai.tool.definitions")})
    for place in (echoed, metadata, first(record, "model_parameters", "modelParameters"), request):
        settings |= settings_of(place)
    system = at(echoed, "instructions") if at(request, 0, "role") != "system" else None
    if not isinstance(reply, str | None) and not is_envelope(as_text(reply)):  # an answer that is JSON
        reply = as_text(record["output"])
    yield LoggedCall(
        prompt_of(request, system),
        first(record, "provided_model_name", "providedModelName", "model") or "",
        outcome_of(reply, usage, cost),
        settings,
        id=record.get("id") or "",
        targets=(first(record, *_TRACE) or "",),
        provider=provider_shown(at(attributes, "server.address")),
    )


def _unpacked(value: Any) -> Any:
    """Tracers turn a message's parts into JSON text. Here they are parts again."""
    value = nested(value)
    if isinstance(value, list):
        return [_unpacked(item) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict):
        return value
    if "role" not in value:
        return value | {"messages": _unpacked(value["messages"])} if "messages" in value else value
    parts = nested(value.get("content"))
    if isinstance(parts, list) and parts and all(map(is_part, parts)):
        return value | {"content": parts}
    return value


def _without_tools(request: Any) -> tuple[Any, list[Json]]:
    """Langfuse's LangChain handler adds each tool's definition as a `tool` message that answers no call."""
    tools: list[Json] = []
    while isinstance(request, list) and request and at(request, -1, "role") == "tool":
        last = request[-1]
        tool = nested(last.get("content"))
        is_defined = at(tool, "type") == "function" or first(tool, "input_schema", "function_declarations", "toolSpec")
        if last.get("tool_call_id") or not is_defined:
            break
        request, tools = request[:-1], [*chat_tools(tool), *tools]
    return request, tools


def _langfuse_usage(details: Json) -> Json:
    """Unless it is in OpenAI's form, each token is under one key only, such as input or input_cached_tokens."""
    if "prompt_tokens" in details:
        return details

    def total(*words: str) -> float:
        return sum(amount(count) or 0 for key, count in details.items() if any(word in key for word in words))

    return {
        "input_tokens": total("input"),
        "output_tokens": total("output"),
        "cached_tokens": total("cached", "cache_read"),
        "cache_write_tokens": total("cache_creation"),
        "reasoning_tokens": total("reasoning"),
    }


def is_langfuse_score(record: Json) -> bool:
    return {"name", "value"} <= record.keys() and any(key in record for key in (*_TRACE, *_OBSERVATION))


def langfuse_score(record: Json, origin: Origin) -> Iterator[Score]:
    categorical = first(record, "data_type", "dataType") == "CATEGORICAL"
    value = first(record, "string_value", "stringValue") if categorical else None
    yield Score(first(record, *_OBSERVATION, *_TRACE) or "", record["name"], value or record["value"])


def is_langsmith(record: Json) -> bool:
    return "run_type" in record


def langsmith(record: Json, origin: Origin) -> Iterator[LoggedCall | Score]:
    """Feedback is often on the trace's root, which is no chat call itself."""
    for name, stats in (nested(record.get("feedback_stats")) or {}).items():
        if at(stats, "avg") is not None:
            yield Score(record.get("id") or str(origin), name, stats["avg"])
    if record["run_type"] != "llm":
        raise LeftOut(NO_CHAT)
    if record.get("error") or record.get("status") == "error":
        raise LeftOut(FAILED)
    inputs, outputs = nested(record.get("inputs")), nested(record.get("outputs"))
    parameters = at(record, "extra", "invocation_params")
    generation = at(outputs, "generations", 0, 0) or at(outputs, "generations", 0)
    reply = first(generation, "message", "text") if generation else at(outputs, "messages", -1) or outputs
    if isinstance(at(reply, "output"), str):  # what a traced function returned
        reply = reply["output"]
    usage = at(reply, "kwargs", "usage_metadata") or at(outputs, "usage_metadata")
    usage = tokens_of(record) | tokens_of(usage or at(outputs, "llm_output", "token_usage"))
    outcome = outcome_of(reply, None, record.get("total_cost")) | usage
    if at(generation, "generation_info", "finish_reason") == "length":
        outcome["finish_reason"] = "length"
    yield LoggedCall(
        prompt_of(inputs),
        at(record, "extra", "metadata", "ls_model_name") or first(parameters, "model", "model_name") or "",
        outcome,
        settings_of(parameters) | settings_of(inputs),
        id=record.get("id") or str(origin),
        targets=(record.get("trace_id") or "",),
        provider=provider_shown(first(parameters, "base_url", "openai_api_base", "azure_endpoint")),
    )


def is_span(record: Json) -> bool:
    if any(key.startswith("gen_ai.") for key in record):
        return True
    return "attributes" in record and any(key in record for key in (*_TRACE, "context", "spanId", "span_id", "name"))


def span(record: Json, origin: Origin) -> Iterator[LoggedCall | Score]:
    """A span or an event, as OTLP or an SDK's console exporter writes it."""
    found = _attributes(record)
    own = first(record, "spanId", "span_id") or at(record, "context", "span_id") or str(origin)
    for event in (found, *map(_attributes, record.get("events") or ())):
        if (value := first(event, "evaluation.score.value", "evaluation.score.label")) is not None:
            target = event.get("response.id") if event is found else None
            yield Score(target or own, event.get("evaluation.name") or "evaluation", value)
        elif "output.messages" in event:  # the content may be an event of the span
            found = event | found
    if "evaluation.name" in found and "output.messages" not in found:
        return
    model = first(found, "response.model", "request.model")
    if not model or found.get("operation.name", "chat") not in ("chat", "text_completion", "generate_content"):
        raise LeftOut(NO_CHAT)
    status = first(record.get("status"), "code", "status_code")
    if found.get("error.type") or status in (2, "ERROR", "STATUS_CODE_ERROR"):
        raise LeftOut(FAILED)
    if not found.get("input.messages") or not found.get("output.messages"):
        raise LeftOut(f"{NO_TEXT} (turn on the capture of message content)")
    usage = {name: found.get(f"usage.{name}") for name in ("input_tokens", "output_tokens")}
    usage["cached_tokens"] = found.get("usage.cache_read.input_tokens")
    usage["cache_write_tokens"] = found.get("usage.cache_creation.input_tokens")
    usage["reasoning_tokens"] = found.get("usage.reasoning.output_tokens")
    asked = {name.removeprefix("request."): value for name, value in found.items() if name.startswith("request.")}
    yield LoggedCall(
        prompt_of(nested(found["input.messages"]), found.get("system_instructions")),
        model,
        outcome_of(at(found["output.messages"], 0), usage),
        settings_of(asked | {"tools": found.get("tool.definitions")}),
        id=own,
        targets=(found.get("response.id") or "", first(record, *_TRACE) or ""),
        provider=provider_shown(found.get("server.address")),
    )


def _attributes(record: Json) -> Json:
    given = record.get("attributes", record) or {}
    given = _plain({"kvlistValue": {"values": given}}) if isinstance(given, list) else given
    return {key.removeprefix("gen_ai."): value for key, value in given.items()}


def _plain(value: Json) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if "arrayValue" in value:
        return [_plain(item) for item in value["arrayValue"].get("values", ())]
    if "kvlistValue" in value:
        return {pair["key"]: _plain(pair.get("value", {})) for pair in value["kvlistValue"].get("values", ())}
    return next(iter(value.values()), None)
