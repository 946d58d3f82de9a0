"""Question files: each row's query, gold answers and logged outcomes."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import QUESTION_KEYS, is_given, plain, structured
from kenroute.evaluation.questions.files import read_records
from kenroute.evaluation.questions.golds import gold_answers
from kenroute.evaluation.questions.outcomes import UNNAMED, logged_outcomes, tool_calls
from kenroute.evaluation.questions.outcomes import LoggedOutcome as LoggedOutcome
from kenroute.queries import parse_query
from kenroute.textfiles import whole

SETTINGS = ("tools", "tool_choice", "response_format")  # those that decide what a right answer is
_NO_QUESTION = "the row has no question; give it under question, query, prompt or messages"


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
    """Read JSONL, JSON, CSV, TSV, Excel or a question a line. Trouble with the file as a whole raises InputError."""
    path = Path(path)
    records = read_records(path)
    readable = [fields for _, fields in records if isinstance(fields, dict)]
    log_versions = {str(fields["kenroute_log"]) for fields in readable if "kenroute_log" in fields}
    if newer := log_versions - {"1"}:
        raise InputError(
            f"{path} is a decision log of version {max(newer)}, and this release reads 1; upgrade kenroute"
        )
    rows = [parse_row(str(place), line, fields) for place, (line, fields) in enumerate(records, 1)]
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


def parse_row(place: str, line: int, fields: dict[str, Any] | str) -> Row:
    if isinstance(fields, str):
        return Row(place, "", line=line, error=f"line {line}: {fields}")
    name, group = _label(fields.get("id")) or place, _label(fields.get("set"))
    try:
        query, documents = _query(fields), plain(structured(fields.get("documents"), "documents"))
        settings = {key: _setting(fields[key], key) for key in SETTINGS if is_given(fields.get(key))}
        last = parse_query(query, documents, **settings).messages[-1]
        answers, outcomes = gold_answers(fields), logged_outcomes(fields)
        # As in a fine-tuning file, this is the reply. Beside outcomes, it is the opening that the models were given.
        if last.role == "assistant" and not set(outcomes) - {UNNAMED}:
            query, model = query[:-1], _label(fields.get("model")) or UNNAMED
            calls = tool_calls(last.to_openai().get("tool_calls"))
            outcomes[model] = LoggedOutcome(answer=last.text, tool_calls=calls)
            if model == UNNAMED and not answers and last.text.strip():
                answers = (last.text.strip(),)
        return Row(name, query, answers, group, outcomes, documents, line, settings=settings)
    except (InputError, RecursionError) as error:
        why = error if isinstance(error, InputError) else "the row is nested too deeply; flatten it"
        return Row(name, "", set=group, line=line, error=f"line {line}: {why}")


def _setting(value: Any, name: str) -> Any:
    if name == "tool_choice" and isinstance(value, str) and not value.lstrip().startswith("{"):
        return value.strip()
    return plain(structured(value, name))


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
