"""OpenAI's Responses format: the request's body, and the reading of a reply. No state is left on the server."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kenroute.messages.queries import Message
from kenroute.messages.responses import REPLY_MARK, flat_name
from kenroute.models.backend import Prompt
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.reply import Reply
from kenroute.records import Json, not_null, without

PATH = "/responses"
HEADERS: Json = {}
HINTS = ()
ENCRYPTED = "reasoning.encrypted_content"
_ENDS = ("response.completed", "response.incomplete", "response.done")
_CALLS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
_READ = ("message", "reasoning", *_CALLS)  # items
_NAMES = {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning", "verbosity": "text"}
_OUR_ID = re.compile(r"(msg|fc|ctc)_[0-9a-f]{32}(_\d+)?")
_CALL_FIELDS = ("namespace", "caller")


def request(prompt: Prompt, fields: Json, needs: set[str], streamed: bool) -> Json:
    custom = {call.id for message in prompt.messages for call in message.tool_calls if call.type == "custom"}
    items = [item for message in prompt.messages for item in _items(message, custom)]
    # Chat completions store nothing unless asked to, so the reasoning has to travel with the conversation.
    body = {"model": fields["model"], "input": items, "store": False, **fields}
    for key, value in (prompt.settings.responses_body or {}).items():
        body[key] = {**body[key], **value} if isinstance(body.get(key), dict) and isinstance(value, dict) else value
    body["include"] = list(dict.fromkeys([*body.get("include", ()), ENCRYPTED]))
    body = _renamed(without(body, ("stream_options", "cache_control")))
    if "response_format" in body:
        body["text"] = {**body.get("text", {}), "format": _flat(body.pop("response_format"))}
    if "tools" in body:
        body["tools"] = [_tool(without(tool, ["cache_control"])) for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), Mapping):
        choice = body["tool_choice"] = _flat(body["tool_choice"])
        if "tools" in choice:
            choice["tools"] = [_flat(tool) for tool in choice["tools"]]
    return body | {"stream": True} if streamed else body


def passed(prompt: Prompt, changed: Json, needs: set[str], streamed: bool) -> Json:
    assert prompt.native
    body = without(prompt.native.body, [name for name in changed if name != "tools"])
    for name, inner in (("reasoning_effort", "effort"), ("verbosity", "verbosity")):
        if name in changed and body.get(_NAMES[name]):
            body[_NAMES[name]] = without(body[_NAMES[name]], [inner])
    if changed.get("reasoning_effort", "") is None:  # the model does not reason
        body.pop("reasoning", None)
    body = _renamed(body | not_null(without(changed, ["tools"])))
    if isinstance(body["input"], list):
        kept = {_state(item) for turn in prompt.messages for item in turn.extra.get("reasoning_items", ())}
        body["input"] = [_as_made(i) for i in body["input"] if i.get("type") != "reasoning" or _state(i) in kept]
    return body | {"stream": streamed} if streamed != bool(body.get("stream")) else body


def _renamed(body: Json) -> Json:
    if body.pop("logprobs", None):
        body["include"] = list(dict.fromkeys([*(body.get("include") or ()), "message.output_text.logprobs"]))
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if "reasoning_effort" in body:
        body["reasoning"] = {**(body.get("reasoning") or {}), "effort": body.pop("reasoning_effort")}
    if "verbosity" in body:
        body["text"] = {**(body.get("text") or {}), "verbosity": body.pop("verbosity")}
    return body


def _state(item: Json) -> str:
    return item.get("encrypted_content") or str(item.get("id") or "").partition(REPLY_MARK)[0]


def _as_made(item: Json) -> Json:
    """Without an id that we made up, which the provider would look for."""
    name = str(item.get("id"))
    if REPLY_MARK in name:
        return item | {"id": name.partition(REPLY_MARK)[0]}
    return without(item, ["id"]) if _OUR_ID.fullmatch(name) else item


def _flat(block: Json) -> Json:
    """Chat completions nest a thing's fields under its type; Responses does not."""
    kind = block.get("type")
    if not isinstance(block.get(str(kind)), Mapping):
        return dict(block)
    return {**without(block, {str(kind)}), **block[str(kind)]}


def _tool(tool: Json) -> Json:
    flat = _flat(tool)
    if "function" in tool:  # here a function is strict unless it says otherwise
        return {"strict": False, "parameters": None, **flat}
    return flat | {"format": _flat(flat["format"])} if "format" in flat else flat


def _items(message: Message, custom: set[str]) -> Iterator[Json]:
    plain = message.to_openai()
    content = plain["content"]
    if message.role != "assistant" and isinstance(content, list):
        content = [_part(without(part, ["cache_control"])) for part in content]
    if message.role == "tool":
        kind = "custom_tool_call_output" if message.tool_call_id in custom else "function_call_output"
        yield {"type": kind, "call_id": message.tool_call_id, "output": content}
    elif message.role != "assistant":
        yield {"type": "message", "role": plain["role"], "content": content}
    else:
        yield from plain.get("reasoning_items", ())
        if text := message.text or plain.get("refusal"):
            phase = {"phase": plain["phase"]} if "phase" in plain else {}
            yield {"type": "message", "role": "assistant", "content": text, **phase}
        for call in message.tool_calls:
            kind = "custom_tool_call" if call.type == "custom" else "function_call"
            own = {key: call.extra[key] for key in _CALL_FIELDS if key in call.extra}
            yield {"type": kind, "call_id": call.id, "name": call.name, _CALLS[kind][1]: call.arguments, **own}


def _part(part: Json) -> Json:
    if part["type"] == "text":
        return {**part, "type": "input_text"}
    if part["type"] == "file":
        return {**_flat(part), "type": "input_file"}
    if part["type"] != "image_url":
        return dict(part)
    image = part["image_url"] if isinstance(part["image_url"], Mapping) else {"url": part["image_url"]}
    return {**part, "type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def failure(body: Json) -> Any:
    """The error that a 200 holds, if any."""
    response = body.get("response") or body
    return response if body.get("type") == "error" or response.get("error") else None


def read(reply: Reply, body: Json, whole: bool) -> None:
    """Take a whole response or one event. A wrong shape raises TypeError, LookupError or AttributeError."""
    kind = "" if whole else body.get("type")
    if not whole and kind not in _ENDS:
        reply.relay(body, binds=bool(str(body.get("delta", "")).strip()))
    if kind == "response.output_text.delta":
        reply.logprobs += body.get("logprobs") or ()
        reply.write(body["delta"])
    elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
        reply.think(body["delta"])
    elif kind == "response.output_item.done":
        reply.items.append(body["item"])
    elif whole or kind in _ENDS:
        response = body if whole else body["response"]
        reply.count(response.get("usage"))
        reply.served_by(response.get("model"), response.get("service_tier"))
        has_thinking, has_text = bool(reply.thinking), bool(reply.text.content)  # from deltas
        # Some servers leave the last event's output empty, and others send no event for each item.
        items = response["output"] if whole else response.get("output") or reply.items
        reply.body, reply.has_unknown = response | {"output": items}, any(item["type"] not in _READ for item in items)
        for item in items:
            _read_item(reply, item, has_thinking, has_text)
        reason = str((response.get("incomplete_details") or {}).get("reason"))
        reply.finish = reason if finish_of(reason) else str(response.get("status") or "completed")


def _read_item(reply: Reply, item: Json, has_thinking: bool, has_text: bool) -> None:
    if item["type"] in _CALLS:
        kind, key = _CALLS[item["type"]]
        own = {name: item[name] for name in _CALL_FIELDS if item.get(name)}
        name = flat_name(item.get("namespace") if reply.passes else None, item.get("name") or "")
        call = {"id": item.get("call_id") or item.get("id"), kind: {"name": name, key: item.get(key)}}
        reply.calls.add(call | own, is_whole=True)
    elif item["type"] == "reasoning":
        if item.get("encrypted_content") or item.get("content"):  # an id alone names something that was not stored
            kept = not_null(without(item, {"status"}))
            reply.state.setdefault("reasoning_items", []).append(kept)
        if not has_thinking:
            reply.thinking += "\n\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    elif item["type"] == "web_search_call":
        reply.extras.searches += 1
    elif item["type"] == "message":
        if item.get("phase"):
            reply.state["phase"] = item["phase"]
        for part in item.get("content") or ():
            reply.refusal += part.get("refusal") or ""
            if not has_text:
                reply.logprobs += part.get("logprobs") or ()
                reply.write(part.get("text") or "")
