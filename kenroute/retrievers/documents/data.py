"""Files of rows and records: CSV, JSON and JSONL."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from kenroute.errors import InputError
from kenroute.records import Passage, without
from kenroute.retrievers.documents.sections import CELL, MAX_TITLE, File
from kenroute.retrievers.documents.tables import TableRow, is_header, opens_figures, record, table

MAX_JSONL_BYTES = 1_000_000_000
_TEXT_KEYS = ("text", "content", "contents", "page_content", "body")
_NAME_KEYS = ("id", "_id", "title")


def read_csv(file: File) -> Iterator[Passage]:
    text = file.text()
    delimiters = "\t" if file.path.suffix.lower() == ".tsv" else "\t;,|"
    if stated := re.match(r'"?sep=(.)"?\n', text):  # Excel's own line
        text, delimiters = text[stated.end() - 1 :], stated[1]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    delimiter = max(delimiters, key=lambda delimiter: _regularity(text, delimiter))
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[TableRow] = []
    while (start := reader.line_num) < len(lines):
        try:
            rows.append(next(reader))
        except csv.Error:  # a stray quote must not swallow the rows after it
            if lines[start].count('"') % 2:
                file.skip("a quote is not closed, so it was read as text", "row", len(rows) + 1)
            for line in lines[start : reader.line_num]:
                quote = "\0" if line.count('"') % 2 else '"'
                rows += csv.reader([line], delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    return row_passages({number: list(map(str.strip, row)) for number, row in enumerate(rows, 1)})


def _regularity(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first rows this delimiter cuts into the same number of cells, and that number."""
    rows = islice(csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True), 50)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def row_passages(numbered: dict[int, TableRow]) -> Iterator[Passage]:
    """A line above the column names, such as "Orders of 2027", is every row's title."""
    numbers = [number for number, row in numbered.items() if "".join(row).strip()]
    rows = [numbered[number] for number in numbers]
    gaps = [at for at in range(1, len(rows)) if numbers[at] > numbers[at - 1] + 1]
    later_tables = [at for at in gaps if _parts_tables(*rows[at - 1 : at + 3])]
    for start, end in pairwise([0, *later_tables, len(rows)]):
        texts = table(rows[start:end])
        title = _title(*islice(filter(None, texts), 5))
        if title:
            texts[texts.index(title)] = ""
        for number, text in zip(numbers[start:end], texts, strict=True):
            yield Passage(text, id=f"row {number}", title=title)


def _parts_tables(last: TableRow, *below: TableRow) -> bool:
    """Whether figures end above an empty row, and below it come a title or none, names and figures again."""
    titled = len(set(below[0]) - {""}) == 1
    return not is_header(last) and opens_figures(below[titled : titled + 2])


def _title(line: str = "", *following: str) -> str:
    is_title = len(line) < 100 and CELL not in line and ": " not in line and CELL in "\n".join(following)
    return line if is_title else ""


def read_jsonl(file: File) -> Iterator[Passage]:
    for number, line in enumerate(file.text(MAX_JSONL_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            passage = _record(_parse(line.lstrip("\ufeff")), f"line {number}")
        except (ValueError, RecursionError):
            file.skip("not valid JSON; put one object on each line", "line", number)
            continue
        if not passage.text.strip():
            file.skip("no text", "line", number)
        yield passage


def read_json(file: File) -> list[Passage]:
    try:
        return list(_records(_parse(file.text().rstrip() or "null")))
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
    if isinstance(value, list) and len(own) < 100:  # every passage repeats its id
        for number, item in enumerate(value, 1):
            yield from _records(item, title, f"{own}.{number}" if own else f"item {number}")
    elif isinstance(value, dict):
        inner = {key: item for key, item in value.items() if _has_records(item, in_item=bool(own))}
        fields = without(value, inner)
        passage = _record(fields, own, whole=True)
        yield Passage(passage.text, id=passage.id, title=_trail(title, passage.title))
        name = next((value[key] for key in ("name", "title", "id") if isinstance(value.get(key), str)), "")
        for key, item in inner.items():
            yield from _records(item, _trail(title, name[:MAX_TITLE], key), own)
    else:
        yield Passage(as_words(value), id=own, title=title)


def _trail(*keys: str) -> str:
    return " > ".join(filter(None, keys))


def _has_records(value: Any, in_item: bool) -> bool:
    """A small object inside a list's item, such as an address, is part of that item's record."""
    if in_item and len(json.dumps(value)) < 300:
        return False
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _record(raw: Any, place: str, *, whole: bool = False) -> Passage:
    """The `text` of an object that has one, and else all of its fields. With `whole`, no field is left out."""
    if not isinstance(raw, dict):
        return Passage(as_words(raw), id=place)
    row = {key.strip().lower(): value for key, value in raw.items()}
    text = next((row[key] for key in _TEXT_KEYS if isinstance(row.get(key), str) and row[key].strip()), "")
    fields = sum(bool(as_words(value).strip()) for key, value in row.items() if key not in _NAME_KEYS)
    if (fields and not text) or (whole and (fields > 1 or not text)):
        text = record(list(raw), list(map(as_words, raw.values())))
    return Passage(text, id=str(row.get("id") or row.get("_id") or place), title=as_words(row.get("title")))


def as_words(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {as_words(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return "; ".join(f"({as_words(item)})" if isinstance(item, list) else as_words(item) for item in value)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)
