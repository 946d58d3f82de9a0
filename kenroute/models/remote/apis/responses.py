"""OpenAI's Responses format: the request's body, and the reading of a reply. No state is left on the server."""

from collections.abc import Iterator, Mapping
from typing import Any

from kenroute.messages.queries import Message
from kenroute.models.backend import Prompt
from kenroute.models.remote.replies.finishes import finish_of
from kenroute.models.remote.replies.reply import Reply
from kenroute.records import Json, not_null, without

PATH = "/responses"
ENCRYPTED = "reasoning.encrypted_content"
_ENDS = ("response.completed", "response.incomplete", "response.done")
_CALLS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
_CALL_FIELDS = ("namespace", "caller")


def request(prompt: Prompt, fields: Json, streamed: bool) -> Json:
    """`fields` holds the model's name and the settings, under chat completions' names."""
    custom = {call.id for message in prompt.messages for call in message.tool_calls if call.type == "custom"}
    items = [item for message in prompt.messages for item in _items(message, custom)]
    # Chat completions store nothing unless asked to, so the reasoning has to travel with the conversation.
    body = {"model": fields["model"], "input": items, "store": False, **fields}
    for key, value in (prompt.settings.responses_body or {}).items():
        body[key] = {**body[key], **value} if isinstance(body.get(key), dict) and isinstance(value, dict) else value
    include = [*body.get("include", ()), ENCRYPTED]
    if body.pop("logprobs", None):
        include.append("message.output_text.logprobs")
    body["include"] = list(dict.fromkeys(include))
    body.pop("stream_options", None)
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if "reasoning_effort" in body:
        body["reasoning"] = {**body.get("reasoning", {}), "effort": body.pop("reasoning_effort")}
    if "verbosity" in body:
        body["text"] = {**body.get("text", {}), "verbosity": body.pop("verbosity")}
    if "response_format" in body:
        body["text"] = {**body.get("text", {}), "format": _flat(body.pop("response_format"))}
    if "tools" in body:
        body["tools"] = [_tool(tool) for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), Mapping):
        choice = body["tool_choice"] = _flat(body["tool_choice"])
        if "tools" in choice:
            choice["tools"] = [_flat(tool) for tool in choice["tools"]]
    return body | {"stream": True} if streamed else body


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
        content = [_part(part) for part in content]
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
    if kind == "response.output_text.delta":
        reply.logprobs += body.get("logprobs") or ()
        reply.write(body["delta"])
    elif kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
        reply.thinking += body["delta"]
    elif kind == "response.output_item.done":
        reply.items.append(body["item"])
    elif whole or kind in _ENDS:
        response = body if whole else body["response"]
        reply.count(response.get("usage"))
        reply.served_by(response.get("model"), response.get("service_tier"))
        has_thinking, has_text = bool(reply.thinking), bool(reply.text.content)  # from deltas
        # Some servers leave the last event's output empty, and others send no event for each item.
        for item in response["output"] if whole else response.get("output") or reply.items:
            _read_item(reply, item, has_thinking, has_text)
        reason = str((response.get("incomplete_details") or {}).get("reason"))
        reply.finish = reason if finish_of(reason) else str(response.get("status") or "completed")


def _read_item(reply: Reply, item: Json, has_thinking: bool, has_text: bool) -> None:
    if item["type"] in _CALLS:
        kind, key = _CALLS[item["type"]]
        own = {name: item[name] for name in _CALL_FIELDS if item.get(name)}
        call = {"id": item.get("call_id") or item.get("id"), kind: {"name": item.get("name"), key: item.get(key)}}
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
