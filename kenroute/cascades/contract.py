"""Whether a draft is in the form that the request asked for. No model is needed to tell."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kenroute.concurrency import in_thread
from kenroute.messages.queries import Settings
from kenroute.messages.written_calls import holds_a_mark
from kenroute.records import ToolCall

EMPTY = "the answer is empty"


def broken(settings: Settings, text: str, tool_calls: Sequence[ToolCall], finish_reason: str = "stop") -> str | None:
    """How the draft breaks the request's contract, or None if it keeps it."""
    if not text.strip() and not tool_calls:
        fault: str | None = EMPTY
    elif finish_reason == "content_filter" and not tool_calls:
        return None  # a refusal is an answer, in whatever form was asked for
    elif not tool_calls and settings.tools and settings.tool_choice != "none" and holds_a_mark(text):
        fault = "it writes a tool call as text, which cannot be read"
    else:
        fault = _in_calls(settings, tool_calls) or (None if tool_calls else _in_json(settings.response_format, text))
    if finish_reason == "length" and (fault or tool_calls):
        return f"{fault or 'its tool calls are not whole'}, since it reached max_tokens"
    return fault


async def abroken(settings: Settings, text: str, tool_calls: Sequence[ToolCall], finish_reason: str) -> str | None:
    """For the event loop, which no caller's schema may hold up."""
    if tool_calls or settings.response_format:
        return await in_thread(broken, settings, text, tool_calls, finish_reason)
    return broken(settings, text, tool_calls, finish_reason)


def _in_calls(settings: Settings, calls: Sequence[ToolCall]) -> str | None:
    allowed, is_required = _choice(settings.tool_choice)
    if not (calls or is_required):
        return None
    groups = (tool["tools"] if isinstance(tool.get("tools"), list) else [tool] for tool in settings.tools)  # namespaces
    offered = {_definition(tool).get("name"): _definition(tool) for tools in groups for tool in tools}
    if not calls:
        # A provider runs its own tools, such as a search, and shows no call for them.
        return "it calls no tool, and tool_choice requires one" if offered and all(offered) else None
    if len(calls) > 1 and settings.parallel_tool_calls is False:
        return f"it makes {len(calls)} tool calls, and parallel_tool_calls is false"
    for call in calls:
        name = call.name[:80]
        if call.name not in offered:
            return f"it calls '{name}', a tool that was not offered" if name else "it makes a tool call with no name"
        if allowed is not None and call.name not in allowed:
            return f"it calls '{name}', which tool_choice does not allow"
        if call.type == "function" and (fault := _misfit(call.arguments, offered[call.name].get("parameters"), True)):
            return f"the input to '{name}' {fault}"
    return None


def _definition(tool: Any) -> Mapping[str, Any]:
    inner = tool.get("function") or tool.get("custom") or tool if isinstance(tool, (dict, Mapping)) else None
    return inner if isinstance(inner, (dict, Mapping)) and isinstance(inner.get("name"), str) else {}


def _choice(choice: Any) -> tuple[list[Any] | None, bool]:
    """The names that may be called, or None for all, and whether one must be."""
    if not isinstance(choice, Mapping):
        return [] if choice == "none" else None, choice in ("required", "any")
    some = choice.get("allowed_tools", choice)
    if isinstance(some, Mapping) and isinstance(some.get("tools"), list):
        return [_definition(tool).get("name") for tool in some["tools"]], some.get("mode") == "required"
    name = _definition(choice).get("name")
    return [name] if name else None, bool(name)


def _in_json(form: Mapping[str, Any] | None, text: str) -> str | None:
    if not form or form.get("type") not in ("json_object", "json_schema"):
        return None
    inner = form.get("json_schema")
    schema = (inner if isinstance(inner, Mapping) else form).get("schema")
    fault = _misfit(text, schema, form["type"] == "json_object" and not schema)
    return fault and f"the answer {fault}"


def _misfit(text: str, schema: object, must_be_object: bool) -> str | None:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, which are not JSON
    except (ValueError, RecursionError):
        return "is not valid JSON"
    if must_be_object and not isinstance(value, dict):
        return "is not a JSON object"
    if not schema or not isinstance(schema, Mapping):
        return None
    from kenroute.cascades.schemas import broken_rule  # its libraries take a moment to import

    try:
        place = broken_rule(value, schema)
    except TimeoutError:
        return "could not be checked in time; simplify its schema or the patterns in it"
    # The place and the rule, never the value: a rejected draft must not reach the caller.
    return None if place is None else f"does not fit its schema (at {place[:120]})"
