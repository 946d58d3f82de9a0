"""A conversation and its tools, changed as far as one model needs."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace

from kenroute.messages.conversation import CACHE_MARKS
from kenroute.messages.queries import Message, Turns, leading_system
from kenroute.models.remote.quirks import FUNCTIONS_ONLY, NO_MARKS, ONE_SYSTEM, SHORT_IDS
from kenroute.records import Json, ToolCall, parsed, without
from kenroute.storage import digest

# What Google and DeepSeek accept on a turn that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_NO_REASONING = " "
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def reshaped(messages: Turns, needs: Collection[str]) -> Turns:
    """A message that needs no change stays the same object."""
    if not needs:
        return messages
    turns = one_system(messages) if ONE_SYSTEM in needs else messages
    return tuple(_turn(message, needs) for message in turns)


def one_system(messages: Turns) -> Turns:
    """Many chat templates take only one, at the start."""
    leading = leading_system(messages)
    rest = [Message("user", m.text, parts=m.parts) if m.role == "system" else m for m in messages[len(leading) :]]
    if len(leading) > 1:
        parts = [part for m in leading for part in m.parts or [{"type": "text", "text": m.text}]]
        is_marked = any(part.keys() & CACHE_MARKS for part in parts)
        text = ("\n" if is_marked else "\n\n").join(message.text for message in leading)
        return (Message("system", text, parts=tuple(parts) if is_marked else ()), *rest)
    return (*leading, *rest)


def as_functions(tools: Sequence[Json]) -> list[Json]:
    """A custom tool becomes a function of one string. A tool that some provider runs itself is left out."""
    functions = []
    for tool in tools:
        if "custom" in tool:
            custom = tool["custom"]
            grammar = ((custom.get("format") or {}).get("grammar") or {}).get("definition")
            about = custom.get("description", "") + (
                f"\n\nThe input follows this grammar:\n{grammar}" if grammar else ""
            )
            tool = {
                "type": "function",
                "function": {"name": custom["name"], "description": about, "parameters": _INPUT},
            }
        if "function" in tool:
            functions.append(tool)
    return functions


def as_offered(call: ToolCall, tools: Sequence[Json]) -> ToolCall:
    """Undoes `as_functions`."""
    if call.type != "function" or all(tool.get("custom", {}).get("name") != call.name for tool in tools):
        return call
    arguments = parsed(call.arguments)
    given = arguments.get("input") if isinstance(arguments, dict) else None
    return replace(call, type="custom", arguments=given if isinstance(given, str) else call.arguments)


def insisting(choice: str | Json) -> str:
    """In words, for a model that cannot be forced."""
    named = choice.get(choice.get("type", ""), {}).get("name") if isinstance(choice, dict) else None
    return f"Reply by calling the tool {named}." if named else "Reply by calling one of the tools."


def _turn(message: Message, needs: Collection[str]) -> Message:
    extra, calls, answered, parts = dict(message.extra), list(message.tool_calls), message.tool_call_id, message.parts
    if NO_MARKS in needs:
        extra, parts = without(extra, CACHE_MARKS), tuple(without(part, CACHE_MARKS) for part in parts)
    if "system role" in needs and message.role == "system":
        extra.pop("role", None)
    if "reasoning" in needs and message.role == "assistant" and not extra.get("reasoning_content"):
        extra["reasoning_content"] = _NO_REASONING
    if "signature" in needs and calls and "extra_content" not in calls[0].extra:
        calls[0] = replace(calls[0], extra={**calls[0].extra, "extra_content": _NO_SIGNATURE})
    if SHORT_IDS in needs:  # Mistral takes nine letters or digits, and OpenAI forty
        calls, answered = [replace(call, id=_short(call.id)) for call in calls], answered and _short(answered)
    if FUNCTIONS_ONLY in needs:
        calls = list(map(_as_function, calls))
    if (extra, tuple(calls), answered, parts) == (
        message.extra,
        message.tool_calls,
        message.tool_call_id,
        message.parts,
    ):
        return message
    media = tuple(without(part, CACHE_MARKS) for part in message.media) if NO_MARKS in needs else message.media
    return replace(message, extra=extra, tool_calls=tuple(calls), tool_call_id=answered, parts=parts, media=media)


def _as_function(call: ToolCall) -> ToolCall:
    return (
        replace(call, type="function", arguments=json.dumps({"input": call.arguments}))
        if call.type == "custom"
        else call
    )


def _short(id: str) -> str:
    return id if len(id) == 9 and id.isalnum() else digest(id)[:9]
