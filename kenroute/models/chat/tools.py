"""Tools and JSON for a local model: in its prompt, as the grammar that it is held to, and in its reply.

A call is written as <tool_call>{"name": ..., "arguments": ...}</tool_call>, the form that most open models learn.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kenroute.errors import Unsupported
from kenroute.messages.queries import Message, Settings, Turns, leading_system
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
_MAX_CALLS = 8  # in one reply; a small model can repeat a call for ever
# One line, since free whitespace is another way never to finish.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Rules that no grammar can hold, such as uniqueItems, are left to the route loop's check of the finished draft.
_LENIENT = {"lenient": True, "coerce_one_of": True}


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


def instructed(messages: Sequence[Message], settings: Settings, *, list_tools: bool) -> Turns:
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
    at = len(leading_system(messages))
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


def grammar_for(settings: Settings, tag_tokens: Mapping[str, int]) -> str | None:
    """In llguidance's Lark syntax. `tag_tokens` has the tags that are one token, which no string would match."""
    tools, schema = offered(settings), reply_schema(settings)
    if not tools:
        return _checked(f"start: {_json_rule(schema)}") if schema else None

    def tag(text: str) -> str:
        return f'("{text}" | <[{tag_tokens[text]}]>)' if text in tag_tokens else f'"{text}"'

    calls = "call"
    is_named = isinstance(settings.tool_choice, Mapping) and "function" in settings.tool_choice
    if not is_named and settings.parallel_tool_calls is not False:
        calls += f' ("\\n" opening call){{0,{_MAX_CALLS - 1}}}'
    rules = [f"opening: {tag(OPENING)}", f'call: "\\n"? function "\\n"? {tag(CLOSING)}']
    if must_call(settings):
        rules.append(f"start: opening {calls}")
    elif schema:
        rules += [f"start: reply | opening {calls}", f"reply: {_json_rule(schema)}"]
    else:
        after_text = f"spelled | TEXT <[{tag_tokens[OPENING]}]>" if OPENING in tag_tokens else "spelled"
        rules += [f"start: TEXT | ({after_text}) {calls}", f'spelled[lazy]: TEXT "{OPENING}"', "TEXT: /(.|\\n)*/"]
    rules.append("function: " + " | ".join(f"function{number}" for number in range(len(tools))))
    for number, tool in enumerate(tools):
        function = tool["function"]
        parameters = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
        rules.append(f'function{number}: {json.dumps(head)} arguments{number} "}}"')
        rules.append(f"arguments{number}: {_json_rule(parameters)}")
    return _checked("\n".join(rules))


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps({**_closed(schema), "x-guidance": _LAYOUT | _LENIENT})


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, unless it asks for them. Its replies fit the original."""
    if not isinstance(schema, Mapping) or "allOf" in schema:
        return schema
    closed = dict(schema)
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), Mapping):
            closed[key] = {name: _closed(part) for name, part in schema[key].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if isinstance(schema.get("properties"), Mapping) and set(schema.get("required", ())) <= set(schema["properties"]):
        closed.setdefault("additionalProperties", False)
    return closed


@lru_cache(64)
def _checked(grammar: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise Unsupported(f"a local model cannot follow this schema: {messages[0].splitlines()[0][:300]}")
    return grammar


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """A copy, since signals read the raw logits."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise Unsupported(f"a local model cannot follow this schema: {self._matcher.get_error()[:300]}")
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
