"""A row's fields as a file holds them: names in one spelling, and numbers as they were written."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from kenroute.errors import InputError
from kenroute.records import Json

QUESTION_KEYS = ("question", "query", "prompt")
ANSWER_KEYS = (
    *("answers", "answer", "gold_answers", "gold_answer", "gold", "ground_truth", "expected_answer"),
    *("correct_answers", "correct_answer", "reference_answer", "expected_output"),
)
CONVERSATION_KEYS = ("conversation_id", "session_id", "thread_id")
UNIQUE_KEYS = (*QUESTION_KEYS, "answer", "answers")  # given twice, either could be meant
PLURALS = {"questions": "question", "queries": "query", "prompts": "prompt"}
Numbered = tuple[int, Json | str]  # a line number, and the record's fields or why it cannot be read
IsLog = Callable[[Json], bool]
_MAX_PRINTED = 400_000  # characters; Python's parser takes hundreds of bytes for each
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
_NUMPY = re.compile(rf"({_STRING}|[\d}}](?=\s))(\s+(?=['\"{{\d-]))?|\barray(?=\()|,\s*dtype=[^)]*")


class Numeral(str):
    """A JSON number as it was written, so that a gold answer of 1.10 is not read as 1.1."""


class Object(dict):
    """Remembers repeated keys, which JSON would resolve silently."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs if len(pairs) > len(self) else self.items()


loads = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, strict=False, object_pairs_hook=Object).decode


def printed(text: str) -> Any:
    """A list or an object as Python or numpy print it, which is how pandas fills a cell. None if it is not one."""
    if len(text) > _MAX_PRINTED or text[:1] + text[-1:] not in ("[]", "{}"):
        return None
    # numpy prints no commas, and Python would join ['a' 'b'] into one string.
    source = _NUMPY.sub(lambda match: (match[1] or "") + ("," if match[2] else ""), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    key = key.replace("\ufeff", "").strip()
    if key.lower().startswith("outcomes."):  # a model's name follows, which keeps its spelling
        return "outcomes." + key.partition(".")[2]
    name = re.sub(r"[\s-]+", "_", key.lower())
    return PLURALS.get(name, name)


def named(pairs: Iterable[tuple[str, Any]]) -> Json | str:
    fields: Json = {}
    for key, value in pairs:
        name = field_name(key)
        if name in UNIQUE_KEYS and fields.get(name, value) != value:
            return f"'{name}' is given twice with different values; keep one"
        fields[name] = value
    return fields


def names_question(keys: Iterable[str]) -> bool:
    return any(field_name(key) in (*QUESTION_KEYS, "messages") for key in keys)


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "role" in item and "content" in item for item in value)


def is_given(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [])


def structured(value: Any, name: str) -> Any:
    """A list or an object. In a table it is JSON inside a cell, or printed by pandas."""
    if not isinstance(value, str):
        return value
    try:
        return loads(value) if value.strip() else None
    except ValueError:
        if isinstance(found := printed(value.strip()), list | dict):
            return found
        raise InputError(f"'{name}' is text that is not JSON; give a JSON list or object") from None


def plain(value: Any) -> Any:
    """With real numbers again, and ordinary dicts."""
    if isinstance(value, Numeral):
        return json.loads(value) if len(value) < 100 else float(value)  # int() refuses thousands of digits
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def moment(value: Any) -> float | None:
    """In seconds, from an ISO date or a count of seconds, milliseconds or nanoseconds. None if it is neither."""
    with suppress(TypeError, ValueError, OverflowError):
        count = float(value)
        return next((count / unit for unit in (1, 1e3, 1e6, 1e9) if 0 <= count / unit < 1e11), None)
    with suppress(TypeError, ValueError, OverflowError):
        time = datetime.fromisoformat(value)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None
