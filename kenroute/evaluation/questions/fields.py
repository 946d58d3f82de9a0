"""A row's fields as a file holds them: names in one spelling, and numbers as they were written."""

import json
import re
from collections.abc import Iterable
from typing import Any

from kenroute.errors import InputError

QUESTION_KEYS = ("question", "query", "prompt")
ANSWER_KEYS = (
    *("answers", "answer", "gold_answers", "gold_answer", "gold", "ground_truth", "expected_answer"),
    *("correct_answers", "correct_answer", "reference_answer", "expected_output"),
)
UNIQUE_KEYS = (*QUESTION_KEYS, "answer", "answers")  # given twice, either could be meant
PLURALS = {"questions": "question", "queries": "query", "prompts": "prompt"}
Record = tuple[int, dict[str, Any] | str]  # a line number, and the row's fields or why it cannot be read


class Number(str):
    """A JSON number as it was written, so that a gold answer of 1.10 is not read as 1.1."""


class Object(dict):
    """Remembers repeated keys, which JSON would resolve silently."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs if len(pairs) > len(self) else self.items()


def loads(text: str) -> Any:
    return json.loads(text, parse_int=Number, parse_float=Number, strict=False, object_pairs_hook=Object)


def field_name(key: str) -> str:
    key = key.replace("\ufeff", "").strip()
    if key.lower().startswith("outcomes."):  # a model's name follows, which keeps its spelling
        return "outcomes." + key.partition(".")[2]
    name = re.sub(r"[\s-]+", "_", key.lower())
    return PLURALS.get(name, name)


def named(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any] | str:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = field_name(key)
        if name in UNIQUE_KEYS and fields.get(name, value) != value:
            return f"'{name}' is given twice with different values; keep one"
        fields[name] = value
    return fields


def is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def structured(value: Any, name: str) -> Any:
    """A list or an object. In a table it is JSON inside a cell."""
    if not isinstance(value, str):
        return value
    try:
        return loads(value) if value.strip() else None
    except ValueError:
        raise InputError(f"'{name}' is text that is not JSON; give a JSON list or object") from None


def plain(value: Any) -> Any:
    """With real numbers again, and ordinary dicts."""
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 100 else float(value)  # int() refuses thousands of digits
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value
