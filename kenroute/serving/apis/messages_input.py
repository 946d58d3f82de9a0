"""The blocks and tools of Anthropic's Messages API, in the form of chat completions."""

import json
from typing import Any, Literal

from kenroute.records import ToolCall
from kenroute.serving.apis.turns import Turns, is_packed
from kenroute.serving.apis.wire import (
    Json,
    Part,
    checked,
    without_nulls,
)
from kenroute.serving.failures import FieldError

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Block(Part):
    type: str
    cache_control: Json | None = None
    text: str = ""
    source: str | Json = {}
    title: str = ""
    context: str = ""
    content: str | list[Any] = ""
    is_error: bool = False
    signature: str = ""
    data: str = ""


class _ToolUse(Part):
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    tool_use_id: str


class _Tool(Part):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _Choice(Part):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


def conversation(system: str | list[Any], messages: list[Any]) -> list[Json]:
    turns = Turns()
    if system:
        turns.add("system", _parts(system, "system"))
    for number, given in enumerate(messages):
        message, parts = checked(_Message, given, f"messages.{number}"), []
        for index, raw in enumerate(_listed(message.content)):
            place = f"messages.{number}.content.{index}"
            block = checked(_Block, raw, place)
            if message.role == "assistant":
                _add_to_reply(turns, block, raw, place)
            elif block.type == "tool_result":
                output = _parts(block.content, f"{place}.content")
                if block.is_error:  # a chat's tool message has no such flag
                    output.insert(0, {"type": "text", "text": "The tool failed:"})
                turns.result(checked(_ToolResult, raw, place).tool_use_id, _cached(output, block))
            else:
                parts += _cached(_part(block, place), block)
        if parts:
            turns.add(message.role, parts)
    return turns.messages()


def _add_to_reply(turns: Turns, block: _Block, raw: Json, place: str) -> None:
    if block.type == "text":
        turns.say(block.text)
    elif block.type == "tool_use":
        use = checked(_ToolUse, raw, place)
        turns.call(ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)).to_openai())
    elif block.type not in ("thinking", "redacted_thinking"):
        raise FieldError(place, f"{place}: an assistant's '{block.type[:40]}' block is not supported; leave it out")
    elif is_packed(state := block.signature or block.data):  # any other is Claude's, and no other model can read it
        turns.unpack(state, place)


def _listed(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(content: str | list[Any], place: str) -> list[Json]:
    parts = []
    for index, raw in enumerate(_listed(content)):
        block = checked(_Block, raw, f"{place}.{index}")
        parts += _cached(_part(block, f"{place}.{index}"), block)
    return parts


def _cached(parts: list[Json], block: _Block) -> list[Json]:
    if block.cache_control and parts:
        parts[-1]["cache_control"] = block.cache_control
    return parts


def _part(block: _Block, place: str) -> list[Json]:
    if block.type == "text":
        return [{"type": "text", "text": block.text}]
    source = block.source if isinstance(block.source, dict) else {}
    about = [block.title, block.context, block.source if isinstance(block.source, str) else ""]
    heading = [{"type": "text", "text": "\n".join(filter(None, about))}] if any(about) else []
    match block.type, source:
        case "search_result", _:
            return heading + _parts(block.content, f"{place}.content")
        case "document", {"type": "text", "data": str(content)} | {"content": str(content) | list(content)}:
            return heading + _parts(content, f"{place}.source")
        case "image" | "document", {"type": "base64", "media_type": str(kind), "data": str(data)}:
            url = f"data:{kind};base64,{data}"
        case "image" | "document", {"type": "url", "url": str(url)}:
            pass
        case "image" | "document", _:
            raise FieldError(place, f"{place}.source: give the content itself, as base64 data or text, or its URL")
        case _:
            raise FieldError(place, f"{place}: a '{block.type[:40]}' block is not supported; send it as text")
    if block.type == "image":
        return [{"type": "image_url", "image_url": {"url": url}}]
    return [*heading, {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}]


def tool_definition(given: Any, place: str) -> Json:
    if isinstance(given, dict) and given.get("type") not in (None, "custom"):
        kind = str(given["type"])[:40]
        raise FieldError(place, f"{place}: only Claude knows the tool '{kind}'; define it with an input_schema")
    tool = checked(_Tool, given, place)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": without_nulls(function | {"strict": tool.strict})}


def tool_choice(given: Json | None) -> Json:
    if given is None:
        return {}
    choice = checked(_Choice, given, "tool_choice")
    named = {"type": "function", "function": {"name": choice.name}}
    one_at_a_time = {"parallel_tool_calls": False} if choice.disable_parallel_tool_use else {}
    return {"tool_choice": _CHOICES.get(choice.type, named), **one_at_a_time}


def response_format(given: Any) -> Json | None:
    if given is None:
        return None
    if not isinstance(given, dict) or not isinstance(schema := given.get("schema"), dict):
        raise FieldError("output_config.format", "output_config.format needs a JSON schema under 'schema'")
    # Not `strict`: OpenAI then refuses optional properties, which Anthropic allows. The reply is checked anyway.
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def effort(budget: int | None) -> str | None:
    if budget is None:
        return None
    if budget < 4096:
        return "low"
    return "medium" if budget < 16384 else "high"
