"""The blocks and tools of Anthropic's Messages API, in the form of chat completions."""

import re

from kenroute.messages.fields import Fields, image_part, pdf_part, text_part
from kenroute.messages.transcript import CLAUDE_THINKING, PACKED, AssistantTurn, Transcript
from kenroute.records import Json, ToolCall, as_text
from kenroute.storage import digest

ROLES = ("user", "assistant", "system")
_BILLING = "x-anthropic-billing-header:"  # it differs by conversation, and so would spoil another model's cache
# Tools that Anthropic runs itself, and the blocks that show their work. The assistant's text says what came of it.
_HOSTED = re.compile(r"web_|code_execution|tool_search|advisor")
_HOSTED_WORK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result")


def conversation(request: Fields) -> list[Json]:
    transcript = Transcript()
    if request.get("system", str, list):
        parts = _parts_under(request, "system")
        transcript.add("system", [part for part in parts if not part.get("text", "").startswith(_BILLING)])
    for message in request.each("messages"):
        role = message.one_of("role", *ROLES)
        content = message.need("content", str, list)
        blocks = [Fields(text_part(content))] if isinstance(content, str) else message.each("content")
        if role == "assistant":
            for block in blocks:
                _add_to_reply(transcript.assistant(), block)
            continue
        parts = []
        for block in blocks:
            if block.get("type", str) == "tool_result":
                transcript.result(block.need("tool_use_id", str), _cached(_output(block), block))
            else:
                parts += _cached(chat_parts(block), block)
        transcript.add(role, parts)
    return transcript.messages()


def _add_to_reply(turn: AssistantTurn, block: Fields) -> None:
    kind = block.need("type", str)
    if kind == "text":
        turn.said.append(block.get("text", str) or "")
    elif kind == "tool_use":
        arguments = as_text(block.need("input", dict))
        turn.calls.append(ToolCall(block.need("id", str), block.need("name", str), arguments))
    elif kind in ("thinking", "redacted_thinking"):
        state = block.get("signature", str) or block.get("data", str) or ""
        if state.startswith(PACKED):
            turn.unpack(state, block)
        elif block.gaps is not None:  # a log's is of no use to other models
            turn.fields[CLAUDE_THINKING] = [*turn.fields.get(CLAUDE_THINKING, ()), block.given]
    elif kind == "compaction" and isinstance(block.given.get("content"), str):
        turn.said.append(block.given["content"])
    else:
        block.pass_by(f"an assistant's '{kind[:40]}' block", is_hint=bool(_HOSTED_WORK.fullmatch(kind)))


def _output(result: Fields) -> list[Json]:
    parts = _parts_under(result, "content")
    if result.get("is_error", bool):  # a chat's tool message has no such flag
        parts.insert(0, text_part("The tool failed:"))
    return parts


def _parts_under(holder: Fields, name: str) -> list[Json]:
    content = holder.get(name, str, list)
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for block in holder.each(name):
        parts += _cached(chat_parts(block), block)
    return parts


def _cached(parts: list[Json], block: Fields) -> list[Json]:
    if block.get("cache_control", dict) and parts:
        parts[-1] |= block.only("cache_control")
    return parts


def chat_parts(block: Fields) -> list[Json]:
    kind = block.need("type", str)
    if kind == "text":
        return [text_part(block.get("text", str) or "")]
    if kind == "search_result":
        return _heading(block, "title", "context", "source") + _parts_under(block, "content")
    if kind == "tool_reference":  # every tool is offered from the start
        return [text_part(f"The tool {block.get('tool_name', str)} is ready to be called.")]
    if kind not in ("image", "document"):
        block.pass_by(f"a '{kind[:40]}' block")
        return [text_part(f"[{kind[:40]}]")]
    heading = _heading(block, "title", "context")
    match block.get("source", dict):
        case {"type": "text", "data": str(text)} if kind == "document":
            return [*heading, text_part(text)]
        case {"content": _} if kind == "document":
            return heading + _parts_under(block.inner("source"), "content")
        case {"type": "base64", "media_type": str(form), "data": str(data)}:
            url = f"data:{form};base64,{data}"
        case {"type": "url", "url": str(url)}:
            pass
        case {"type": "file", "file_id": str(name)}:
            block.pass_by("a file that Anthropic has stored")
            return [{"type": "file", "file": {"file_id": name}}]
        case _:
            raise block.error("give the content itself as its source, as base64 data or text, or its URL")
    if kind == "image":
        return [image_part(url)]
    return [*heading, pdf_part(url)]


def _heading(block: Fields, *names: str) -> list[Json]:
    lines = [block.get(name, str) for name in names]
    return [text_part("\n".join(filter(None, lines)))] if any(lines) else []


def tool_definition(tool: Fields) -> Json:
    kind = tool.get("type", str)
    if kind not in (None, "custom"):
        tool.pass_by(f"Claude's own tool '{kind[:40]}'", is_hint=bool(_HOSTED.match(kind)))
        return tool.given
    function = {"name": tool.need("name", str), **tool.only("description", "strict")}
    function["parameters"] = tool.need("input_schema", dict)
    return {"type": "function", "function": function, **tool.only("cache_control")}


def tool_choice(choice: Fields) -> str | Json | None:
    if not choice.given:
        return None
    kind = choice.one_of("type", "auto", "any", "none", "tool")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.need("name", str)}}
    return "required" if kind == "any" else kind


def response_format(form: Fields) -> Json | None:
    if not form.given:
        return None
    # Not `strict`: OpenAI then refuses optional properties, which Anthropic allows. The reply is checked anyway.
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": form.need("schema", dict)}}


def call_id(given: str) -> str:
    """In the form that Claude insists on."""
    return given if re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", given) else f"call_{digest(given)}"


def effort(budget: int | None) -> str | None:
    if budget is None:
        return None
    if budget < 4096:
        return "low"
    return "medium" if budget < 16384 else "high"
