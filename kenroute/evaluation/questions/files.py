"""Reading a question file of any supported kind as numbered records."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.textfiles import read_text

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
QUESTION_KEYS = ("question", "query", "prompt")
_ALIASES = {"questions": "question", "queries": "query", "prompts": "prompt"}
_HEADER_WITHIN = 50  # rows
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")
Record = tuple[int, dict[str, Any] | str]  # a line number, and the row's fields or why it cannot be read


class Number(str):
    """A JSON number as it was written, so that a gold answer of 1.10 is not read as 1.1."""


def read_records(path: Path) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise InputError(f"{path} is a {suffix} file; save it as CSV or JSONL")
    text = read_text(path, MAX_BYTES)
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):  # a pipe, or a log with its own ending
        suffix = ".json" if text.lstrip()[:1] in ("{", "[") else ".txt"
    if suffix == ".txt":
        records = _plain(text)
    elif suffix in (".csv", ".tsv"):
        records = _table(text, path)
    else:
        records = _json(text, path)
    rows = list(islice(records, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; split it")
    return rows


def loads(text: str) -> Any:
    """JSON with its numbers kept as written."""
    return json.loads(text, parse_int=Number, parse_float=Number, strict=False, object_pairs_hook=_Object)


class _Object(dict):
    """Remembers repeated keys, which JSON would resolve silently."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs if len(pairs) > len(self) else self.items()


def _name(key: str) -> str:
    name = re.sub(r"[\s-]+", "_", key.replace("\ufeff", "").strip().lower())
    return _ALIASES.get(name, name)


def _fields(pairs: Any) -> dict[str, Any] | str:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = _name(key)
        if name in (*QUESTION_KEYS, "answer", "answers") and fields.get(name, value) != value:
            return f"'{name}' is given twice with different values; keep one"
        fields[name] = value
    return fields


def _record(value: Any) -> dict[str, Any] | str:
    if isinstance(value, _Object):
        return _fields(value.pairs)
    if isinstance(value, str):
        return {"question": value}
    if _is_conversation(value):
        return {"messages": value}
    return 'the row is not an object; write it as {"question": "..."}'


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(m, Mapping) and "content" in m and "role" in m for m in value)
    )


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Lines end at \\n alone: U+2028 is legal inside a JSON string."""
    for number, line in enumerate(io.StringIO(text), 1):
        if line := line.strip().strip("\ufeff\x1a"):
            yield number, line


def _plain(text: str) -> Iterator[Record]:
    for count, (number, line) in enumerate(_lines(text)):
        if count == 0 and "\t" in line and any(_name(cell) in QUESTION_KEYS for cell in line.split("\t")):
            yield from _table(text, Path("the file"))  # a spreadsheet's "Unicode text"
            return
        yield number, {"question": line}


def _json(text: str, path: Path) -> Iterator[Record]:
    try:
        whole = loads(text)
    except (ValueError, RecursionError) as error:
        yield from _json_lines(text, path, error)
        return
    if isinstance(whole, _Object):
        lists = [key for key, value in whole.items() if isinstance(value, list) and value]
        asks = any(_name(key) in (*QUESTION_KEYS, "messages") and key.lower() not in _ALIASES for key in whole)
        if not asks and len(lists) > 1:
            raise InputError(f"{path} holds several lists ({', '.join(lists)}); keep only the list of questions")
        whole = whole[lists[0]] if lists and not asks else [whole]
    for number, value in enumerate(whole if isinstance(whole, list) and not _is_conversation(whole) else [whole], 1):
        yield number, _record(value)


def _json_lines(text: str, path: Path, error: Exception) -> Iterator[Record]:
    # One JSON value spread over many lines has no rows that could fail alone.
    opening = [line for _, line in islice(_lines(text), 3)]
    array = path.suffix.lower() == ".json" and any(line.startswith("[") for line in opening)
    if array or "[" in opening or opening[:1] == ["{"]:
        raise InputError(f"{path} is not valid JSON: {error}. Mend it, or put one object on each line")
    for number, line in _lines(text):
        try:
            yield number, _record(loads(line))
        except json.JSONDecodeError as broken:
            yield (
                number,
                f"the row is not valid JSON ({broken.msg}, column {broken.colno}); put one object on each line",
            )
        except RecursionError:
            yield number, "the row is nested too deeply; put one flat object on each line"


def _table(text: str, path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _header(lines, path)
    named = [name for name in map(_name, header) if name]
    for name in (*QUESTION_KEYS, "answer", "answers"):
        if named.count(name) > 1:
            raise InputError(f"{path} has two columns named '{name}'; keep one")
    # With strict quoting, a stray quote cannot swallow the rows after it unnoticed.
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        number = start + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            line = lines[number - 1].rstrip("\n")
            if start + reader.line_num + 1 > number:
                raise InputError(
                    f'{path}, line {number}: a quote is not closed; write a quote in a cell as ""'
                ) from None
            if delimiter != "\t" and len(header) > 1:
                yield number, 'a quote is out of place; put the cell in quotes, and write a quote inside it as ""'
                continue
            cells = line.split("\t") if delimiter == "\t" else [line]  # written with no quoting at all
        if not any(cell.strip().strip("\x1a") for cell in cells) or cells == header:
            continue
        if len(header) == 1 and len(cells) > 1 and delimiter != "\t" and '"' not in lines[number - 1][:1]:
            cells = [lines[number - 1].rstrip("\n")]  # with one column, a comma is part of the question
        if any(cell.strip() for cell in cells[len(header) :]):
            yield (
                number,
                f"the row has {len(cells)} cells under {len(header)} columns; quote cells that hold {delimiter!r}",
            )
        else:
            yield number, _fields(zip(header, cells, strict=False))


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The line that names the question column, and the delimiter that shows it. Title rows may come before."""
    found = []
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(_name(cell) in (*QUESTION_KEYS, "messages") for cell in cells):
                found.append((number, delimiter, cells))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path} has no column named question, query, prompt or messages (it starts {first[:80]!r}); "
            "name the column so in a header row"
        )
    # A title that just says "Questions" gives way to a real header below it.
    return next((entry for entry in found if sum(bool(cell.strip()) for cell in entry[2]) > 1), found[0])
