"""OpenAI's chat completions."""

from typing import Any
from urllib.parse import quote

from kenroute.messages.native import Thought
from kenroute.records import Citation, Decision, Json, Result, filled, without
from kenroute.serving.apis.wire import MODEL, Frames, Wire, cited, event, openai_usage, with_cost

_SETTINGS = (
    *("max_tokens", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("tools", "tool_choice", "response_format", "reasoning_effort"),
)
_THINKING = ("reasoning_content", "reasoning", "reasoning_text", "thinking", "reasoning_details")
_CHUNK = "chat.completion.chunk"


class Chat(Wire):
    path, name = "/v1/chat/completions", "chat"
    known = (
        *_SETTINGS,
        *("messages", "stream_options", "parallel_tool_calls", "max_completion_tokens", "functions", "function_call"),
    )
    refused = {
        "n": (1, "send one request for each answer"),
        "modalities": (["text"], "answers are text"),
        "audio": (None, "answers are text"),
    }

    _thought_in = ""  # the field in which thinking has been streamed

    def as_sent(self) -> Json:
        return {} if self._functions else super().as_sent()

    def messages(self) -> list[Any]:
        self._functions = self.body.each("functions")  # the older form of tools
        messages = self.body.need("messages", list)
        return _with_tool_calls(messages) if self._functions else messages

    def settings(self) -> Json:
        body = self.body
        self._includes_usage = body.inner("stream_options").given.get("include_usage")
        settings = body.only(*_SETTINGS) | {"parallel_tool_calls": body.get("parallel_tool_calls", bool)}
        limit = body.get("max_completion_tokens", int)
        if limit is not None and settings.setdefault("max_tokens", limit) != limit:
            raise body.error("it differs from max_completion_tokens; give one of them", "max_tokens")
        if self._functions:
            if "tools" in settings:
                raise body.error("give functions or tools, not both", "functions")
            choice = body.get("function_call", str, dict)
            settings["tools"] = [{"type": "function", "function": function.given} for function in self._functions]
            settings["tool_choice"] = {"type": "function", "function": choice} if isinstance(choice, dict) else choice
        return settings

    def whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.answer, "refusal": None, **self._beside_text(result)}
        if self.refuses(result):
            message |= {"content": None, "refusal": result.answer}
        elif result.tool_calls:
            message["content"] = result.answer or None
        return self._ending("chat.completion", result, message=message) | {"usage": self._usage(result)}

    def opening(self) -> Frames:
        yield self._chunk({"role": "assistant", "content": None if self.query.settings.response_format else ""})

    def thought(self, thought: Thought) -> Frames:
        if thought.text:
            self._thought_in = thought.field
            yield self._chunk({thought.field: thought.text})

    def text(self, text: str) -> Frames:
        yield self._chunk({"content": text})

    def closing(self, result: Result, rest: str) -> Frames:
        beside = without(self._beside_text(result), [self._thought_in])
        calls = beside.pop("tool_calls", ())
        thinking = {name: beside.pop(name) for name in _THINKING if name in beside}
        if result.thinking and not (thinking or self._thought_in or self.has_text):
            thinking = {_THINKING[0]: result.thinking}
        field = "refusal" if self.refuses(result) and rest == result.answer else "content"
        for delta in filter(None, (thinking, filled({field: rest}), beside)):
            yield self._chunk(delta, result.model)
        for index, call in enumerate(calls):
            yield self._chunk({"tool_calls": [call | {"index": index}]}, result.model)
        yield event(self._ending(_CHUNK, result, delta={}))
        if self._includes_usage:
            yield event(self._reply(_CHUNK, result.model, []) | {"usage": self._usage(result)})
        yield b"data: [DONE]\n\n"

    def _beside_text(self, result: Result) -> Json:
        fields = dict(result.state)
        annotations = [_annotation(*one) for one in cited(result)]
        if annotations:
            fields["annotations"] = [*fields.get("annotations", ()), *annotations]
        calls = [call.to_openai() for call in result.tool_calls]
        if calls and self._functions:  # that form has room for one, and the model asks again for the others
            fields["function_call"] = {"name": result.tool_calls[0].name, "arguments": result.tool_calls[0].arguments}
        elif calls:
            fields["tool_calls"] = calls
        return fields

    def _ending(self, kind: str, result: Result, **said: Json) -> Json:
        reason = "stop" if self.refuses(result) else result.finish_reason
        if self._functions and result.finish_reason == "tool_calls":
            reason = "function_call"
        choice = {"index": 0, **said, "finish_reason": reason, "logprobs": result.logprobs}
        others = without(self.passed or {}, ("choice", "usage"))
        choice = (self.passed or {}).get("choice", {}) | choice
        return others | self._reply(kind, result.model, [choice]) | {"kenroute": self.report(result)}

    def _usage(self, result: Result) -> Json:
        usage = openai_usage(result, "prompt_tokens", "completion_tokens")
        own = (self.passed or {}).get("usage") or {}
        return with_cost(usage, result, without(own, usage) if isinstance(own, dict) else None)

    def _chunk(self, delta: Json, model: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": None, "logprobs": None}
        return event(self._reply(_CHUNK, model, [choice]))

    def _reply(self, kind: str, model: str | None, choices: list[Json]) -> Json:
        return {
            "id": f"chatcmpl-{self.request_id}",
            "object": kind,
            "created": self.created,
            "model": model or MODEL,
            "choices": choices,
        }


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


def _annotation(citation: Citation, place: str) -> Json:
    """This format knows only citations of a URL, so the file's path stands as a relative one."""
    url = quote(citation.source, safe="/:?&=%#") + (f"#page={citation.page}" if citation.page else "")
    span = {"start_index": citation.start, "end_index": citation.end}
    return {"type": "url_citation", "url_citation": {**span, "url": url, "title": place}}
