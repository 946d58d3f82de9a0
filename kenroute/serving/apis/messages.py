"""Anthropic's Messages API."""

import hashlib
import json
from typing import Any

from kenroute.errors import RemoteError
from kenroute.messages import anthropic
from kenroute.messages.fields import text_part
from kenroute.messages.transcript import pack
from kenroute.records import Citation, Json, Result, ToolCall, Usage, filled
from kenroute.serving.apis.wire import MODEL, Frames, Wire, cited, named_event
from kenroute.serving.failures import HttpError

# They steer Anthropic's own service, and a chat API would refuse them.
_LEFT_OUT = ("service_tier", "speed", "inference_geo", "context_management", "diagnostics", "cache_control")
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {408: "timeout_error", 429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"}
_LONGEST_USER = 64  # characters, at OpenAI


class Messages(Wire):
    path, name, id_header = "/v1/messages", "messages", "request-id"
    known = (
        *("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice", "thinking", "metadata"),
        *("output_config", "output_format", *_LEFT_OUT),
    )
    refused = {
        "container": (None, "kenroute runs no tools"),
        "mcp_servers": ([], "kenroute runs no tools; connect to the server yourself, and offer its tools"),
    }

    def messages(self) -> list[Any]:
        self.body.need("messages", list)
        return anthropic.conversation(self.body)

    def settings(self) -> Json:
        body = self.body
        for name in body.only(*_LEFT_OUT):
            self.warnings.append(f"'{name}' was not passed on, since only Anthropic's own API takes it")
        user = str(body.inner("metadata").given.get("user_id") or "")
        if user:
            fits = len(user) <= _LONGEST_USER
            self.others["user"] = user if fits else hashlib.sha256(user.encode(errors="replace")).hexdigest()
        thinking, output, choice = map(body.inner, ("thinking", "output_config", "tool_choice"))
        self._shows_thinking = thinking.given and thinking.need("type", str) != "disabled"
        form = output.inner("format") if output.only("format") else body.inner("output_format")  # its older place
        return {
            "max_tokens": body.get("max_tokens", int),
            "stop": body.get("stop_sequences", list),
            "tools": list(map(anthropic.tool_definition, body.each("tools"))),
            "tool_choice": anthropic.tool_choice(choice),
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use", bool) else None,
            "response_format": anthropic.response_format(form),
            "reasoning_effort": output.get("effort", str) or anthropic.effort(thinking.get("budget_tokens", int)),
        }

    def whole(self, result: Result) -> Json:
        message = self._message(result.model, result.usage) | self._stop(result)
        return message | {"content": self._blocks(result), "kenroute": self.report(result)}

    def opening(self) -> Frames:
        yield named_event("message_start", message=self._message(None, Usage()))

    def text(self, text: str) -> Frames:
        if not self.has_text:
            yield _start(0, text_part(""))
        yield _delta(0, "text_delta", text=text)

    def closing(self, result: Result, rest: str) -> Frames:
        blocks = self._blocks(result)
        if self.has_text:  # its block is open already
            blocks.sort(key=lambda block: block["type"] != "text")
        for index, block in enumerate(blocks):
            yield from self._fill(index, block, rest)
            yield named_event("content_block_stop", index=index)
        yield named_event(
            "message_delta", delta=self._stop(result), usage=_usage(result.usage), kenroute=self.report(result)
        )
        yield named_event("message_stop")

    def keep_alive(self) -> Frames:
        yield named_event("ping")

    def failed(self, error: HttpError) -> Frames:
        yield named_event("error", **self.error_body(error))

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
        if self.has_text or not (is_unparsable or (result.tool_calls and not result.answer)):
            # One block, not one a sentence as Anthropic sends: callers that asked for no citations read only the first.
            citations = [_citation(*one) for one in cited(result)]
            blocks.append(text_part(result.answer) | filled({"citations": citations}))
        for call in result.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call, result)})
        return blocks

    def _fill(self, index: int, block: Json, rest: str) -> Frames:
        """A block's events, up to its stop."""
        if block["type"] == "text":
            if not self.has_text:
                yield _start(index, text_part(""))
            for citation in block.get("citations", ()):
                yield _delta(index, "citations_delta", citation=citation)
            if rest:
                yield _delta(index, "text_delta", text=rest)
        elif block["type"] == "thinking":
            yield _start(index, block | {"thinking": "", "signature": ""})
            yield _delta(index, "thinking_delta", thinking=block["thinking"])
            yield _delta(index, "signature_delta", signature=block["signature"])
        elif block["type"] == "tool_use":
            yield _start(index, block | {"input": {}})
            yield _delta(index, "input_json_delta", partial_json=json.dumps(block["input"]))
        else:
            yield _start(index, block)


def _input(call: ToolCall, result: Result) -> Json:
    try:
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    except (ValueError, RecursionError):
        if result.finish_reason == "length":
            return {}
    raise RemoteError(f"{result.model} called '{call.name}' with arguments that are not a JSON object", retryable=True)


def _citation(citation: Citation, place: str) -> Json:
    """Each of `kenroute.sources` counts as a search result of one block."""
    return {
        "type": "search_result_location",
        "search_result_index": citation.passage,
        "start_block_index": 0,
        "end_block_index": 1,
        "source": citation.source,
        "title": place,
        "cited_text": citation.quote,
    }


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
