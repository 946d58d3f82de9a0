"""Constrained decoding: a grammar from the request's tools and schema, and the tokens that it allows next."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from kenroute.errors import Unsupported
from kenroute.messages.queries import Settings
from kenroute.models.chat.tools import CLOSING, OPENING, must_call, offered, reply_schema
from kenroute.records import Json

_MAX_CALLS = 8  # in one reply; a small model can repeat a call for ever
# One line, since free whitespace is another way never to finish.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Rules that no grammar can hold, such as uniqueItems, are left to the route loop's check of the finished draft.
_LENIENT = {"lenient": True, "coerce_one_of": True}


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
