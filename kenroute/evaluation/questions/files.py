"""Reading a question file of any supported kind as numbered records."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import PLURALS, QUESTION_KEYS, Object, Record, field_name, loads, named
from kenroute.evaluation.questions.tables import has_header, table_records
from kenroute.textfiles import read_text

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")


def read_records(path: Path) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path} is a {suffix} file; save it as CSV or JSONL")
    text = read_text(path, MAX_BYTES)
    if suffix in (".csv", ".tsv"):
        records = table_records(text, path)
    elif suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        records = _json_records(text, path)
    elif has_header(text):  # such as a spreadsheet's "Unicode text"
        records = table_records(text, path)
    else:
        records = ((number, {"question": line}) for number, line in _lines(text))
    rows = list(islice(records, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; split it")
    return rows


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines end at \\n alone: U+2028 is legal inside a JSON string."""
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().strip("\ufeff\x1a"):
            yield number, line


def _json_records(text: str, path: Path) -> Iterator[Record]:
    try:
        whole = loads(text)
    except (ValueError, RecursionError) as error:
        # One JSON value spread over many lines has no rows that could fail alone.
        opening = [line for _, line in islice(_lines(text), 3)]
        array = path.suffix.lower() == ".json" and any(line.startswith("[") for line in opening)
        if array or "[" in opening or opening[:1] == ["{"]:
            raise InputError(f"{path} is not valid JSON: {error}. Fix it, or put one object on each line") from None
        return ((number, _line_fields(line)) for number, line in _lines(text))
    return enumerate(map(_fields, _items(whole, path)), 1)


def _items(whole: Any, path: Path) -> list[Any]:
    """The rows of a file that is one JSON value: a list of them, an object around such a list, or a single row."""
    if isinstance(whole, Object):
        lists = [key for key, value in whole.items() if isinstance(value, list) and value]
        is_row = any(field_name(key) in (*QUESTION_KEYS, "messages") and key.lower() not in PLURALS for key in whole)
        if is_row or not lists:
            return [whole]
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists ({', '.join(lists)}); keep only the list of questions")
        whole = whole[lists[0]]
    return whole if isinstance(whole, list) and not _is_conversation(whole) else [whole]


def _line_fields(line: str) -> dict[str, Any] | str:
    try:
        return _fields(loads(line))
    except json.JSONDecodeError as error:
        return f"the row is not valid JSON ({error.msg}, column {error.colno}); put one object on each line"
    except RecursionError:
        return "the row is nested too deeply; put one flat object on each line"


def _fields(value: Any) -> dict[str, Any] | str:
    if isinstance(value, Object):
        return named(value.pairs)
    if isinstance(value, str):
        return {"question": value}
    if _is_conversation(value):
        return {"messages": value}
    return 'the row is not an object; write it as {"question": "..."}'


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "role" in item and "content" in item for item in value)
