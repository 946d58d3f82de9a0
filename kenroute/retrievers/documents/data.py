"""Files of rows and records: CSV, JSON and JSONL."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import (
    CELL,
    MAX_FILE_BYTES,
    MAX_TITLE,
    Skip,
    is_header,
    places,
    record,
    table,
)
from kenroute.textfiles import read_text

MAX_JSONL_BYTES = 1_000_000_000
_TEXT_KEYS = ("text", "content", "contents", "page_content", "body")
_NAME_KEYS = ("id", "_id", "title")


def read_csv(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    text = read_text(path, MAX_FILE_BYTES)
    delimiters = "\t" if path.suffix.lower() == ".tsv" else "\t;,|"
    if stated := re.match(r'"?sep=(.)"?\n', text):  # Excel's own line
        text, delimiters = text[stated.end() - 1 :], stated[1]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max(delimiters, key=lambda delimiter: _regularity(text, delimiter))
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    misquoted = []
    while (start := reader.line_num) < len(lines):
        try:
            rows.append(next(reader))
        except csv.Error:  # a stray quote must not swallow the rows after it
            if lines[start].count('"') % 2:
                misquoted.append(len(rows) + 1)
            for line in lines[start : reader.line_num]:
                quote = "\0" if line.count('"') % 2 else '"'
                rows += csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    if misquoted:
        skip(places(source, "row", misquoted), "a quote is not closed, so it was read as text")
    return row_passages({number: [cell.strip() for cell in row] for number, row in enumerate(rows, 1)})


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows this delimiter cuts into the same number of cells, and that number."""
    rows = islice(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True), 50)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def row_passages(numbered: dict[int, list[str]]) -> Iterator[Passage]:
    """A line above the column names, such as "Orders of 2027", is every row's title."""
    filled = [(number, row) for number, row in numbered.items() if "".join(row).strip()]
    for start, end in pairwise([0, *_later_tables(filled), len(filled)]):
        rows = list(table(row for _, row in filled[start:end]))
        title = rows.pop(0)[1] if len(rows) > 1 and _is_title(rows[0][1], [text for _, text in rows[1:5]]) else ""
        for at, text in rows:
            yield Passage(text, id=f"row {filled[start + at][0]}", title=title)


def _later_tables(filled: Sequence[tuple[int, list[str]]]) -> Iterator[int]:
    """Where figures end, an empty row follows, and then come a title or none, names and figures again."""
    for at in range(1, len(filled) - 1):
        (before, last), (number, first) = filled[at - 1 : at + 1]
        if number > before + 1 and not is_header(last):
            titled = len(set(first) - {""}) == 1
            below = [row for _, row in filled[at + titled : at + titled + 2]]
            if len(below) == 2 and is_header(below[0]) and not is_header(below[1]):
                yield at


def _is_title(line: str, following: Sequence[str]) -> bool:
    return len(line) < 100 and CELL not in line and ": " not in line and any(CELL in text for text in following)


def read_jsonl(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    bad: dict[str, list[int]] = {}
    for number, line in enumerate(read_text(path, MAX_JSONL_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            passage = _record(_parse(line.lstrip("\ufeff")), f"line {number}")
        except (ValueError, RecursionError):
            bad.setdefault("not valid JSON; put one object on each line", []).append(number)
            continue
        if passage.text.strip():
            yield passage
        else:
            bad.setdefault("no text", []).append(number)
    for why, numbers in bad.items():
        skip(places(source, "line", numbers), why)


def read_json(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return iter(list(_records(_parse(text))) if text.strip() else ())
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        advice = "if it has one object a line, name it .jsonl" if error.msg == "Extra data" else "correct it"
        raise InputError(f"it is not valid JSON ({error.msg} on line {error.lineno}); {advice}") from None


def _parse(text: str) -> Any:
    return json.loads(text, parse_int=str, parse_float=str, strict=False)  # numbers keep their spelling


def _records(value: Any, title: str = "", own: str = "") -> Iterator[Passage]:
    """One passage for each item of a list, and for each object of an object. The keys above it are its title."""
    title = title[-MAX_TITLE - 1 :]
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _records(item, title, f"{own}.{number}" if own else f"item {number}")
    elif isinstance(value, dict):
        inner = {key: item for key, item in value.items() if _has_records(item, in_item=bool(own))}
        passage = _record({key: item for key, item in value.items() if key not in inner}, own, whole=True)
        yield Passage(passage.text, id=passage.id, title=" > ".join(filter(None, (title, passage.title))))
        name = next((value[key] for key in ("name", "title", "id") if isinstance(value.get(key), str)), "")
        for key, item in inner.items():
            yield from _records(item, " > ".join(filter(None, (title, name[:MAX_TITLE], key))), own)
    else:
        yield Passage(_flat(value), id=own, title=title)


def _has_records(value: Any, in_item: bool) -> bool:
    """A small object inside a list's item, such as an address, is part of that item's record."""
    if in_item and len(json.dumps(value)) < 300:
        return False
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _record(raw: Any, place: str, *, whole: bool = False) -> Passage:
    """The `text` of an object that has one, and else all of its fields. With `whole`, no field is left out."""
    if not isinstance(raw, dict):
        return Passage(_flat(raw), id=place)
    row = {key.strip().lower(): value for key, value in raw.items()}
    text = next((row[key] for key in _TEXT_KEYS if isinstance(row.get(key), str) and row[key].strip()), "")
    fields = sum(bool(_flat(value).strip()) for key, value in row.items() if key not in _NAME_KEYS)
    if (fields and not text) or (whole and (fields > 1 or not text)):
        text = record(list(raw), [_flat(value) for value in raw.values()])
    return Passage(text, id=str(row.get("id") or row.get("_id") or place), title=_flat(row.get("title")))


def _flat(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_flat(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return "; ".join(map(_flat, value))
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
