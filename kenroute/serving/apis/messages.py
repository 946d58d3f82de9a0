"""Anthropic's Messages API."""

import hashlib
import json
from typing import Any, Literal

from pydantic import Field

from kenroute.errors import TierError
from kenroute.queries import parse_query
from kenroute.records import Citation, Result, ToolCall, Usage
from kenroute.serving.apis.turns import Turns, is_packed, pack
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
    without_nulls,
)
from kenroute.serving.failures import FieldError, HttpError

_REFUSED: Refused = {
    "container": ((), "kenroute runs no tools"),
    "mcp_servers": (([],), "kenroute runs no tools; connect to the server yourself, and offer its tools"),
}
# They steer Anthropic's own service, and a chat API would refuse them.
_LEFT_OUT = ("service_tier", "speed", "inference_geo", "context_management", "diagnostics", "cache_control")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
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


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Block(Part):
    type: str
    cache_control: Json | None = None
    text: str = ""
    source: str | Json = {}
    title: str = ""
    context: str = ""
    content: str | list[Any] = ""
    is_error: bool = False
    signature: str = ""
    data: str = ""


class _ToolUse(Part):
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    tool_use_id: str


class _Tool(Part):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _Choice(Part):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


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
            _conversation(request),
            request.documents,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            stop=request.stop_sequences,
            tools=[_tool(tool, f"tools.{number}") for number, tool in enumerate(request.tools)],
            response_format=_format(request.output_config.get("format") or request.output_format),
            reasoning_effort=request.output_config.get("effort") or _effort(thinking.budget_tokens),
            extra_body=others,
            **_tool_choice(request.tool_choice),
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


def _conversation(request: _Request) -> list[Json]:
    turns = Turns()
    if request.system:
        turns.add("system", _parts(request.system, "system"))
    for number, given in enumerate(request.messages):
        message, parts = checked(_Message, given, f"messages.{number}"), []
        for index, raw in enumerate(_listed(message.content)):
            place = f"messages.{number}.content.{index}"
            block = checked(_Block, raw, place)
            if message.role == "assistant":
                _add_to_reply(turns, block, raw, place)
            elif block.type == "tool_result":
                output = _parts(block.content, f"{place}.content")
                if block.is_error:  # a chat's tool message has no such flag
                    output.insert(0, {"type": "text", "text": "The tool failed:"})
                turns.result(checked(_ToolResult, raw, place).tool_use_id, _cached(output, block))
            else:
                parts += _cached(_part(block, place), block)
        if parts:
            turns.add(message.role, parts)
    return turns.messages()


def _add_to_reply(turns: Turns, block: _Block, raw: Json, place: str) -> None:
    if block.type == "text":
        turns.say(block.text)
    elif block.type == "tool_use":
        use = checked(_ToolUse, raw, place)
        turns.call(ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)).to_openai())
    elif block.type not in ("thinking", "redacted_thinking"):
        raise FieldError(place, f"{place}: an assistant's '{block.type[:40]}' block is not supported; leave it out")
    elif is_packed(state := block.signature or block.data):  # any other is Claude's, and no other model can read it
        turns.unpack(state, place)


def _listed(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(content: str | list[Any], place: str) -> list[Json]:
    parts = []
    for index, raw in enumerate(_listed(content)):
        block = checked(_Block, raw, f"{place}.{index}")
        parts += _cached(_part(block, f"{place}.{index}"), block)
    return parts


def _cached(parts: list[Json], block: _Block) -> list[Json]:
    if block.cache_control and parts:
        parts[-1]["cache_control"] = block.cache_control
    return parts


def _part(block: _Block, place: str) -> list[Json]:
    if block.type == "text":
        return [{"type": "text", "text": block.text}]
    source = block.source if isinstance(block.source, dict) else {}
    about = [block.title, block.context, block.source if isinstance(block.source, str) else ""]
    heading = [{"type": "text", "text": "\n".join(filter(None, about))}] if any(about) else []
    match block.type, source:
        case "search_result", _:
            return heading + _parts(block.content, f"{place}.content")
        case "document", {"type": "text", "data": str(content)} | {"content": str(content) | list(content)}:
            return heading + _parts(content, f"{place}.source")
        case "image" | "document", {"type": "base64", "media_type": str(kind), "data": str(data)}:
            url = f"data:{kind};base64,{data}"
        case "image" | "document", {"type": "url", "url": str(url)}:
            pass
        case "image" | "document", _:
            raise FieldError(place, f"{place}.source: give the content itself, as base64 data or text, or its URL")
        case _:
            raise FieldError(place, f"{place}: a '{block.type[:40]}' block is not supported; send it as text")
    if block.type == "image":
        return [{"type": "image_url", "image_url": {"url": url}}]
    return [*heading, {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}]


def _tool(given: Any, place: str) -> Json:
    if isinstance(given, dict) and given.get("type") not in (None, "custom"):
        kind = str(given["type"])[:40]
        raise FieldError(place, f"{place}: only Claude knows the tool '{kind}'; define it with an input_schema")
    tool = checked(_Tool, given, place)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": without_nulls(function | {"strict": tool.strict})}


def _tool_choice(given: Json | None) -> Json:
    if given is None:
        return {}
    choice = checked(_Choice, given, "tool_choice")
    named = {"type": "function", "function": {"name": choice.name}}
    one_at_a_time = {"parallel_tool_calls": False} if choice.disable_parallel_tool_use else {}
    return {"tool_choice": _CHOICES.get(choice.type, named), **one_at_a_time}


def _format(given: Any) -> Json | None:
    if given is None:
        return None
    if not isinstance(given, dict) or not isinstance(schema := given.get("schema"), dict):
        raise FieldError("output_config.format", "output_config.format needs a JSON schema under 'schema'")
    # Not `strict`: OpenAI then refuses optional properties, which Anthropic allows. The reply is checked anyway.
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def _effort(budget: int | None) -> str | None:
    if budget is None:
        return None
    if budget < 4096:
        return "low"
    return "medium" if budget < 16384 else "high"


def _input(call: ToolCall, result: Result) -> Json:
    try:
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    except (ValueError, RecursionError):
        if result.finish_reason == "length":
            return {}
    raise TierError(f"{result.model} called '{call.name}' with arguments that are not a JSON object", retryable=True)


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
