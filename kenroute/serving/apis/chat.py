"""OpenAI's chat completions."""

from typing import Any
from urllib.parse import quote

from pydantic import Field

from kenroute.messages.queries import parse_query
from kenroute.records import Citation, Decision, Result
from kenroute.serving.apis.wire import MODEL, Body, Json, Refused, Wire, cited, event, place_of
from kenroute.serving.failures import FieldError

_SETTINGS = (
    *("max_tokens", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("tools", "tool_choice", "response_format", "reasoning_effort"),
)
_REFUSED: Refused = {
    "n": ((1,), "send one request for each answer"),
    "modalities": ((["text"],), "answers are text"),
    "audio": ((), "answers are text"),
}


class _Request(Body):
    messages: list[Any]
    stream_options: Json = {}
    temperature: int | float | None = Field(None, ge=0, le=2)
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None
    functions: list[Json] = []
    function_call: str | Json | None = None


class Chat(Wire):
    path, name = "/v1/chat/completions", "chat"

    def __init__(self, raw: bytes) -> None:
        request, others = self.read(_Request, raw, _REFUSED)
        settings = {name: others.pop(name) for name in _SETTINGS if name in others}
        settings |= {"temperature": request.temperature, "parallel_tool_calls": request.parallel_tool_calls}
        limit = request.max_completion_tokens
        if limit is not None and settings.setdefault("max_tokens", limit) != limit:
            raise FieldError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
        messages = request.messages
        self._uses_functions = bool(request.functions)  # the older form of tools
        if self._uses_functions:
            if "tools" in settings:
                raise FieldError("functions", "give functions or tools, not both")
            choice = request.function_call
            settings["tools"] = [{"type": "function", "function": function} for function in request.functions]
            settings["tool_choice"] = {"type": "function", "function": choice} if isinstance(choice, dict) else choice
            messages = _with_tool_calls(messages)
        self.query = parse_query(messages, request.documents, **settings, extra_body=others)
        self._include_usage = request.stream_options.get("include_usage")

    def whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.answer, "refusal": None, **self._beside_text(result)}
        if self.refuses(result):
            message |= {"content": None, "refusal": result.answer}
        elif result.tool_calls:
            message["content"] = result.answer or None
        choice = {"index": 0, "message": message, "finish_reason": self._finish(result), "logprobs": result.logprobs}
        head = self._head("chat.completion", result.model)
        return {**head, "choices": [choice], "usage": _usage(result), "kenroute": self.report(result)}

    def opening(self) -> bytes:
        return self._chunk({"role": "assistant", "content": None if self.query.settings.response_format else ""})

    def text(self, text: str) -> bytes:
        return self._chunk({"content": text})

    def closing(self, result: Result, rest: str) -> bytes:
        deltas: list[Json] = []
        if rest:
            deltas.append({"refusal" if self.refuses(result) and rest == result.answer else "content": rest})
        beside = self._beside_text(result)
        calls = beside.pop("tool_calls", ())
        if beside:
            deltas.append(beside)
        deltas += [{"tool_calls": [{**call, "index": index}]} for index, call in enumerate(calls)]
        events = [self._chunk(delta, result.model) for delta in deltas]
        head = self._head(model=result.model)
        end = {"index": 0, "delta": {}, "finish_reason": self._finish(result), "logprobs": result.logprobs}
        events.append(event({**head, "choices": [end], "kenroute": self.report(result)}))
        if self._include_usage:
            events.append(event({**head, "choices": [], "usage": _usage(result)}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _beside_text(self, result: Result) -> Json:
        fields = dict(result.state)
        if annotations := [_annotation(result, citation) for citation in cited(result)]:
            fields["annotations"] = [*fields.get("annotations", ()), *annotations]
        calls = [call.to_openai() for call in result.tool_calls]
        if calls and self._uses_functions:  # that form has room for one, and the model asks again for the others
            fields["function_call"] = {"name": result.tool_calls[0].name, "arguments": result.tool_calls[0].arguments}
        elif calls:
            fields["tool_calls"] = calls
        return fields

    def _finish(self, result: Result) -> str:
        if self._uses_functions and result.finish_reason == "tool_calls":
            return "function_call"
        return "stop" if self.refuses(result) else result.finish_reason

    def _head(self, kind: str = "chat.completion.chunk", model: str | None = None) -> Json:
        return {"id": f"chatcmpl-{self.request_id}", "object": kind, "created": self.created, "model": model or MODEL}

    def _chunk(self, delta: Json, model: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": None, "logprobs": None}
        return event({**self._head(model=model), "choices": [choice]})


class Decide(Chat):
    """The same request, answered with the decision alone."""

    path, name, decide_only = "/v1/decide", "decide", True

    def whole(self, result: Decision) -> Json:
        return vars(result)


def _with_tool_calls(messages: list[Any]) -> list[Any]:
    """`function_call` and the role `function` as a tool call and its result, which every model takes."""
    changed, call_id = [], None
    for number, message in enumerate(messages):
        if isinstance(message, dict) and message.get("function_call"):
            call_id = f"call{number:05}"
            call = {"id": call_id, "type": "function", "function": message["function_call"]}
            message = {**message, "function_call": None, "tool_calls": [call]}
        elif isinstance(message, dict) and message.get("role") == "function" and call_id:
            message, call_id = {"role": "tool", "tool_call_id": call_id, "content": message.get("content")}, None
        changed.append(message)
    return changed


def _annotation(result: Result, citation: Citation) -> Json:
    """This format knows only citations of a URL, so the file's path stands as a relative one."""
    url = quote(citation.source, safe="/:?&=%#") + (f"#page={citation.page}" if citation.page else "")
    span = {"start_index": citation.start, "end_index": citation.end}
    return {"type": "url_citation", "url_citation": {**span, "url": url, "title": place_of(result, citation)}}


def _usage(result: Result) -> Json:
    used = result.usage
    usage = {
        "prompt_tokens": used.input_tokens,
        "completion_tokens": used.output_tokens,
        "total_tokens": used.input_tokens + used.output_tokens,
        "prompt_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": used.cache_write_tokens},
        "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
    }
    return usage if used.reported_cost is None else usage | {"cost": used.reported_cost}
