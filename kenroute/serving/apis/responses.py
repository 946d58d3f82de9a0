"""OpenAI's Responses API."""

import time
from functools import partial
from typing import Any

from kenroute.messages import responses
from kenroute.messages.fields import Fields
from kenroute.messages.native import Thought
from kenroute.messages.transcript import pack, packed
from kenroute.records import Json, Result, filled, without
from kenroute.serving.apis.wire import MODEL, Frames, Wire, cited, named_event, openai_usage, with_cost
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
    _sequence = 1  # the last event's number
    _start: Json = {}  # the response in the provider's first event
    _thought: Thought | None = None  # the latest, while its item is open
    _thinking = ""
    _early: tuple[Json, ...] = ()  # the item of the thinking that was streamed

    def named_bytes(self) -> int:
        return self.stored.size(*self._input())

    def messages(self) -> list[Any]:
        earlier, self._items = self.stored.expanded(*self._input())
        self._all_items = earlier + self._items
        return responses.conversation(self._all_items, self.body.get("instructions", str), self.gaps)

    def as_sent(self) -> Json:
        """The ids of earlier responses are ours, so the provider gets those turns whole."""
        body = super().as_sent()
        if body.get("previous_response_id") or not isinstance(body.get("input"), str):
            body = without(body, ["previous_response_id"]) | {"input": self._all_items}
        return body

    def _input(self) -> tuple[str | None, list[Any]]:
        """The response that this one follows, and its own items."""
        items = self.body.get("input", str, list)
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        return self.body.get("previous_response_id", str), items or []

    def settings(self) -> Json:
        body = self.body
        text, reasoning = body.inner("text"), body.inner("reasoning")
        lists = [
            Fields(item, "input", self.gaps) for item in self._all_items if item.get("type") in responses.TOOL_LISTS
        ]
        self._tools = responses.Tools([tool for holder in (body, *lists) for tool in holder.each("tools")])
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
        output = self._output(result) if self.passed is None else [*self._early, *self.passed["output"]]
        if self.body.given.get("store") is not False:
            previous = self.body.get("previous_response_id", str)
            self.sharing = self.stored.put(f"resp_{self.request_id}", previous, self._items, output, self.caller)
        reason = self._why_incomplete(result)
        response = self._response("incomplete" if reason else "completed") | {
            "model": result.model or MODEL,
            "completed_at": None if reason else int(time.time()),
            "incomplete_details": {"reason": reason} if reason else None,
        }
        usage = with_cost(
            openai_usage(result, "input_tokens", "output_tokens"), result, (self.passed or {}).get("usage")
        )
        return self._ours(response, self.passed) | {"output": output, "usage": usage, "kenroute": self.report(result)}

    def opening(self) -> Frames:
        response = self._ours(self._response("in_progress"), self._start)
        yield named_event("response.created", sequence_number=0, response=response)
        yield named_event("response.in_progress", sequence_number=1, response=response)

    def relayed(self, given: Json) -> Frames:
        yield from self._end_thought()
        if given["type"] in ("response.created", "response.in_progress"):
            self._start = given["response"]
            return
        if self._early and "output_index" in given:
            given = given | {"output_index": given["output_index"] + len(self._early)}
        self._sequence += 1
        yield from super().relayed(given | {"sequence_number": self._sequence})

    def thought(self, thought: Thought) -> Frames:
        item = self._own_reasoning()
        event = partial(self._event, item_id=item["id"], output_index=0, summary_index=0)
        if not self._thought:
            yield self._added(0, item)
            yield event("reasoning_summary_part.added", part={"type": "summary_text", "text": ""})
        self._thought, self._thinking = thought, self._thinking + thought.text
        yield event("reasoning_summary_text.delta", delta=thought.text)

    def text(self, text: str) -> Frames:
        if not self.has_text:
            yield from self._end_thought()
            yield from self._open_message(len(self._early), _output_text(""))
        yield self._event("output_text.delta", **self._place(len(self._early)), delta=text, logprobs=[])

    def closing(self, result: Result, rest: str) -> Frames:
        yield from self._end_thought(pack(result, result.state))
        response = self.whole(result)
        for index, item in enumerate(() if self.is_relaying else response["output"]):
            if item in self._early:
                continue
            if item["type"] == "message" and item.get("content"):
                part = item["content"][0]
                yield from self._message_events(index, part, rest if self.passed is None else part.get("text", ""))
            elif item["type"] == "reasoning":
                yield from self._reasoning_events(index, item)
            elif item["type"] in ("function_call", "custom_tool_call") and "id" in item:
                yield from self._call_events(index, item)
            else:
                yield self._added(index, item)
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

    def _ours(self, response: Json, providers: Json | None) -> Json:
        """The provider's fields, but for the ids that name something here."""
        return response | without(providers or {}, ("id", "previous_response_id"))

    def _own_reasoning(self) -> Json:
        return {"type": "reasoning", "id": responses.OWN_REASONING + self.request_id, "summary": []}

    def _end_thought(self, state: str = "") -> Frames:
        if not self._thought:
            return
        part, state = {"type": "summary_text", "text": self._thinking}, state or packed(self._thought.state(), {})
        item = self._own_reasoning() | {"summary": [part], "encrypted_content": state}
        self._thought, self._early = None, (item,)
        event = partial(self._event, item_id=item["id"], output_index=0, summary_index=0)
        yield event("reasoning_summary_text.done", text=self._thinking)
        yield event("reasoning_summary_part.done", part=part)
        yield self._event("output_item.done", output_index=0, item=item)

    def _why_incomplete(self, result: Result) -> str | None:
        return None if self.refuses(result) else _INCOMPLETE.get(result.finish_reason)

    def _output(self, result: Result) -> list[Json]:
        status = "incomplete" if self._why_incomplete(result) else "completed"
        items, state = [*self._early], pack(result, result.state)
        if not (items or self.has_text):
            items = self._reasoning(result)
        if result.answer or self.has_text or not result.tool_calls:
            logprobs = (result.logprobs or {}).get("content") or []
            part = _output_text(result.answer) | {"annotations": _annotations(result), "logprobs": logprobs}
            if self.refuses(result) and not self.has_text:
                part = {"type": "refusal", "refusal": result.answer}
            items.append(self._message(status, [part]))
        is_late = self._early or self.has_text
        if is_late and result.tool_calls and state not in ("", *(one["encrypted_content"] for one in self._early)):
            items.append(
                self._own_reasoning()
                | {"id": f"{responses.OWN_REASONING}{self.request_id}_2", "encrypted_content": state}
            )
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
        content = pack(result, state)
        if summary or content:
            items.append(self._own_reasoning() | {"summary": summary} | filled({"encrypted_content": content}))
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
            event = partial(self._event, item_id=item.get("id"), output_index=index, summary_index=number)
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
