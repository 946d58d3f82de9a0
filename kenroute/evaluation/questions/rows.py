"""Question files: each row's query, gold answers and logged outcomes."""

import ast
import json
import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import QUESTION_KEYS, is_given, loads, plain, structured
from kenroute.evaluation.questions.files import read_records
from kenroute.queries import parse_query
from kenroute.textfiles import whole

_ANSWER_KEYS = ("answers", "answer", "gold_answers", "gold_answer", "gold", "ground_truth", "expected_answer")
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
_NO_QUESTION = "the row has no question; give it under question, query, prompt or messages"


@dataclass(frozen=True)
class LoggedOutcome:
    """What a route is already known to have done on a question."""

    correct: bool | None = None
    answer: str | None = None
    cost: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None  # this and the next are among the input tokens
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None  # among the output tokens
    mean_logprob: float | None = None
    finish_reason: str | None = None
    tool_calls: list[dict[str, str]] | None = None  # each with name and arguments


@dataclass(frozen=True)
class Row:
    """`error` says why the row cannot be used; it keeps its place so that results stay in step with the file."""

    id: str  # the file's own, or else the row's place among the rows, from 1
    query: str | list[dict[str, Any]]
    answers: tuple[str, ...] = ()
    set: str = ""
    outcomes: Mapping[str, LoggedOutcome] = field(default_factory=dict)
    documents: list[Any] | None = None
    line: int = 0  # in a JSON array, the item's number
    error: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # tools, tool_choice and response_format, as logged


def read_rows(path: Path) -> list[Row]:
    """Read JSONL, JSON, CSV, TSV or one question a line. Trouble with the file as a whole raises InputError."""
    path = Path(path)
    records = read_records(path)
    readable = [fields for _, fields in records if isinstance(fields, dict)]
    log_versions = {str(fields["kenroute_log"]) for fields in readable if "kenroute_log" in fields}
    if newer := log_versions - {"1"}:
        raise InputError(
            f"{path} is a decision log of version {max(newer)}, and this release reads 1; upgrade kenroute"
        )
    rows = [_row(str(place), line, fields) for place, (line, fields) in enumerate(records, 1)]
    if not rows:
        raise InputError(f"{path} has no questions; add some")
    if all(row.error == f"line {row.line}: {_NO_QUESTION}" for row in rows):
        if log_versions:
            raise InputError(
                f"{path} is a decision log without the queries; set operations.log_text: true to keep them"
            )
        found = ", ".join(list(records[0][1])[:12]) or "none"
        raise InputError(f"{path} has no field named question, query, prompt or messages (found: {found}); rename one")
    return rows


def _row(place: str, line: int, fields: dict[str, Any] | str) -> Row:
    if isinstance(fields, str):
        return Row(place, "", line=line, error=f"line {line}: {fields}")
    name, group = _label(fields.get("id")) or place, _label(fields.get("set"))
    try:
        query, documents = _query(fields), plain(structured(fields.get("documents"), "documents"))
        parse_query(query, documents)
        return Row(
            name,
            query,
            _answers(fields),
            group,
            _outcomes(structured(fields.get("outcomes"), "outcomes")),
            documents,
            line,
        )
    except (InputError, RecursionError) as error:
        why = error if isinstance(error, InputError) else "the row is nested too deeply; flatten it"
        return Row(name, "", set=group, line=line, error=f"line {line}: {why}")


def _label(value: Any) -> str:
    return unicodedata.normalize("NFC", whole(str(value))).strip() if isinstance(value, str) else ""


def _query(fields: Mapping[str, Any]) -> str | list[dict[str, Any]]:
    if is_given(fields.get("messages")):
        messages = plain(structured(fields.get("messages"), "messages"))
        if not isinstance(messages, list):
            raise InputError("'messages' must be a list of chat messages")
        return messages
    present = [key for key in QUESTION_KEYS if key in fields]
    if not present:
        raise InputError("the query is empty; give a question" if "messages" in fields else _NO_QUESTION)
    given = [key for key in present if is_given(fields[key])]
    if not given:
        return ""
    if other := next((key for key in given if fields[key] != fields[given[0]]), None):
        raise InputError(f"'{given[0]}' and '{other}' differ, and either could be the question; keep one")
    query = fields[given[0]]
    return whole(str(query)).strip() if isinstance(query, str) else plain(query)


def _answers(fields: Mapping[str, Any]) -> tuple[str, ...]:
    golds: list[str] = []
    for key in _ANSWER_KEYS:
        value = fields.get(key)
        if isinstance(value, str):
            value = _listed(value.strip(), plural=key.endswith("s"))
        elif isinstance(value, dict):  # as SQuAD and TriviaQA lay them out
            if not {"text", "value", "aliases"} & set(value):
                raise InputError(f"'{key}' is an object; give a string or a list of strings")
            parts = (value.get(name) for name in ("text", "value", "aliases"))
            value = [item for part in parts for item in (part if isinstance(part, list) else [part])]
        for gold in value if isinstance(value, list) else [value]:
            gold = gold.get("text", gold) if isinstance(gold, dict) else gold
            if isinstance(gold, list | dict):
                raise InputError(f"'{key}' is nested; give a string or a list of strings")
            if is_given(gold) and gold == gold:  # pandas writes a missing value as a bare NaN
                golds.append(json.dumps(gold) if isinstance(gold, bool) else whole(str(gold)).strip())
    return tuple(dict.fromkeys(golds))


def _listed(text: str, *, plural: bool) -> list[Any]:
    """A cell may hold a list as JSON or pandas writes it. Under `answer`, [0, 1] is more likely an interval."""
    if text.startswith("[") and text.endswith("]") and len(text) < 100_000:
        for parse in (loads, ast.literal_eval):
            try:
                items = parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(items, list) and (plural or (items and all(type(item) is str for item in items))):
                return items
    return [text]


def _outcomes(raw: Any) -> dict[str, LoggedOutcome]:
    if raw is None:
        return {}
    if not isinstance(raw, dict):
        raise InputError('outcomes maps route names to results, such as {"strong": {"correct": true}}')
    return {route: _outcome(route, logged) for route, logged in raw.items() if logged is not None}


def _outcome(route: str, logged: Any) -> LoggedOutcome:
    logged = logged if isinstance(logged, dict) else {"correct": logged}
    correct, answer = logged.get("correct"), logged.get("answer")
    if correct is not None and (correct := _TRUTH.get(str(correct).strip().lower())) is None:
        raise InputError(f"outcomes.{route}.correct is {str(logged['correct'])[:40]!r}; give true or false")
    if answer is not None and not isinstance(answer, str):
        raise InputError(f"outcomes.{route}.answer must be text")
    if correct is None and answer is None:
        raise InputError(f"outcomes.{route} has neither 'correct' nor 'answer'; give one")
    counts: dict[str, Any] = {k: round(_amount(route, k, logged[k])) for k in _COUNTS if logged.get(k) is not None}
    return LoggedOutcome(
        correct,
        None if answer is None else whole(str(answer)),
        None if logged.get("cost") is None else _amount(route, "cost", logged["cost"]),
        **counts,
    )


def _amount(route: str, key: str, value: Any) -> float:
    try:
        if isinstance(value, str) and 0 <= float(value) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise InputError(f"outcomes.{route}.{key} is {str(value)[:40]!r}; give a number, 0 or more")
