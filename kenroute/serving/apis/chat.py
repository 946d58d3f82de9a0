"""OpenAI's chat completions."""

from dataclasses import fields
from typing import Any

from kenroute.errors import suggest
from kenroute.queries import Settings, parse_query
from kenroute.records import Decision, Result
from kenroute.serving.apis.wire import MODEL, Body, Json, Wire, event, parse
from kenroute.serving.failures import FieldError

_SETTINGS = tuple(field.name for field in fields(Settings))
# These cannot change what the answer says.
_IGNORED = (
    *("model", "user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_ON_THE_MODEL = "put it in a model's extra_body in the policy"
# These would change it: the values that ask for nothing, and what to do otherwise.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "send one request for each answer"),
    "logprobs": ((False,), "the reply's kenroute.signals holds the answer's confidence"),
    "top_logprobs": ((0,), "the reply's kenroute.signals holds the answer's confidence"),
    "logit_bias": (({},), f"token ids differ between models, so {_ON_THE_MODEL}"),
    "functions": (([],), "use tools"),
    "function_call": (("none",), "use tool_choice"),
    "modalities": ((["text"],), "answers are text"),
    "audio": ((), "answers are text"),
    "store": ((False,), "set operations.log in the policy"),
    "reasoning_effort": ((), _ON_THE_MODEL),
    "verbosity": ((), _ON_THE_MODEL),
    "web_search_options": ((), _ON_THE_MODEL),
}


class _Request(Body):
    messages: list[Any]
    documents: Any = None
    stream: bool = False
    stream_options: Json = {}
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None


class Chat(Wire):
    path, name = "/v1/chat/completions", "chat"

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        request = parse(_Request, raw)
        given = dict(request)
        for name, value in (request.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
                raise FieldError(name, f"this value of '{name}' is not supported; {_UNSUPPORTED[name][1]}")
            if name not in (*_SETTINGS, *_IGNORED, *_UNSUPPORTED):
                hint = suggest(name[:80], [*_SETTINGS, *_Request.model_fields])
                raise FieldError(name[:80], f"unknown field '{name[:80]}'; {hint}")
        limit = request.max_completion_tokens
        if limit is not None and given.setdefault("max_tokens", limit) != limit:
            raise FieldError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
        self.query = parse_query(request.messages, request.documents, **{name: given.get(name) for name in _SETTINGS})
        self.stream = request.stream and not self.decide_only
        self._include_usage = request.stream_options.get("include_usage")

    def whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.answer, "refusal": None}
        if result.tool_calls:
            message |= {"content": result.answer or None, "tool_calls": _tool_calls(result)}
        choice = {"index": 0, "message": message, "finish_reason": result.finish_reason, "logprobs": None}
        head = self._head("chat.completion", result.model or MODEL)
        return {**head, "choices": [choice], "usage": _usage(result), "kenroute": result.to_dict()}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def text(self, text: str) -> bytes:
        return self._chunk({"content": text})

    def closing(self, result: Result) -> bytes:
        events = [self._chunk({"tool_calls": [{"index": i, **call}]}) for i, call in enumerate(_tool_calls(result))]
        events.append(self._chunk({}, result.finish_reason, kenroute=result.to_dict()))
        if self._include_usage:
            events.append(event({**self._head(), "choices": [], "usage": _usage(result)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _head(self, kind: str = "chat.completion.chunk", model: str = MODEL) -> Json:
        return {"id": f"chatcmpl-{self.request_id}", "object": kind, "created": self.created, "model": model}

    def _chunk(self, delta: Json, finish: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}
        return event({**self._head(), "choices": [choice], **more})


class Decide(Chat):
    """The same request, answered with the decision alone."""

    path, name, decide_only = "/v1/decide", "decide", True

    def whole(self, result: Decision) -> Json:
        return result.to_dict()


def _tool_calls(result: Result) -> list[Json]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in result.tool_calls
    ]


def _usage(result: Result) -> Json:
    read, written = result.usage.input_tokens, result.usage.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
