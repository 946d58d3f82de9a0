"""Anthropic's Messages API."""

import hashlib
import json
from typing import Any

from kenroute.errors import RemoteError
from kenroute.messages import anthropic
from kenroute.messages.fields import text_part
from kenroute.messages.native import Thought
from kenroute.messages.transcript import pack, packed
from kenroute.records import Citation, Json, Result, ToolCall, Usage, filled, without
from kenroute.serving.apis.wire import MODEL, Frames, Wire, cited, named_event, with_cost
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
    refused = {}
    passed_headers = ("anthropic-version", "anthropic-beta")
    _start: Json = {}  # the provider's first event
    _count = 0  # of the blocks that have been opened
    _offset = 0  # of a provider's, behind another model's thinking
    _thought: Thought | None = None  # the latest, while its block is open
    _signed = ""  # the state that has gone with streamed thinking

    def messages(self) -> list[Any]:
        self.body.need("messages", list)
        return anthropic.conversation(self.body)

    def settings(self) -> Json:
        body = self.body
        for name in body.only(*_LEFT_OUT):
            self.warnings.append(f"'{name}' was not passed on, since only Anthropic's own API takes it")
        for name in filled(body.only("container", "mcp_servers")):
            body.pass_by(f"'{name}'")
        user = str(body.inner("metadata").given.get("user_id") or "")
        if user:
            fits = len(user) <= _LONGEST_USER
            self.others["user"] = user if fits else hashlib.sha256(user.encode(errors="replace")).hexdigest()
        thinking, output, choice = map(body.inner, ("thinking", "output_config", "tool_choice"))
        self._shows_thinking = thinking.given and thinking.need("type", str) != "disabled"
        form = output.inner("format") if output.only("format") else body.inner("output_format")  # its older place
        effort = output.get("effort", str) or anthropic.effort(thinking.get("budget_tokens", int))
        return {
            "max_tokens": body.get("max_tokens", int),
            "stop": body.get("stop_sequences", list),
            "tools": list(map(anthropic.tool_definition, body.each("tools"))),
            "tool_choice": anthropic.tool_choice(choice),
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use", bool) else None,
            "response_format": anthropic.response_format(form),
            "reasoning_effort": "none" if thinking.given and not self._shows_thinking else effort,
        }

    def whole(self, result: Result) -> Json:
        message = self._message(result.model) | self._stop(result) | (self.passed or {"content": self._blocks(result)})
        message.pop("kenroute_ending", None)
        return message | {"id": f"msg_{self.request_id}", "usage": self._usage(result), "kenroute": self.report(result)}

    def opening(self) -> Frames:
        message = self._message(None) | self._start.get("message", {}) | {"id": f"msg_{self.request_id}"}
        yield named_event("message_start", **without(self._start, ["type"]) | {"message": message})

    def relayed(self, given: Json) -> Frames:
        if given["type"] == "message_start":
            self._start = given
            yield from self._end_thought()
            self._offset = self._count
        elif self._offset and "index" in given:
            yield from super().relayed(given | {"index": given["index"] + self._offset})
        else:
            yield from super().relayed(given)

    def thought(self, thought: Thought) -> Frames:
        if not self._shows_thinking:
            return
        if not self._thought:
            yield self._open({"type": "thinking", "thinking": "", "signature": ""})
        self._thought = thought
        yield self._delta("thinking_delta", thinking=thought.text)

    def text(self, text: str) -> Frames:
        if not self.has_text:
            yield from self._end_thought()
            yield self._open(text_part(""))
        yield self._delta("text_delta", text=text)

    def closing(self, result: Result, rest: str) -> Frames:
        if not self.is_relaying:
            yield from self._end_thought(pack(result, result.state))
            for block in self._unsent(result):
                yield from self._fill(block, rest if self.passed is None else block.get("text", ""))
                yield named_event("content_block_stop", index=self._count - 1)
        own = (self.passed or {}).get("kenroute_ending") or {"delta": self._stop(result)}
        ending = without(own, ["type"]) | {"usage": self._usage(result), "kenroute": self.report(result)}
        yield named_event("message_delta", **ending)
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

    def _message(self, model: str | None) -> Json:
        head = {"id": f"msg_{self.request_id}", "type": "message", "role": "assistant", "model": model or MODEL}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}

    def _usage(self, result: Result) -> Json:
        return with_cost(_usage(result.answer_usage), result, (self.passed or {}).get("usage"))

    def _end_thought(self, state: str = "") -> Frames:
        if self._thought:
            self._signed = state or packed(self._thought.state(), {})
            yield self._delta("signature_delta", signature=self._signed)
            yield named_event("content_block_stop", index=self._count - 1)
        self._thought = None

    def _unsent(self, result: Result) -> list[Json]:
        """Thinking never follows the text, since a client takes the last block for the answer."""
        if self.passed is not None and not self.has_text:
            return self.passed["content"]
        blocks = self._blocks(result)
        if not (self.has_text or self._signed):
            return blocks
        state = pack(result, result.state)
        late = (
            [{"type": "redacted_thinking", "data": state}]
            if result.tool_calls and state not in ("", self._signed)
            else []
        )
        return [*(b for b in blocks if b["type"] == "text"), *late, *(b for b in blocks if b["type"] == "tool_use")]

    def _open(self, block: Json) -> bytes:
        self._count += 1
        return named_event("content_block_start", index=self._count - 1, content_block=block)

    def _delta(self, kind: str, **fields: Any) -> bytes:
        return named_event("content_block_delta", index=self._count - 1, delta={"type": kind, **fields})

    def _stop(self, result: Result) -> Json:
        if self.refuses(result):
            details = {"type": "refusal", "category": None, "explanation": result.answer}
            return {"stop_reason": "refusal", "stop_sequence": None, "stop_details": details}
        return {"stop_reason": _STOPS.get(result.finish_reason, "end_turn"), "stop_sequence": None}

    def _blocks(self, result: Result) -> list[Json]:
        blocks: list[Json] = []
        state = pack(result, result.state)
        if self._shows_thinking and (result.thinking or state):
            blocks.append({"type": "thinking", "thinking": result.thinking, "signature": state or packed({}, {})})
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

    def _fill(self, block: Json, rest: str) -> Frames:
        """A block's events, up to its stop."""
        if block["type"] == "text":
            if not self.has_text:
                yield self._open(text_part(""))
            for citation in block.get("citations", ()):
                yield self._delta("citations_delta", citation=citation)
            if rest:
                yield self._delta("text_delta", text=rest)
        elif block["type"] == "thinking":
            yield self._open(block | {"thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=block["thinking"])
            yield self._delta("signature_delta", signature=block["signature"])
        elif block["type"] == "tool_use":
            yield self._open(block | {"input": {}})
            yield self._delta("input_json_delta", partial_json=json.dumps(block["input"]))
        else:
            yield self._open(block)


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
