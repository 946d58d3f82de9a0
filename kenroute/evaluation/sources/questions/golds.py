"""A row's gold answers, however its file or cell lays them out."""

import json
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.reading.fields import ANSWER_KEYS, is_given, loads, printed
from kenroute.records import Json, distinct
from kenroute.textfiles import whole

_PARTS = ("text", "value", "aliases")  # as SQuAD and TriviaQA lay them out


def gold_answers(fields: Json) -> tuple[str, ...]:
    golds: list[str] = []
    # Beside a field such as ground_truth, `answer` is what some model said, as in Ragas's files.
    has_reference = not fields.keys().isdisjoint(set(ANSWER_KEYS) - {"answer", "answers"})
    for key in ANSWER_KEYS:
        if key == "answer" and has_reference:
            continue
        value = fields.get(key)
        if isinstance(value, str):
            value = _cell(value.strip(), key)
        if isinstance(value, dict):
            if not _is_layout(value):
                raise InputError(f"'{key}' is an object; give a string or a list of strings")
            parts = (value.get(name) for name in _PARTS)
            value = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        for gold in value if isinstance(value, list) else [value]:
            gold = gold.get("text", gold) if isinstance(gold, dict) else gold
            if isinstance(gold, list | dict):
                raise InputError(f"'{key}' is nested; give a string or a list of strings")
            if gold is ...:
                raise InputError(f"'{key}' is a list that was printed with '...'; write it in full, as JSON")
            if is_given(gold) and gold == gold:  # pandas writes a missing value as a bare NaN
                golds.append(json.dumps(gold) if isinstance(gold, bool) else whole(str(gold)).strip())
    return distinct(golds)


def _cell(text: str, key: str) -> Any:
    """A cell may hold a list or an object, as JSON, Python or numpy print it. Any other cell is one answer."""
    if text[:1] + text[-1:] not in ("[]", "{}") or len(text) > 100_000:
        return text
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        value = printed(text)
    if _is_layout(value):
        return value
    if not isinstance(value, list):
        return text
    # Under `answer`, [0, 1] is more likely an interval than two answers.
    is_listed = key.endswith("s") or (value and all(type(item) is str or _is_layout(item) for item in value))
    return value if is_listed else text


def _is_layout(value: Any) -> bool:
    return isinstance(value, dict) and any(name in value for name in _PARTS)
