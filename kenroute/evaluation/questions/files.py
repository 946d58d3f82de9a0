"""Reading a question file of any supported kind as numbered records."""

import csv
import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import PLURALS, QUESTION_KEYS, Object, Record, field_name, loads, named
from kenroute.evaluation.questions.tables import has_header, table_records
from kenroute.textfiles import decode, read_bytes

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
GZIP = b"\x1f\x8b"
_UNREAD = (".xls", ".ods", ".parquet", ".zip")


def read_records(path: Path) -> list[Record]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREAD:
        raise InputError(f"{path} is a {suffix} file; save it as CSV or JSONL")
    data = read_bytes(path, MAX_BYTES)
    if data.startswith(GZIP):
        data = _gunzipped(data, path)
    text = _sheet_as_text(data, path) if suffix == ".xlsx" else decode(data, str(path))
    if suffix in (".csv", ".tsv", ".xlsx"):
        records = table_records(text, path)
    elif suffix in (".jsonl", ".ndjson", ".json") or _is_json(text, suffix):
        records = _json_records(text, path)
    elif has_header(text):  # such as a spreadsheet's "Unicode text"
        records = table_records(text, path)
    else:
        records = ((number, {"question": line}) for number, line in _lines(text))
    rows = list(islice(records, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit; split it")
    return rows


def _is_json(text: str, suffix: str) -> bool:
    """In a text file, a question may start with a bracket."""
    return text.lstrip().startswith('{"' if suffix == ".txt" else ("{", "["))


def _gunzipped(data: bytes, path: Path) -> bytes:
    try:
        with gzip.open(io.BytesIO(data)) as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); fetch it again") from None
    _check_unpacked(len(data), path)
    return data


def _check_unpacked(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES / 1e6:,.0f} MB; split it")


def _sheet_as_text(data: bytes, path: Path) -> str:
    """The one sheet that holds questions, or else the first, with tabs between its cells."""
    import openpyxl

    texts = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_unpacked(sum(entry.file_size for entry in archive.infolist()), path)
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True):
            text = io.StringIO()
            cells = ([_shown(cell) for cell in (*row, None)] for row in sheet.iter_rows(values_only=True))
            csv.writer(text, delimiter="\t", lineterminator="\n").writerows(cells)
            texts[sheet.title] = text.getvalue()
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}); save it as CSV or JSONL") from None
    if len(names := [name for name, text in texts.items() if has_header(text)]) > 1:
        raise InputError(f"{path} has questions on several sheets ({', '.join(names)}); keep one")
    return texts[names[0]] if names else next(iter(texts.values()), "")


def _shown(cell: Any) -> str:
    if isinstance(cell, datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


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
        if rows := _data_frame(whole):
            return rows
        lists = [key for key, value in whole.items() if isinstance(value, list) and value]
        is_row = any(field_name(key) in (*QUESTION_KEYS, "messages") and key.lower() not in PLURALS for key in whole)
        if is_row or not lists:
            return [whole]
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists ({', '.join(lists)}); keep only the list of questions")
        whole = whole[lists[0]]
    return whole if isinstance(whole, list) and not _is_conversation(whole) else [whole]


def _data_frame(whole: Object) -> list[Object] | None:
    """The rows of a table that pandas wrote by column, by index or split, or of a list for each column."""
    values = list(whole.values())
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        return [Object(list(zip(names, row, strict=False))) for row in whole["data"] if isinstance(row, list)]
    if all(isinstance(value, Object) for value in values):
        if all(key.isdigit() for key in whole):
            return values
        if all(key.isdigit() for value in values for key in value):
            return [Object([(name, column.get(key)) for name, column in whole.items()]) for key in values[0]]
    asked = next((value for key, value in whole.items() if field_name(key) in QUESTION_KEYS), None)
    if not isinstance(asked, list) or not all(type(item) is str for item in asked):
        return None
    if len(values) > 1 and all(isinstance(value, list) and len(value) == len(asked) for value in values):
        return [Object(list(zip(whole, row, strict=True))) for row in zip(*values, strict=True)]
    return None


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
