"""Tool calls that a model wrote as text, since its server did not read them for it."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from kenroute.records import Json, ToolCall, as_text, parsed

MARKS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")
_LONGEST = max(map(len, MARKS))
_MARK = re.compile("|".join(map(re.escape, MARKS)))
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.S)  # Qwen's form
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_WRAPPING = re.compile(rf"{_MARK.pattern}|</tool_call>|```(?:json)?")
_BARE = re.compile(r'\s*(?:```(?:json)?\s*)?\[?\s*\{\s*"(?:name|type|function|arguments|parameters)"')


def start_of_calls(text: str) -> int | None:
    """Where they begin. A mark counts only outside code, where a reply may well be explaining it."""
    if _BARE.match(text):
        return 0
    marks = (found.start() for found in _MARK.finditer(text))
    return next((at for at in marks if text.count("`", 0, at) % 2 == 0), None)


def sure_length(text: str) -> int:
    """How much of a reply that is still arriving cannot be part of a call."""
    if (start := start_of_calls(text)) is not None:
        return start
    if len(text) < 40 and re.fullmatch(r'\s*(`{0,3}|```j?s?o?n?\s*)\[?\s*(\{\s*("\w*)?)?', text):
        return 0
    last = max(text.rfind("<", -_LONGEST), text.rfind("[", -_LONGEST))
    return last if last >= 0 and any(mark.startswith(text[last:]) for mark in MARKS) else len(text)


def written_calls(text: str, tools: Sequence[Json]) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the calls, and those. Unless all of them can be read, the text stays as it is."""
    if (start := start_of_calls(text)) is None:
        return text, ()
    offered = {
        tool[kind].get("name"): tool[kind]
        for tool in tools
        if isinstance(tool.get(kind := str(tool.get("type"))), dict)
    }
    found = _in_xml(text[start:], offered) or _in_json(text[start:])
    if not found or (not _MARK.search(text) and any(name not in offered for name, _ in found)):
        return text, ()
    calls = (ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, as_text(arguments)) for name, arguments in found)
    return text[:start].rstrip(), tuple(calls)


def holds_a_mark(text: str) -> bool:
    start = start_of_calls(text)
    return start is not None and bool(_MARK.match(text, start))


def _in_xml(text: str, offered: Json) -> list[tuple[str, Any]]:
    found = []
    for name, body in _FUNCTION.findall(text) if text.count("<function=") == text.count("</function>") else ():
        schemas = (offered.get(name, {}).get("parameters") or {}).get("properties") or {}
        arguments = {key: _typed(value, schemas.get(key)) for key, value in _PARAMETER.findall(body)}
        found.append((name, arguments or parsed(body) or {}))
    return found


def _typed(text: str, schema: Any) -> Any:
    is_text = isinstance(schema, dict) and schema.get("type") == "string"
    return text if is_text or parsed(text) is None else parsed(text)


def _in_json(text: str) -> list[tuple[str, Any]]:
    found, at = [], 0
    while at < len(text):
        if wrapping := _WRAPPING.match(text, at):
            at = wrapping.end()
        elif text[at].isspace():
            at += 1
        else:
            try:
                value, at = json.JSONDecoder().raw_decode(text, at)
            except (ValueError, RecursionError):
                return []
            for call in value if isinstance(value, list) else [value]:
                match call.get("function", call) if isinstance(call, dict) else None:
                    case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
                        found.append((name, arguments))
                    case _:
                        return []
    return found
