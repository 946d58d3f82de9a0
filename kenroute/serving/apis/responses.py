"""OpenAI's Responses API."""

import itertools
import time
from typing import Any

from pydantic import Field

from kenroute.messages.queries import parse_query
from kenroute.records import Result, Usage
from kenroute.serving.apis.responses_input import (
    OWN_REASONING,
    REPLY_MARK,
    Tools,
    conversation,
    response_format,
    tool_choice,
)
from kenroute.serving.apis.stored import Stored
from kenroute.serving.apis.turns import pack
from kenroute.serving.apis.wire import MODEL, Body, Json, Refused, Wire, cited, named_event, without_nulls
from kenroute.serving.failures import HttpError

_REFUSED: Refused = {
    "background": ((False,), "wait for the reply, or stream it"),
    "conversation": ((), "use previous_response_id, or send the whole conversation as input"),
    "prompt": ((), "send the prompt's text as instructions"),
}
# A chat API would refuse these, so only a model that is called through Responses gets them.
_OWN_FIELDS = (
    *("include", "truncation", "max_tool_calls", "context_management", "store", "metadata", "client_metadata"),
    *("stream_options", "access_programs", "image", "storage_routing"),
)
_ECHOED = ("instructions", "max_output_tokens", "temperature", "top_p", "previous_response_id")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_LOGPROBS = "message.output_text.logprobs"


class _Request(Body):
    input: str | list[Any] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = None
    temperature: int | float | None = Field(None, ge=0, le=2)
    top_p: int | float | None = None
    top_logprobs: int = 0
    tools: list[Any] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json = {}
    reasoning: Json = {}


class Responses(Wire):
    path, name = "/v1/responses", "responses"
    expands = True

    def __init__(self, raw: bytes, stored: Stored) -> None:
        request, others = self.read(_Request, raw, _REFUSED)
        self._request, self._stored, self._tools = request, stored, Tools(request.tools)
        self._sequence, self._has_text = itertools.count(), False
        given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        earlier, self._items = stored.expanded(request.previous_response_id, given)
        own = self._own = {name: others.pop(name) for name in list(others) if name in _OWN_FIELDS}
        text, reasoning = without_nulls(request.text), without_nulls(request.reasoning)
        form, effort = text.pop("format", None), reasoning.pop("effort", None)
        if "verbosity" in text:
            others["verbosity"] = text.pop("verbosity")
        if request.top_logprobs or (isinstance(own.get("include"), list) and _LOGPROBS in own["include"]):
            others |= {"logprobs": True, "top_logprobs": request.top_logprobs}
        own |= {"text": text, "reasoning": reasoning}
        self.query = parse_query(
            conversation(request.instructions or "", [*earlier, *self._items]),
            request.documents,
            max_tokens=request.max_output_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            tools=self._tools.definitions,
            tool_choice=tool_choice(request.tool_choice),
            parallel_tool_calls=request.parallel_tool_calls,
            response_format=response_format(form),
            reasoning_effort=effort,
            extra_body=others,
            responses_body={name: value for name, value in own.items() if value not in ([], {})},
        )

    def whole(self, result: Result) -> Json:
        output = self._output(result)
        if self._own.get("store") is not False:
            previous = self._request.previous_response_id
            self._stored.put(f"resp_{self.request_id}", previous, self._items, output, self.caller)
        reason = self._why_incomplete(result)
        return self._response("incomplete" if reason else "completed") | {
            "model": result.model or MODEL,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": _usage(result.usage),
            "kenroute": self.report(result),
        }

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def text(self, text: str) -> bytes:
        start = b"" if self._has_text else self._open_message(0, _text_part(""))
        self._has_text = True
        return start + self._event("output_text.delta", **self._place(0), delta=text, logprobs=[])

    def closing(self, result: Result, rest: str) -> bytes:
        response, events = self.whole(result), []
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                events += self._message_events(index, item["content"][0], rest)
            elif item["type"] == "reasoning":
                events += self._reasoning_events(index, item)
            else:
                events += self._call_events(index, item)
            events.append(self._event("output_item.done", output_index=index, item=item))
        return b"".join([*events, self._event(response["status"], response=response)])

    def failed(self, error: HttpError) -> bytes:
        # Clients take only a few codes here; agents know an overflow and a spent quota by theirs.
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        if error.code in ("context_length_exceeded", "insufficient_quota"):
            code = error.code
        elif error.status == 400:
            code = "invalid_prompt"
        return self._event(
            "failed", response=self._response("failed") | {"error": error.body()["error"] | {"code": code}}
        )

    def _response(self, status: str) -> Json:
        request = self._request
        return {
            **{"id": f"resp_{self.request_id}", "object": "response", "created_at": self.created, "model": MODEL},
            **{"status": status, "error": None, "incomplete_details": None, "output": [], "usage": None},
            **{name: getattr(request, name) for name in _ECHOED},
            "tools": request.tools,
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": {"type": "text"}} | request.text,
            "reasoning": request.reasoning,
            "metadata": self._own.get("metadata", {}),
        }

    def _why_incomplete(self, result: Result) -> str | None:
        return None if self.refuses(result) else _INCOMPLETE.get(result.finish_reason)

    def _output(self, result: Result) -> list[Json]:
        status = "incomplete" if self._why_incomplete(result) else "completed"
        items = self._reasoning(result)
        if result.answer or self._has_text or not result.tool_calls:
            logprobs = (result.logprobs or {}).get("content") or []
            part = _text_part(result.answer) | {"annotations": _annotations(result), "logprobs": logprobs}
            if self.refuses(result) and not self._has_text:
                part = {"type": "refusal", "refusal": result.answer}
            items.insert(0 if self._has_text else len(items), self._message(status, [part]))
        for number, call in enumerate(result.tool_calls):
            item = {"type": "function_call", "id": f"fc_{self.request_id}_{number}", "arguments": call.arguments}
            if call.type == "custom":
                item = {"type": "custom_tool_call", "id": f"ctc_{self.request_id}_{number}", "input": call.arguments}
            items.append({**item, "call_id": call.id, **self._tools.names_of(call), "status": status})
        return items

    def _reasoning(self, result: Result) -> list[Json]:
        """The provider's own items, and one of ours for the state and thinking of any other model."""
        state = dict(result.state)
        items = [
            item | {"id": f"{item.get('id', '')}{REPLY_MARK}{self.request_id}_{number}"}
            for number, item in enumerate(state.pop("reasoning_items", ()))
        ]
        summary = [{"type": "summary_text", "text": result.thinking}] if result.thinking and not items else []
        packed = pack(result, state)
        if summary or packed:
            own = {"type": "reasoning", "id": OWN_REASONING + self.request_id, "summary": summary}
            items.append(own | ({"encrypted_content": packed} if packed else {}))
        return items

    def _message(self, status: str, content: list[Json]) -> Json:
        head = {"type": "message", "id": f"msg_{self.request_id}", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def _place(self, index: int) -> Json:
        return {"item_id": f"msg_{self.request_id}", "output_index": index, "content_index": 0}

    def _open_message(self, index: int, part: Json) -> bytes:
        added = self._event("output_item.added", output_index=index, item=self._message("in_progress", []))
        return added + self._event("content_part.added", **self._place(index), part=part)

    def _message_events(self, index: int, part: Json, rest: str) -> list[bytes]:
        place = self._place(index)
        if part["type"] == "refusal":
            events = [self._open_message(index, part | {"refusal": ""})]
            events.append(self._event("refusal.delta", **place, delta=part["refusal"]))
            events.append(self._event("refusal.done", **place, refusal=part["refusal"]))
        else:
            events = [] if self._has_text else [self._open_message(index, _text_part(""))]
            if rest:
                events.append(self._event("output_text.delta", **place, delta=rest, logprobs=[]))
            for number, one in enumerate(part["annotations"]):
                events.append(
                    self._event("output_text.annotation.added", **place, annotation_index=number, annotation=one)
                )
            events.append(self._event("output_text.done", **place, text=part["text"], logprobs=part["logprobs"]))
        return [*events, self._event("content_part.done", **place, part=part)]

    def _reasoning_events(self, index: int, item: Json) -> list[bytes]:
        events = [self._event("output_item.added", output_index=index, item=item | {"summary": []})]
        for number, part in enumerate(item.get("summary") or ()):
            place = {"item_id": item.get("id"), "output_index": index, "summary_index": number}
            events.append(self._event("reasoning_summary_part.added", **place, part=part | {"text": ""}))
            events.append(self._event("reasoning_summary_text.delta", **place, delta=part["text"]))
            events.append(self._event("reasoning_summary_text.done", **place, text=part["text"]))
            events.append(self._event("reasoning_summary_part.done", **place, part=part))
        return events

    def _call_events(self, index: int, item: Json) -> list[bytes]:
        field = "arguments" if item["type"] == "function_call" else "input"
        place = {"item_id": item["id"], "output_index": index}
        return [
            self._event("output_item.added", output_index=index, item=item | {field: "", "status": "in_progress"}),
            self._event(f"{item['type']}_{field}.delta", **place, delta=item[field]),
            self._event(f"{item['type']}_{field}.done", **place, name=item["name"], **{field: item[field]}),
        ]

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _annotations(result: Result) -> list[Json]:
    """The provider's own, which come in the form of chat completions, then the citations of documents."""
    given = [one for one in result.state.get("annotations", ()) if isinstance(one, dict)]
    annotations = [{"type": "url_citation", **one["url_citation"]} if "url_citation" in one else one for one in given]
    for citation in cited(result):
        file = {"file_id": citation.source, "filename": citation.source}
        annotations.append({"type": "file_citation", **file, "index": citation.end})
    return annotations


def _usage(used: Usage) -> Json:
    return {
        "input_tokens": used.input_tokens,
        "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": used.cache_write_tokens},
        "output_tokens": used.output_tokens,
        "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        "total_tokens": used.input_tokens + used.output_tokens,
    }
