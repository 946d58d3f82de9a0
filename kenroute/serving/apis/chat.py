"""OpenAI's chat completion format: requests in, completions and stream events out."""

import json
import time
from dataclasses import dataclass, fields
from typing import Any

from kenroute.errors import InputError, suggest
from kenroute.queries import Query, Settings, parse_query
from kenroute.records import Result

MODEL = "kenroute"
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_SETTINGS = tuple(field.name for field in fields(Settings))
_READ = (*_SETTINGS, "messages", "documents", "stream", "stream_options", "max_completion_tokens")
# These cannot change what the answer says.
_IGNORED = (
    *("model", "user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_ON_THE_TIER = "put it in a tier's extra_body in the policy"
# These would change it: the values that ask for nothing, and what to do otherwise.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "send one request for each answer"),
    "logprobs": ((False,), "the reply's kenroute.signals holds the answer's confidence"),
    "top_logprobs": ((0,), "the reply's kenroute.signals holds the answer's confidence"),
    "logit_bias": (({},), f"token ids differ between tiers, so {_ON_THE_TIER}"),
    "functions": (([],), "use tools"),
    "function_call": (("none",), "use tool_choice"),
    "modalities": ((["text"],), "answers are text"),
    "audio": ((), "answers are text"),
    "store": ((False,), "set operations.log in the policy"),
    "reasoning_effort": ((), _ON_THE_TIER),
    "verbosity": ((), _ON_THE_TIER),
    "web_search_options": ((), _ON_THE_TIER),
}


class FieldError(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class ChatRequest:
    query: Query
    stream: bool
    include_usage: bool


def parse_request(raw: bytes | bytearray) -> ChatRequest:
    try:
        body = json.loads(raw, parse_constant=_not_a_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON ({error}); send a chat completion request") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object with `messages`")
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
            raise FieldError(name, f"this value of '{name}' is not supported; {_UNSUPPORTED[name][1]}")
        if name not in (*_READ, *_IGNORED, *_UNSUPPORTED):
            raise FieldError(name[:80], f"unknown field '{name[:80]}'; {suggest(name[:80], _READ)}")
    if "messages" not in body:
        raise FieldError("messages", 'messages is missing; give a list such as [{"role": "user", "content": "..."}]')
    for name, kind, wanted in (
        ("messages", list, "a list"),
        ("stream", bool, "true or false"),
        ("stream_options", dict, "an object"),
        ("parallel_tool_calls", bool, "true or false"),
    ):
        if name in body and not isinstance(body[name], kind):
            raise FieldError(name, f"{name} must be {wanted}")
    if (cap := body.get("max_completion_tokens")) is not None and body.setdefault("max_tokens", cap) != cap:
        raise FieldError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
    query = parse_query(body["messages"], body.get("documents"), **{name: body.get(name) for name in _SETTINGS})
    return ChatRequest(query, body.get("stream", False), bool(body.get("stream_options", {}).get("include_usage")))


def encoded(body: Any) -> bytes:
    """ASCII only: some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return json.dumps(body, separators=(",", ":")).encode()


def event(body: Any) -> bytes:
    return b"data: " + encoded(body) + b"\n\n"


def model_card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": MODEL}


def completion(result: Result) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.answer, "refusal": None}
    if result.tool_calls:
        message |= {"content": result.answer or None, "tool_calls": _tool_calls(result)}
    return {
        "id": f"chatcmpl-{result.request_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": result.model or MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": result.finish_reason, "logprobs": None}],
        "usage": _usage(result),
        "kenroute": result.to_dict(),
    }


class Chunks:
    """The events of one stream. Which model answers is not known at its start, so all of them name the router."""

    def __init__(self, request_id: str, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._head = {
            "id": f"chatcmpl-{request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": MODEL,
        }

    def opening(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def text(self, text: str) -> bytes:
        return self._delta({"content": text})

    def closing(self, result: Result) -> bytes:
        events = [self._delta({"tool_calls": [{"index": i, **call}]}) for i, call in enumerate(_tool_calls(result))]
        events.append(self._delta({}, result.finish_reason, kenroute=result.to_dict()))
        if self._include_usage:
            events.append(event({**self._head, "choices": [], "usage": _usage(result)}))
        return b"".join(events) + DONE

    def _delta(self, delta: dict[str, Any], finish: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}
        return event({**self._head, "choices": [choice], **more})


def _tool_calls(result: Result) -> list[dict[str, Any]]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in result.tool_calls
    ]


def _usage(result: Result) -> dict[str, int]:
    read, written = result.usage.input_tokens, result.usage.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is not a number")
