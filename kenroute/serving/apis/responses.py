"""OpenAI's Responses API."""

import time
from functools import partial
from typing import Any

from kenroute.messages import responses
from kenroute.messages.transcript import pack
from kenroute.records import Json, Result, filled
from kenroute.serving.apis.wire import MODEL, Frames, Wire, cited, named_event, openai_usage
from kenroute.serving.failures import HttpError

# A chat API would refuse these, so only a model that is called through Responses gets them.
_OWN_FIELDS = (
    *("include", "truncation", "max_tool_calls", "context_management", "store", "metadata", "client_metadata"),
    *("stream_options", "access_programs", "image", "storage_routing"),
)
_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "previous_response_id")
_UNLESS_GIVEN = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "reasoning": {}, "metadata": {}}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_LOGPROBS = "message.output_text.logprobs"


class Responses(Wire):
    path, name = "/v1/responses", "responses"
    known = (*_OWN_FIELDS, *_ECHOED, *_UNLESS_GIVEN, "input", "top_logprobs", "text")
    refused = {
        "background": (False, "wait for the reply, or stream it"),
        "conversation": (None, "use previous_response_id, or send the whole conversation as input"),
        "prompt": (None, "send the prompt's text as instructions"),
    }
    _sequence = -1  # the last event's number

    def named_bytes(self) -> int:
        return self.stored.size(*self._input())

    def messages(self) -> list[Any]:
        earlier, self._items = self.stored.expanded(*self._input())
        return responses.conversation(earlier + self._items, self.body.get("instructions", str))

    def _input(self) -> tuple[str | None, list[Any]]:
        """The response that this one follows, and its own items."""
        items = self.body.get("input", str, list)
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        return self.body.get("previous_response_id", str), items or []

    def settings(self) -> Json:
        body = self.body
        text, reasoning = body.inner("text"), body.inner("reasoning")
        self._tools = responses.Tools(body.each("tools"))
        self.others |= text.only("verbosity")
        top_logprobs = body.get("top_logprobs", int) or 0
        if top_logprobs or _LOGPROBS in (body.get("include", list) or ()):
            self.others |= {"logprobs": True, "top_logprobs": top_logprobs}
        own = body.only(*_OWN_FIELDS)
        own |= {"text": text.without("format", "verbosity"), "reasoning": reasoning.without("effort")}
        return {
            "max_tokens": body.get("max_output_tokens", int),
            "tools": self._tools.definitions,
            "tool_choice": responses.tool_choice(body),
            "parallel_tool_calls": body.get("parallel_tool_calls", bool),
            "response_format": responses.response_format(text.inner("format")),
            "reasoning_effort": reasoning.get("effort", str),
            "responses_body": {name: value for name, value in own.items() if value not in ([], {})},
        }

    def whole(self, result: Result) -> Json:
        output = self._output(result)
        if self.body.given.get("store") is not False:
            previous = self.body.get("previous_response_id", str)
            self.stored.put(f"resp_{self.request_id}", previous, self._items, output, self.caller)
        reason = self._why_incomplete(result)
        return self._response("incomplete" if reason else "completed") | {
            "model": result.model or MODEL,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": openai_usage(result, "input_tokens", "output_tokens"),
            "kenroute": self.report(result),
        }

    def opening(self) -> Frames:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def text(self, text: str) -> Frames:
        if not self.has_text:
            yield from self._open_message(0, _output_text(""))
        yield self._event("output_text.delta", **self._place(0), delta=text, logprobs=[])

    def closing(self, result: Result, rest: str) -> Frames:
        response = self.whole(result)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                yield from self._message_events(index, item["content"][0], rest)
            elif item["type"] == "reasoning":
                yield from self._reasoning_events(index, item)
            else:
                yield from self._call_events(index, item)
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def failed(self, error: HttpError) -> Frames:
        # Clients take only a few codes here; agents know an overflow and a spent quota by theirs.
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        if error.code in ("context_length_exceeded", "insufficient_quota"):
            code = error.code
        elif error.status == 400:
            code = "invalid_prompt"
        failure = error.body()["error"] | {"code": code}
        yield self._event("failed", response=self._response("failed") | {"error": failure})

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self.created,
            "model": MODEL,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", *_ECHOED)),
            **_UNLESS_GIVEN,
            **self.body.only(*_ECHOED, *_UNLESS_GIVEN),
            "text": {"format": {"type": "text"}} | self.body.inner("text").given,
        }

    def _why_incomplete(self, result: Result) -> str | None:
        return None if self.refuses(result) else _INCOMPLETE.get(result.finish_reason)

    def _output(self, result: Result) -> list[Json]:
        status = "incomplete" if self._why_incomplete(result) else "completed"
        items = self._reasoning(result)
        if result.answer or self.has_text or not result.tool_calls:
            logprobs = (result.logprobs or {}).get("content") or []
            part = _output_text(result.answer) | {"annotations": _annotations(result), "logprobs": logprobs}
            if self.refuses(result) and not self.has_text:
                part = {"type": "refusal", "refusal": result.answer}
            items.insert(0 if self.has_text else len(items), self._message(status, [part]))
        for number, call in enumerate(result.tool_calls):
            item = {"type": "function_call", "id": f"fc_{self.request_id}_{number}", "arguments": call.arguments}
            if call.type == "custom":
                item = {"type": "custom_tool_call", "id": f"ctc_{self.request_id}_{number}", "input": call.arguments}
            item |= {"call_id": call.id, "name": call.name, "status": status}
            items.append(item | self._tools.names.get(call.name, {}))
        return items

    def _reasoning(self, result: Result) -> list[Json]:
        """The provider's own items, and one of ours for the state and thinking of any other model."""
        state = dict(result.state)
        items = [
            item | {"id": f"{item.get('id', '')}{responses.REPLY_MARK}{self.request_id}_{number}"}
            for number, item in enumerate(state.pop("reasoning_items", ()))
        ]
        summary = [{"type": "summary_text", "text": result.thinking}] if result.thinking and not items else []
        packed = pack(result, state)
        if summary or packed:
            own = {"type": "reasoning", "id": responses.OWN_REASONING + self.request_id, "summary": summary}
            items.append(own | filled({"encrypted_content": packed}))
        return items

    def _message(self, status: str, content: list[Json]) -> Json:
        head = {"type": "message", "id": f"msg_{self.request_id}", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def _place(self, index: int) -> Json:
        return {"item_id": f"msg_{self.request_id}", "output_index": index, "content_index": 0}

    def _open_message(self, index: int, part: Json) -> Frames:
        yield self._added(index, self._message("in_progress", []))
        yield self._event("content_part.added", **self._place(index), part=part)

    def _message_events(self, index: int, part: Json, rest: str) -> Frames:
        event = partial(self._event, **self._place(index))
        if part["type"] == "refusal":
            yield from self._open_message(index, part | {"refusal": ""})
            yield event("refusal.delta", delta=part["refusal"])
            yield event("refusal.done", refusal=part["refusal"])
        else:
            if not self.has_text:
                yield from self._open_message(index, _output_text(""))
            if rest:
                yield event("output_text.delta", delta=rest, logprobs=[])
            for number, annotation in enumerate(part["annotations"]):
                yield event("output_text.annotation.added", annotation_index=number, annotation=annotation)
            yield event("output_text.done", text=part["text"], logprobs=part["logprobs"])
        yield event("content_part.done", part=part)

    def _reasoning_events(self, index: int, item: Json) -> Frames:
        yield self._added(index, item | {"summary": []})
        for number, part in enumerate(item.get("summary") or ()):
            event = partial(self._event, item_id=item["id"], output_index=index, summary_index=number)
            yield event("reasoning_summary_part.added", part=part | {"text": ""})
            yield event("reasoning_summary_text.delta", delta=part["text"])
            yield event("reasoning_summary_text.done", text=part["text"])
            yield event("reasoning_summary_part.done", part=part)

    def _call_events(self, index: int, item: Json) -> Frames:
        field = "arguments" if item["type"] == "function_call" else "input"
        event = partial(self._event, item_id=item["id"], output_index=index)
        yield self._added(index, item | {field: "", "status": "in_progress"})
        yield event(f"{item['type']}_{field}.delta", delta=item[field])
        yield event(f"{item['type']}_{field}.done", name=item["name"], **{field: item[field]})

    def _added(self, index: int, item: Json) -> bytes:
        return self._event("output_item.added", output_index=index, item=item)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return named_event(f"response.{kind}", sequence_number=self._sequence, **fields)


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _annotations(result: Result) -> list[Json]:
    """The provider's own, which come in the form of chat completions, then the citations of documents."""
    given = [one for one in result.state.get("annotations", ()) if isinstance(one, dict)]
    annotations = [{"type": "url_citation", **one["url_citation"]} if "url_citation" in one else one for one in given]
    for citation, _ in cited(result):
        file = {"file_id": citation.source, "filename": citation.source}
        annotations.append({"type": "file_citation", **file, "index": citation.end})
    return annotations
