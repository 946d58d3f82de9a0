"""Messages and tools in OpenAI's chat form, from those of other APIs and frameworks.

Each dialect only renames what is its own. An item or a part that none of them knows leaves its call out.
"""

import json
from typing import Any

from kenroute.evaluation.sources.logs.entries import NO_HISTORY, UNKNOWN, Record, Skip, at, first, nested

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}
_CONTENTS = ("content", "parts", "contents", "blocks", "text", "refusal")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_CALLS = ("tool_use", "tool_call", "function", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "tool_call_response")
_UNSAID = ("thinking", "redacted_thinking", "reasoning", "reasoning_content", "step_start", "cache_point")
_CHAT_MEDIA = ("image_url", "input_audio", "file", "video_url", "audio_url")  # each holds an object of its name
_IMAGES = ("image", "input_image")


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and _as_chat(item) is not None


def is_part(value: Any) -> bool:
    """Whether it is a piece of a message, and no data that merely has a `type`."""
    part = _typed(value) if isinstance(value, dict) else {"type": ""}
    if part["type"] in _CHAT_MEDIA:
        return part["type"] in part
    if part["type"] in _TEXTS:
        return any(isinstance(part.get(key), str) for key in ("text", "content", "refusal"))
    return part["type"] in (*_CALLS, *_RESULTS, *_UNSAID, *_IMAGES)


def chat_messages(items: list[Any]) -> list[Record]:
    messages: list[Record] = []
    for item in items:
        chat = _as_chat(item) if isinstance(item, dict) else None
        if chat is None:
            raise Skip(UNKNOWN)
        if chat["role"] == "reasoning":
            continue
        read = _message(chat)
        if chat.get("is_call") and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(read[0]["tool_calls"])
        else:
            messages += read
    return messages


def pair_results(messages: list[Record]) -> None:
    """Some dialects give calls no ids, and pair them with their results by order."""
    waiting: list[str] = []
    for place, message in enumerate(messages):
        for number, call in enumerate(message.get("tool_calls", ())):
            call["id"] = call["id"] or f"call_{place}_{number}"
        if message["role"] == "assistant":
            waiting += [call["id"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool":
            if not waiting:
                raise Skip(NO_HISTORY)
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting.remove(answered if answered in waiting else waiting[0])


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_chat(item: Record) -> Record | None:
    return _langchain_item(item) or _responses_item(item) or _chat_item(item) or _vercel_item(item)


def _chat_item(item: Record) -> Record | None:
    if isinstance(item.get("role"), str):
        return item
    return {**item, "role": "user"} if isinstance(item.get("parts"), list) else None  # Gemini's may have no role


def _langchain_item(item: Record) -> Record | None:
    if "lc" in item and "kwargs" in item:  # its id ends with the class, such as AIMessageChunk
        fields = {"role": item["id"][-1].lower().partition("message")[0], **item["kwargs"]}
    elif item.get("type") in ("human", "ai", "system", "tool") and ("content" in item or "data" in item):
        fields = {"role": item["type"], **item.get("data", item)}
    elif "role" in item and "additional_kwargs" in item:
        fields = item
    else:
        return None
    ending = {"finish_reason": first(fields.get("response_metadata"), "finish_reason", "stop_reason")}
    more = ending | (fields.get("additional_kwargs") or {})
    return fields | {key: value for key, value in more.items() if not fields.get(key)}


def _responses_item(item: Record) -> Record | None:
    """It lists each call of one turn apart."""
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        return {"role": "assistant", "tool_calls": [item], "is_call": True}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    return {"role": "reasoning"} if kind == "reasoning" else None


def _vercel_item(item: Record) -> Record | None:
    if "toolCallId" in item and "toolName" in item and item.get("type", "tool-call") == "tool-call":
        return {"role": "assistant", "tool_calls": [item], "is_call": True}
    return None


def _message(item: Record) -> list[Record]:
    """One message, after those of any tool results that it holds as parts."""
    role = _ROLES.get(item["role"].lower(), item["role"].lower())
    listed = nested(first(item, "tool_calls", "toolCalls")) or filter(None, [item.get("function_call")])
    calls = [_tool_call(call) for call in listed]
    if not calls and item.keys().isdisjoint(_CONTENTS):
        raise Skip(UNKNOWN)
    content = next((item[key] for key in _CONTENTS if item.get(key) not in (None, "", [])), "")
    results: list[Record] = []
    parts, inner_calls = [], []
    for part in _parts(content, is_result=role == "tool"):
        if part["type"] in _TEXTS:
            parts.append({"type": "text", "text": _text(part)})
        elif part["type"] in _CALLS:
            inner_calls.append(_tool_call(part))
        elif part["type"] in _RESULTS:
            results += _message(_result(part))
        elif part["type"] not in _UNSAID:
            parts.append(_media(part))
    only_text = all(part["type"] == "text" for part in parts)
    message = {"role": role, "content": "\n".join(part["text"] for part in parts) if only_text else parts}
    if calls or inner_calls:
        message["tool_calls"] = calls or inner_calls  # LangChain lists them twice
    if answered := item.get("tool_call_id"):
        message["tool_call_id"] = answered
    if finish := first(item, "finish_reason", "stop_reason"):
        message["finish_reason"] = finish
    return results if results and not parts else [*results, message]


def _parts(content: Any, is_result: bool) -> list[Record]:
    """Each has a `type`. A tool's result may be any value at all."""
    parts = content if isinstance(content, list) else [content]
    if is_result and not (isinstance(content, list) and all(map(is_part, parts))):
        return [{"type": "text", "text": as_text(content)}]
    return [_typed(part) for part in parts]


def _typed(part: Any) -> Record:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return {"type": ""}
    if kind := first(part, "type", "block_type"):
        return {**part, "type": str(kind).replace("-", "_")}
    if at(part, "function", "name"):
        return {**part, "type": "function"}
    return _gemini_part(part) or _bedrock_part(part) or {"type": ""}


def _gemini_part(part: Record) -> Record | None:
    is_text = all(key.startswith(("text", "thought")) for key, value in part.items() if value is not None)
    if is_text and isinstance(part.get("text"), str):
        return {"type": "reasoning" if part.get("thought") else "text", "text": part["text"]}
    if call := first(part, "functionCall", "function_call"):
        return {**call, "type": "tool_call"}
    if result := first(part, "functionResponse", "function_response"):
        return {**result, "type": "tool_result"}
    if blob := first(part, "inlineData", "inline_data"):
        return {"type": "blob", "mime_type": first(blob, "mimeType", "mime_type"), "content": blob.get("data")}
    return None


def _bedrock_part(part: Record) -> Record | None:
    if "toolUse" in part:
        return {**part["toolUse"], "type": "tool_call"}
    if "toolResult" in part:
        return {**part["toolResult"], "type": "tool_result"}
    if "json" in part and len(part) == 1:
        return {"type": "text", "text": as_text(part["json"])}
    return {"type": "reasoning"} if "reasoningContent" in part or "cachePoint" in part else None


def _text(part: Record) -> str:
    text = next((part[key] for key in ("text", "content", "refusal") if key in part), None)
    if not isinstance(text, str):
        raise Skip(UNKNOWN)
    return text


def _result(part: Record) -> Record:
    value = first(part, "content", "response", "result", "output")
    if "toolCallId" in part and isinstance(value, dict):  # Vercel wraps it in its type
        value = value.get("value", value)
    answered = first(part, "tool_use_id", "toolUseId", "toolCallId", "id")
    return {"role": "tool", "tool_call_id": answered, "content": value}


def _media(part: Record) -> Record:
    kind = part["type"]
    if kind in _CHAT_MEDIA and isinstance(part.get(kind), dict):
        return part
    if kind == "input_file" and first(part, "file_data", "file_id"):
        return {"type": "file", "file": {key: part[key] for key in ("file_data", "file_id", "filename") if key in part}}
    source = part["source"] if isinstance(part.get("source"), dict) else part
    form = first(source, "media_type", "mime_type") or ""
    url = first(source, "image", "image_url", "uri", "url")
    if form and (data := first(source, "data", "base64", "content")):
        url = f"data:{form};base64,{data}"
    if isinstance(url, str) and url.startswith(("data:", "http")):
        if "image" in kind or part.get("modality") == "image" or form.startswith("image/"):
            return {"type": "image_url", "image_url": {"url": url}}
        if url.startswith("data:application/pdf"):
            return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
    raise Skip(UNKNOWN)


def _tool_call(call: Record) -> Record:
    """Its id is None where the log has none."""
    name = first(call, "call_id", "toolCallId", "toolUseId", "id")
    if call.get("type") in ("custom", "custom_tool_call"):
        custom = call.get("custom", call)
        return {"id": name, "type": "custom", "custom": {"name": custom["name"], "input": custom["input"]}}
    function = call["function"] if isinstance(call.get("function"), dict) else call
    called = first(function, "name", "toolName", "function")
    if not called:
        raise Skip(UNKNOWN)
    arguments = as_text(first(function, "arguments", "args", "input") or {})
    return {"id": name, "type": "function", "function": {"name": called, "arguments": arguments}}


def chat_tools(tool: Record) -> list[Record]:
    """Gemini lists several functions as one tool."""
    if declared := first(tool, "functionDeclarations", "function_declarations"):
        return [one for function in declared for one in chat_tools(_lower_types(function))]
    if "toolSpec" in tool:  # Bedrock
        return chat_tools(tool["toolSpec"] | {"inputSchema": at(tool, "toolSpec", "inputSchema", "json")})
    kind = tool.get("type") or "function"
    if "function" in tool or "custom" in tool or kind not in ("function", "custom"):
        return [tool]
    described = {key: tool[key] for key in ("name", "description") if tool.get(key)}
    if "name" not in described:
        raise Skip(UNKNOWN)
    if schema := first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema"):
        described["parameters"] = schema
    elif kind == "custom":  # it takes text, which may have a grammar
        if at(tool, "format", "type") == "grammar":
            grammar = {key: tool["format"][key] for key in ("syntax", "definition")}
            described["format"] = {"type": "grammar", "grammar": grammar}
        return [{"type": "custom", "custom": described}]
    return [{"type": "function", "function": described}]


def gemini_format(config: Any) -> Record | None:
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
