"""Tools and JSON in a local model's prompt, and the calls in its reply.

A call is written as <tool_call>{"name": ..., "arguments": ...}</tool_call>, the form that most open models learn.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kenroute.errors import Unsupported
from kenroute.messages.queries import Message, Settings
from kenroute.records import Json, ToolCall, as_text

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_TOOLS = (
    "You can call these functions:\n{tools}\n\nIf one of them helps with the request, call it in this form:\n"
    + OPENING
    + '\n{{"name": <function-name>, "arguments": <args-json-object>}}\n'
    + CLOSING
)
_FORMATS = {
    "date": "Write a date as YYYY-MM-DD.",
    "time": "Write a time as HH:MM:SSZ, on a 24-hour clock.",
    "date-time": "Write a date and time as YYYY-MM-DDTHH:MM:SSZ, on a 24-hour clock.",
}


def offered(settings: Settings) -> list[Json]:
    """The tools that the model may call in this turn."""
    choice = settings.tool_choice
    if choice == "none" or not settings.tools:
        return []
    if not all(isinstance(tool.get("function"), Mapping) and tool["function"].get("name") for tool in settings.tools):
        raise Unsupported("a local model calls only tools of the form {'type': 'function', 'function': {'name': ...}}")
    if not isinstance(choice, Mapping):
        return list(settings.tools)
    named = choice.get("allowed_tools", {}).get("tools", [choice])
    names = [tool.get("function", {}).get("name") for tool in named]
    chosen = [tool for tool in settings.tools if tool["function"]["name"] in names]
    if not chosen:
        raise Unsupported(f"tool_choice must name one of the tools, and it is {dict(choice)}")
    return chosen


def must_call(settings: Settings) -> bool:
    choice = settings.tool_choice
    if isinstance(choice, Mapping):
        return choice.get("allowed_tools", {}).get("mode") != "auto"
    return choice in ("required", "any")


def reply_schema(settings: Settings) -> Json | None:
    form = settings.response_format
    if not form:
        return None
    if form.get("type") == "json_object":
        return {"type": "object"}
    described = form.get("json_schema")
    if form.get("type") != "json_schema" or not isinstance(described, Mapping):
        raise Unsupported("a local model follows a response_format of json_object, or of json_schema with its schema")
    return described.get("schema") or {"type": "object"}


def instructed(messages: Sequence[Message], settings: Settings, *, list_tools: bool) -> tuple[Message, ...]:
    """The conversation, with its earlier calls as text, and the reply's form told after the system prompt."""
    told = []
    if tools := offered(settings):
        messages = [_as_text(message) for message in messages]
        if list_tools:
            told.append(_TOOLS.format(tools="\n".join(as_text(tool["function"]) for tool in tools)))
    if schema := reply_schema(settings):
        told.append(f"Reply with only JSON, on one line, that fits this schema: {as_text(schema)}")
    # The grammar holds a model to these forms. One that sets out to write "19 May" would be bent into the year 1905.
    schemas = as_text([schema, tools])
    told += [hint for name, hint in _FORMATS.items() if f'"format": "{name}"' in schemas]
    at = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    return (*messages[:at], *(Message("system", text) for text in told), *messages[at:])


def parse_calls(text: str) -> tuple[ToolCall, ...]:
    """The whole calls in a text that the grammar has shaped, and that a token limit may have cut."""
    calls, at = [], 0
    while (at := text.find(OPENING, at)) >= 0:
        try:
            call, at = json.JSONDecoder().raw_decode(text, text.index("{", at))
        except ValueError:
            break
        calls.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", call["name"], as_text(call["arguments"])))
    return tuple(calls)


def _as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.text}\n</tool_response>")
    calls = [
        f'{OPENING}\n{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}\n{CLOSING}'
        for call in message.tool_calls
    ]
    return replace(message, text="\n".join(filter(None, [message.text, *calls])), tool_calls=())
