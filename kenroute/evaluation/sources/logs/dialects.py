"""Logged messages and tools in OpenAI's chat form.

Responses' items and Anthropic's blocks go to the readers that the server uses. The dialects here are those that only
logs have, and each only renames what is its own. An item or a part that none of them knows leaves its call out.
"""

from typing import Any

from kenroute.evaluation.sources.logs.entries import NO_HISTORY, UNKNOWN, LeftOut, at, first, nested
from kenroute.messages import anthropic, responses
from kenroute.messages.conversation import marks_in
from kenroute.messages.fields import Fields, image_part, pdf_part, text_part
from kenroute.messages.queries import ROLES
from kenroute.records import Json, ToolCall, as_text, filled

_ROLES = ROLES | {"model": "assistant"}
_CONTENTS = ("content", "parts", "contents", "blocks", "text", "refusal")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "function", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "tool_call_response")
_UNSAID = ("thinking", "redacted_thinking", "reasoning", "reasoning_content", "step_start", "cache_point")
_CHAT_MEDIA = ("image_url", "input_audio", "file", "video_url", "audio_url")  # each holds an object of its name
_IMAGES = ("image", "input_image")
_WRAPPED = {
    **dict.fromkeys(("functionCall", "function_call", "toolUse"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response", "toolResult"), "tool_result"),
    **dict.fromkeys(("inlineData", "inline_data"), "blob"),
    **dict.fromkeys(("reasoningContent", "cachePoint"), "reasoning"),
}


def is_message(item: Any) -> bool:
    return at(item, "type") in responses.OWN_ITEMS or bool(as_chat(item))


def is_part(value: Any) -> bool:
    """Whether it is a piece of a message, and no data that merely has a `type`."""
    part = _typed(value if isinstance(value, dict) else {})
    if part["type"] in _CHAT_MEDIA:
        return part["type"] in part
    if part["type"] in _TEXTS:
        return any(isinstance(part.get(key), str) for key in ("text", "content", "refusal"))
    return part["type"] in (*_CALLS, *_RESULTS, *_UNSAID, *_IMAGES)


def chat_messages(items: list[Any]) -> list[Json]:
    if any(at(item, "type") in responses.OWN_ITEMS for item in items):
        items = responses.conversation(items)
    items = list(map(as_chat, items))
    if not all(items):
        raise LeftOut(UNKNOWN)
    if _is_anthropic(items):
        items = anthropic.conversation(Fields({"messages": items}))
    return [message for item in items for message in _message(item)]


def _is_anthropic(items: list[Json]) -> bool:
    """Whether they have a block that only Anthropic's API has. LangChain keeps such blocks beside its own fields."""
    if any(item["role"] not in anthropic.ROLES or item.get("tool_calls") for item in items):
        return False
    blocks = (block for item in items if isinstance(item.get("content"), list) for block in item["content"])
    return any(at(block, "type") == "tool_use" or first(block, "tool_use_id", "source") for block in blocks)


def pair_results(messages: list[Json]) -> None:
    """Some dialects give calls no ids, and pair them with their results by order."""
    waiting: list[str] = []
    for place, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or f"call_{place}_{number}"
        if message["role"] == "assistant":
            waiting += [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool":
            if not waiting:
                raise LeftOut(NO_HISTORY)
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting.remove(answered if answered in waiting else waiting[0])


def as_chat(item: Any) -> Json:
    """Empty if it is no message."""
    if not isinstance(item, dict):
        return {}
    if "lc" in item and "kwargs" in item:  # LangChain's id ends with the class, such as AIMessageChunk
        item = {"role": item["id"][-1].lower().partition("message")[0], **item["kwargs"]}
    elif item.get("type") in ("human", "ai", "system", "tool") and ("content" in item or "data" in item):
        item = {"role": item["type"], **item.get("data", item)}
    elif isinstance(item.get("parts"), list):  # Gemini's may have no role
        item = item | {"role": item.get("role") or "user"}
    if not isinstance(item.get("role"), str):
        return {}
    if item.keys().isdisjoint(("additional_kwargs", "response_metadata")):
        return item
    ending = {"finish_reason": first(item.get("response_metadata"), "finish_reason", "stop_reason")}
    return item | ending | (item.get("additional_kwargs") or {}) | filled(item)


def _message(item: Json) -> list[Json]:
    """One message, after those of any tool results that it holds as parts."""
    role = item["role"].lower()
    role = _ROLES.get(role, role)
    message = {"role": role, "content": _content(item, is_result=role == "tool"), **marks_in(item)}
    listed = item.get("tool_calls") or item.get("toolCalls") or item.get("function_call")
    calls = list(map(_tool_call, _listed(nested(listed)))) if listed else []
    if not calls and item.keys().isdisjoint(_CONTENTS):
        raise LeftOut(UNKNOWN)
    results: list[Json] = []
    if not isinstance(message["content"], str):
        parts, inner_calls, results = _sorted(_listed(message["content"]))
        if results and not parts:
            return results
        only_text = all(part["type"] == "text" and not marks_in(part) for part in parts)
        message["content"] = "\n".join(part["text"] for part in parts) if only_text else parts
        calls = calls or inner_calls  # LangChain lists them twice
    if calls:
        message["tool_calls"] = calls
    if item.get("tool_call_id"):
        message["tool_call_id"] = item["tool_call_id"]
    return [*results, message]


def _content(item: Json, is_result: bool) -> Any:
    """Text or parts. A tool's result may be any value at all."""
    for key in _CONTENTS:
        content = item.get(key)
        if content in (None, "", []):
            continue
        if is_result and not (isinstance(content, list) and all(map(is_part, content))):
            return as_text(content)
        return content
    return ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _sorted(content: list[Any]) -> tuple[list[Json], list[Json], list[Json]]:
    """What is said or shown, the calls, and the messages of tool results."""
    parts, calls, results = [], [], []
    for part in map(_typed, content):
        if part["type"] in _TEXTS:
            parts.append(_text(part))
        elif part["type"] in _CALLS:
            calls.append(_tool_call(part))
        elif part["type"] in _RESULTS:
            results += _message(_result(part))
        elif part["type"] not in _UNSAID:
            parts += _media(part)
    return parts, calls, results


def _typed(part: Any) -> Json:
    """The part with a `type`, which is empty if it is not known."""
    if isinstance(part, str):
        return text_part(part)
    if kind := first(part, "type", "block_type"):
        return {**part, "type": str(kind).replace("-", "_")}
    if at(part, "function", "name") or first(part, "toolName"):
        return {**part, "type": "function"}
    # Gemini and Bedrock tell a part by the name of its one field.
    for name, kind in _WRAPPED.items():
        if (inner := first(part, name)) is not None:
            return {**inner, "type": kind}
    match part:
        case {"text": str(text)} if all(key.startswith(("text", "thought")) for key in filled(part)):
            return {"type": "reasoning"} if part.get("thought") else text_part(text)
        case {"json": value} if len(part) == 1:
            return text_part(as_text(value))
    return {"type": ""}


def _text(part: Json) -> Json:
    for key in ("text", "content", "refusal"):
        if isinstance(part.get(key), str):
            return text_part(part[key]) | marks_in(part)
    raise LeftOut(UNKNOWN)


def _result(part: Json) -> Json:
    value = first(part, "content", "response", "result", "output")
    if "toolCallId" in part and isinstance(value, dict):  # Vercel wraps it in its type
        value = value.get("value", value)
    answered = first(part, "tool_use_id", "toolUseId", "toolCallId", "id")
    return {"role": "tool", "tool_call_id": answered, "content": value}


def _media(part: Json) -> list[Json]:
    kind = part["type"]
    if kind in _CHAT_MEDIA and isinstance(part.get(kind), dict):
        return [part]
    if kind in ("input_image", "input_file"):
        return [responses.chat_part(Fields(part))]
    if "source" in part:
        return anthropic.chat_parts(Fields(part))
    form = first(part, "media_type", "mime_type", "mimeType") or ""
    url = first(part, "image", "image_url", "uri", "url")
    if form and (data := first(part, "data", "base64", "content")):
        url = f"data:{form};base64,{data}"
    if isinstance(url, str) and url.startswith(("data:", "http")):
        if "image" in kind or part.get("modality") == "image" or form.startswith("image/"):
            return [image_part(url)]
        if url.startswith("data:application/pdf"):
            return [pdf_part(url)]
    raise LeftOut(UNKNOWN)


def _tool_call(call: Json) -> Json:
    """Its id is None where the log has none."""
    kind = "custom" if call.get("type") in ("custom", "custom_tool_call") else "function"
    called = call[kind] if isinstance(call.get(kind), dict) else call
    name = first(called, "name", "toolName", "function")
    if not name:
        raise LeftOut(UNKNOWN)
    arguments = as_text(first(called, "arguments", "args", "input") or ("" if kind == "custom" else {}))
    return ToolCall(first(call, "call_id", "toolCallId", "toolUseId", "id"), name, arguments, kind).to_openai()


def chat_tools(tool: Json) -> list[Json]:
    """Gemini lists several functions as one tool."""
    if declared := first(tool, "functionDeclarations", "function_declarations"):
        return [one for function in declared for one in chat_tools(_lower_types(function))]
    if "toolSpec" in tool:  # Bedrock
        return chat_tools(tool["toolSpec"] | {"inputSchema": at(tool, "toolSpec", "inputSchema", "json")})
    if "function" in tool or "custom" in tool:
        return [tool]
    kind, marks = tool.get("type") or "function", marks_in(tool)
    if kind in ("function", "custom"):  # only what every dialect has, so that their prompts join
        schema = first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema")
        tool = filled(Fields(tool).only("name", "description", "format") | {"parameters": schema})
        tool["type"] = "function" if schema else kind
    return [one | marks for one in responses.Tools([Fields(tool)]).definitions]


def gemini_format(config: Any) -> Json | None:
    if schema := first(config, "responseSchema", "response_schema", "responseJsonSchema", "response_json_schema"):
        return _lower_types(schema)
    is_json = first(config, "responseMimeType", "response_mime_type") == "application/json"
    return {"type": "json_object"} if is_json else None


def _lower_types(schema: Any) -> Any:
    """Gemini writes STRING where JSON Schema has string."""
    if isinstance(schema, list):
        return [_lower_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    lowered = {key: _lower_types(value) for key, value in schema.items() if value is not None}
    if isinstance(lowered.get("type"), str):
        lowered["type"] = lowered["type"].lower()
    return lowered
