"""Anthropic's Messages API."""

import hashlib
import json
from typing import Any

from pydantic import Field

from kenroute.errors import RemoteError
from kenroute.messages.queries import parse_query
from kenroute.records import Citation, Result, ToolCall, Usage
from kenroute.serving.apis.messages_input import conversation, effort, response_format, tool_choice, tool_definition
from kenroute.serving.apis.turns import pack
from kenroute.serving.apis.wire import (
    MODEL,
    Body,
    Json,
    Part,
    Refused,
    Wire,
    checked,
    cited,
    named_event,
    place_of,
)
from kenroute.serving.failures import HttpError

_REFUSED: Refused = {
    "container": ((), "kenroute runs no tools"),
    "mcp_servers": (([],), "kenroute runs no tools; connect to the server yourself, and offer its tools"),
}
# They steer Anthropic's own service, and a chat API would refuse them.
_LEFT_OUT = ("service_tier", "speed", "inference_geo", "context_management", "diagnostics", "cache_control")
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {408: "timeout_error", 429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"}
_LONGEST_USER = 64  # characters, at OpenAI


class _Request(Body):
    messages: list[Any]
    system: str | list[Any] = ""
    max_tokens: int | None = None
    temperature: int | float | None = Field(None, ge=0, le=2)
    top_p: int | float | None = None
    stop_sequences: list[str] = []
    tools: list[Any] = []
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json = {}
    output_format: Json | None = None  # the older place of output_config.format
    metadata: Json = {}


class _Thinking(Part):
    type: str
    budget_tokens: int | None = None


class Messages(Wire):
    path, name, id_header = "/v1/messages", "messages", "request-id"

    def __init__(self, raw: bytes) -> None:
        request, others = self.read(_Request, raw, _REFUSED)
        for name in [name for name in others if name in _LEFT_OUT]:
            del others[name]
            self.warnings.append(f"'{name}' was not passed on, since only Anthropic's own API takes it")
        if user := str(request.metadata.get("user_id") or ""):
            fits = len(user) <= _LONGEST_USER
            others["user"] = user if fits else hashlib.sha256(user.encode(errors="replace")).hexdigest()
        thinking = checked(_Thinking, request.thinking or {"type": "disabled"}, "thinking")
        self._shows_thinking = thinking.type != "disabled"
        self._has_text = False
        self.query = parse_query(
            conversation(request.system, request.messages),
            request.documents,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            stop=request.stop_sequences,
            tools=[tool_definition(tool, f"tools.{number}") for number, tool in enumerate(request.tools)],
            response_format=response_format(request.output_config.get("format") or request.output_format),
            reasoning_effort=request.output_config.get("effort") or effort(thinking.budget_tokens),
            extra_body=others,
            **tool_choice(request.tool_choice),
        )

    def whole(self, result: Result) -> Json:
        message = self._message(result.model, result.usage) | self._stop(result)
        return message | {"content": self._blocks(result), "kenroute": self.report(result)}

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message(None, Usage()))

    def text(self, text: str) -> bytes:
        start = b"" if self._has_text else _start(0, {"type": "text", "text": ""})
        self._has_text = True
        return start + _delta(0, "text_delta", text=text)

    def closing(self, result: Result, rest: str) -> bytes:
        blocks = self._blocks(result)
        if self._has_text:  # its block is open already
            blocks.sort(key=lambda block: block["type"] != "text")
        events = []
        for index, block in enumerate(blocks):
            events += [*self._fill(index, block, rest), named_event("content_block_stop", index=index)]
        end = {"delta": self._stop(result), "usage": _usage(result.usage), "kenroute": self.report(result)}
        return b"".join([*events, named_event("message_delta", **end), named_event("message_stop")])

    def keep_alive(self) -> bytes:
        return named_event("ping")

    def failed(self, error: HttpError) -> bytes:
        return named_event("error", error=self.error_body(error)["error"])

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kind = _ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        # Anthropic's clients know an overflow by these words, and then shorten the conversation.
        opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": error.body()["error"] | {"type": kind, "message": opening + error.message}}

    def _message(self, model: str | None, usage: Usage) -> Json:
        head = {"id": f"msg_{self.request_id}", "type": "message", "role": "assistant", "model": model or MODEL}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}

    def _stop(self, result: Result) -> Json:
        if self.refuses(result):
            details = {"type": "refusal", "category": None, "explanation": result.answer}
            return {"stop_reason": "refusal", "stop_sequence": None, "stop_details": details}
        return {"stop_reason": _STOPS.get(result.finish_reason, "end_turn"), "stop_sequence": None}

    def _blocks(self, result: Result) -> list[Json]:
        blocks: list[Json] = []
        state = pack(result, result.state)
        if self._shows_thinking and (result.thinking or state):
            blocks.append({"type": "thinking", "thinking": result.thinking, "signature": state})
        elif state and result.tool_calls:
            blocks.append({"type": "redacted_thinking", "data": state})
        # The client parses every text block as the format that it asked for.
        is_unparsable = self.refuses(result) and self.query.settings.response_format
        if self._has_text or not (is_unparsable or (result.tool_calls and not result.answer)):
            # One block, not one a sentence as Anthropic sends: callers that asked for no citations read only the first.
            citations = [_citation(result, citation) for citation in cited(result)]
            blocks.append({"type": "text", "text": result.answer, **({"citations": citations} if citations else {})})
        for call in result.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call, result)})
        return blocks

    def _fill(self, index: int, block: Json, rest: str) -> list[bytes]:
        """A block's events, up to its stop."""
        if block["type"] == "text":
            events = [] if self._has_text else [_start(index, {"type": "text", "text": ""})]
            events += [_delta(index, "citations_delta", citation=one) for one in block.get("citations", ())]
            return events + ([_delta(index, "text_delta", text=rest)] if rest else [])
        if block["type"] == "thinking":
            return [
                _start(index, {"type": "thinking", "thinking": "", "signature": ""}),
                _delta(index, "thinking_delta", thinking=block["thinking"]),
                _delta(index, "signature_delta", signature=block["signature"]),
            ]
        if block["type"] == "tool_use":
            arguments = _delta(index, "input_json_delta", partial_json=json.dumps(block["input"]))
            return [_start(index, block | {"input": {}}), arguments]
        return [_start(index, block)]


def _input(call: ToolCall, result: Result) -> Json:
    try:
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    except (ValueError, RecursionError):
        if result.finish_reason == "length":
            return {}
    raise RemoteError(f"{result.model} called '{call.name}' with arguments that are not a JSON object", retryable=True)


def _citation(result: Result, citation: Citation) -> Json:
    """Each of `kenroute.sources` counts as a search result of one block."""
    blocks = {"search_result_index": citation.passage, "start_block_index": 0, "end_block_index": 1}
    source = {"source": citation.source, "title": place_of(result, citation), "cited_text": citation.quote}
    return {"type": "search_result_location", **blocks, **source}


def _usage(used: Usage) -> Json:
    return {
        "input_tokens": max(used.input_tokens - used.cached_tokens - used.cache_write_tokens, 0),
        "cache_read_input_tokens": used.cached_tokens,
        "cache_creation_input_tokens": used.cache_write_tokens,
        "output_tokens": used.output_tokens,
        "output_tokens_details": {"thinking_tokens": used.reasoning_tokens},
    }


def _start(index: int, block: Json) -> bytes:
    return named_event("content_block_start", index=index, content_block=block)


def _delta(index: int, kind: str, **fields: Any) -> bytes:
    return named_event("content_block_delta", index=index, delta={"type": kind, **fields})
