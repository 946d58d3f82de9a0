"""Chat messages and tools, in the form of Anthropic's Messages API. `anthropic` reads that form."""

from typing import Any

from kenroute.errors import Unsupported
from kenroute.messages.anthropic import call_id
from kenroute.messages.fields import text_part
from kenroute.messages.queries import Message, Turns
from kenroute.messages.transcript import CLAUDE_THINKING
from kenroute.records import Json, ToolCall, filled, parsed

_MARK = "cache_control"


def conversation(messages: Turns) -> tuple[list[Json], list[Json]]:
    """The system's blocks, and the turns. A tool's result is a block of the user's turn."""
    system: list[Json] = []
    turns: list[Json] = []
    for message in messages:
        blocks, role = _blocks(message), "assistant" if message.role == "assistant" else "user"
        if message.role == "system":
            system += blocks
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return (system, turns) if turns else ([], [{"role": "user", "content": system}])


def tool(given: Json) -> Json:
    if "function" not in given:
        return given
    function = given["function"]
    own = {"description": function.get("description"), "strict": function.get("strict"), _MARK: given.get(_MARK)}
    return {"name": function["name"], "input_schema": function.get("parameters") or {"type": "object"}, **filled(own)}


def tool_choice(choice: str | Json | None, in_parallel: bool | None) -> Json:
    found: Json = {} if choice is None else {"type": "any" if choice == "required" else choice}
    if isinstance(choice, dict) and "function" in choice:
        found = {"type": "tool", "name": choice["function"]["name"]}
    elif isinstance(choice, dict):  # a choice among some tools, to which the reply is held anyway
        found = {"type": "any" if choice.get("allowed_tools", {}).get("mode") == "required" else "auto"}
    if in_parallel is False and choice != "none":
        found = {"type": "auto", **found, "disable_parallel_tool_use": True}
    return found


def closed(schema: Any) -> Any:
    """Claude writes to a schema only if each of its objects takes no other properties."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: value if key in ("const", "enum", "default") else closed(value) for key, value in schema.items()}
    return {"additionalProperties": False, **inner} if schema.get("type") == "object" else inner


def is_marked(body: Json) -> bool:
    blocks = [body, *body.get("system", ()), *body.get("tools", ())]
    return any(_MARK in block for block in blocks + [one for turn in body["messages"] for one in turn["content"]])


def mark_end(turns: list[Json]) -> None:
    turns[-1]["content"][-1] |= {_MARK: {"type": "ephemeral"}}


def _blocks(message: Message) -> list[Json]:
    content = message.to_openai()["content"] or message.extra.get("refusal") or ""
    parts = [text_part(content)] if isinstance(content, str) else content
    blocks = [_block(part) | _mark(part) for part in parts if part["type"] != "text" or part["text"].strip()]
    if message.role == "tool":
        marks = {name: block.pop(name) for block in blocks for name in _mark(block)}
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id(message.tool_call_id or ""), "content": blocks, **marks}
        ]
    blocks = [*message.extra.get(CLAUDE_THINKING, ()), *blocks, *map(_use, message.tool_calls)]
    return [*blocks[:-1], blocks[-1] | _mark(message.extra)] if blocks else []


def _mark(block: Json) -> Json:
    return filled({_MARK: block.get(_MARK)})


def _use(call: ToolCall) -> Json:
    arguments = parsed(call.arguments) if call.type == "function" else None
    given = arguments if isinstance(arguments, dict) else {"input": call.arguments}
    return {"type": "tool_use", "id": call_id(call.id), "name": call.name, "input": given}


def _block(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return text_part(text)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(url)} | {"file_url": str(url)}}:
            return {"type": "document", "source": _source(url)}
        case {"type": "file" | "input_audio" | "video_url" | "audio_url" as kind}:
            raise Unsupported(f"the Messages API cannot take this '{kind}' part")
    return part  # one of Anthropic's own


def _source(url: str) -> Json:
    if url.startswith("http"):
        return {"type": "url", "url": url}
    head, _, data = url.rpartition(",")
    return {
        "type": "base64",
        "media_type": head.removeprefix("data:").partition(";")[0] or "application/pdf",
        "data": data,
    }
