"""Question files: each row's query, gold answers and logged outcomes."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.conversations import in_common, repeated_size
from kenroute.evaluation.sources.questions.outcomes import UNNAMED, LoggedOutcome, logged_outcomes, tool_calls
from kenroute.evaluation.sources.reading.fields import (
    ANSWER_KEYS,
    CONVERSATION_KEYS,
    QUESTION_KEYS,
    is_given,
    loads,
    moment,
    plain,
    printed,
    structured,
)
from kenroute.evaluation.sources.reading.files import records
from kenroute.messages.queries import Settings, parse_query
from kenroute.records import Json, distinct
from kenroute.textfiles import check_size, whole

MAX_BYTES = 200_000_000  # without the messages that a row repeats from the one before it
MAX_FILE_BYTES = 4_000_000_000
MAX_ROWS = 1_000_000
SETTINGS = ("tools", "tool_choice", "response_format")  # those that decide what a right answer is
_NO_QUESTION = "the row has no question; give it under question, query, prompt or messages"
_NO_QUERIES = "it is a decision log without the queries; set operations.log_text: true to keep them"
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_PARTS = ("text", "value", "aliases")  # as SQuAD and TriviaQA lay them out


@dataclass(frozen=True)
class Row:
    """`error` says why the row cannot be used; it keeps its place so that results stay in step with the file."""

    id: str  # the file's own, or else the row's place among the rows, from 1
    query: str | list[Json]
    answers: tuple[str, ...] = ()
    set: str = ""
    outcomes: Mapping[str, LoggedOutcome] = field(default_factory=dict)
    documents: list[Any] | None = None
    line: int = 0  # in a JSON array, the item's number
    error: str | None = None
    settings: Json = field(default_factory=dict)  # of the request, as logged
    conversation: str = ""
    time: float | None = None  # in seconds


def read_rows(path: Path) -> list[Row]:
    """Read JSONL, JSON, CSV, TSV, Excel or a question a line. Trouble with the file as a whole raises InputError."""
    path = Path(path)
    rows: list[Row] = []
    first: Json | str = {}
    repeated = 0

    def advance(done: int, characters: int) -> None:
        check_size(path, max(characters, path.stat().st_size), MAX_FILE_BYTES)
        check_size(path, characters - repeated, MAX_BYTES)

    for place, (line, fields) in enumerate(records(path, advance=advance), 1):
        if place > MAX_ROWS:
            raise InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; split it")
        if isinstance(fields, dict) and "kenroute_log" in fields and fields.get("kind") in ("feedback", "bill"):
            continue
        row = parse_row(str(place), line, fields)
        if not rows:
            first = fields
        elif isinstance(row.query, list) and isinstance(earlier := rows[-1].query, list):
            count = in_common(row.query, earlier)
            row.query[:count] = earlier[:count]
            repeated += repeated_size(earlier, count)
        rows.append(row)
    if not rows:
        raise InputError(f"{path} has no questions; add some")
    if all(row.error == f"line {row.line}: {_NO_QUESTION}" for row in rows):
        names = ", ".join(list(first)[:12]) or "none"
        raise InputError(f"{path} has no field named question, query, prompt or messages (found: {names}); rename one")
    if all(row.error for row in rows) and "kenroute_log" in first:
        raise InputError(f"{path}, {rows[0].error}")
    return rows


def parse_row(place: str, line: int, fields: Json | str) -> Row:
    if isinstance(fields, str):
        return Row(place, "", line=line, error=f"line {line}: {fields}")
    name, group = _label(fields.get("id")) or place, _label(fields.get("set"))
    try:
        if "kenroute_log" in fields:
            _check_decision(fields)
        query, documents = _query(fields), plain(structured(fields.get("documents"), "documents"))
        # Alone beside a question, `system` may as well name a product.
        if system := fields.get("system_prompt") or (is_given(fields.get("messages")) and fields.get("system")):
            turns = [{"role": "user", "content": query}] if isinstance(query, str) else query
            query = query and [{"role": "system", "content": plain(system)}, *turns]
        settings = settings_in(fields)
        last = parse_query(query, documents, **settings).messages[-1]
        answers, outcomes = gold_answers(fields), logged_outcomes(fields)
        if "kenroute_log" in fields:
            outcomes = _with_models(outcomes, fields)
        # As in a fine-tuning file, this is the reply. Beside outcomes, it is the opening that the models were given.
        if last.role == "assistant" and not set(outcomes) - {UNNAMED}:
            is_empty = not (last.text or last.tool_calls)
            if last.media or (is_empty and any(last.extra.values())):
                raise InputError("the closing reply is not under content or tool_calls; write it in OpenAI's form")
            query, model = query[:-1], _label(fields.get("model")) or UNNAMED
            calls = tool_calls(last.to_openai().get("tool_calls"))
            outcomes[model] = LoggedOutcome(answer=last.text, tool_calls=calls)
            if model == UNNAMED and not answers and last.text.strip():
                answers = (last.text.strip(),)
        conversation = next(filter(None, (_label(fields.get(key)) for key in CONVERSATION_KEYS)), "")
        time = moment(fields.get("time") or fields.get("timestamp"))
        return Row(name, query, answers, group, outcomes, documents, line, None, settings, conversation, time)
    except (InputError, RecursionError) as error:
        why = error if isinstance(error, InputError) else "the row is nested too deeply; flatten it"
        return Row(name, "", set=group, line=line, error=f"line {line}: {why}")


def settings_in(fields: Json) -> Json:
    """Those under `settings`, and those that have a field of their own."""
    others = plain(structured(fields.get("settings"), "settings")) or {}
    if not isinstance(others, dict):
        raise InputError('settings must be an object, such as {"temperature": 0}')
    if "kenroute_log" in fields:  # in another file, `temperature` may be the weather
        others = {key: plain(fields[key]) for key in Settings.__dataclass_fields__ if key in fields}
    return {key: _setting(fields[key], key) for key in SETTINGS if is_given(fields.get(key))} | others


def _check_decision(fields: Json) -> None:
    if (version := str(fields["kenroute_log"])) != "1":
        raise InputError(f"it is a decision log of version {version}, and this release reads 1; upgrade kenroute")
    if "messages" not in fields:
        raise InputError(_NO_QUERIES)


def _with_models(outcomes: dict[str, LoggedOutcome], decision: Json) -> dict[str, LoggedOutcome]:
    """An older decision log names the model only beside the route that it served, audited or shadowed."""
    answered = [one for one in (decision, *decision.values()) if isinstance(one, Mapping)]
    models = {_label(one.get("route")): _label(one.get("model")) or None for one in answered}
    return {route: replace(logged, model=logged.model or models.get(route)) for route, logged in outcomes.items()}


def _setting(value: Any, name: str) -> Any:
    if name == "tool_choice" and isinstance(value, str) and not value.lstrip().startswith("{"):
        return value.strip()
    return plain(structured(value, name))


def _label(value: Any) -> str:
    return unicodedata.normalize("NFC", whole(str(value))).strip() if isinstance(value, str) else ""


def _query(fields: Json) -> str | list[Json]:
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
    if isinstance(query, str) and _MESSAGES.match(query):  # a conversation inside a cell
        query = structured(query, given[0])
    return whole(str(query)).strip() if isinstance(query, str) else plain(query)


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
