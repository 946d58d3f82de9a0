"""Question files with a header row and delimited cells."""

import csv
from collections.abc import Iterator
from pathlib import Path

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import ANSWER_KEYS, QUESTION_KEYS, UNIQUE_KEYS, Record, field_name, named

_HEADER_WITHIN = 50  # rows; titles may come before the header


def has_header(text: str) -> bool:
    """Whether plain text has a row of column names near its top, and so is not one question a line."""
    lines = [line for line in text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN] if line.strip()]
    for number, line in enumerate(lines):
        for delimiter in "\t,;|":
            cells = [cell.strip(' "') for cell in line.split(delimiter)]
            if len(cells) < 2 or not _names_question(cells):
                continue
            known = any(field_name(cell) in (*ANSWER_KEYS, "id", "set") for cell in cells)
            if known or delimiter == "\t" or (number == 0 and "?" not in line):
                return True
    return False


def table_records(text: str, path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    start, delimiter, header = _header(lines, path)
    for name in UNIQUE_KEYS:
        if [field_name(cell) for cell in header].count(name) > 1:
            raise InputError(f"{path} has two columns named '{name}'; keep one")
    for number, cells in _rows(lines, start + 1, delimiter, path):
        line = lines[number - 1]
        if cells is None and delimiter == "\t":  # tab-separated files are often written with no quoting at all
            cells = line.split("\t")
        elif len(header) == 1 and (cells is None or (any(cells[1:]) and delimiter != "\t" and line[0] != '"')):
            cells = [line]  # with one column, a comma or a quote is part of the question
        if cells is None:
            yield number, 'a quote is out of place; put the cell in quotes, and write a quote inside it as ""'
        elif any(cell.strip() for cell in cells[len(header) :]):
            fix = f"quote cells that hold {delimiter!r}"
            yield number, f"the row has {len(cells)} cells under {len(header)} columns; {fix}"
        elif cells != header and any(cell.strip().strip("\x1a") for cell in cells):
            yield number, named(zip(header, cells, strict=False))


def _rows(lines: list[str], start: int, delimiter: str, path: Path) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line and its cells, or None where a quote is out of place."""
    # With strict quoting, a stray quote cannot swallow the rows after it unnoticed.
    reader = csv.reader(
        (f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while (number := start + reader.line_num + 1) <= len(lines):
        try:
            yield number, next(reader)
        except csv.Error:
            if any(lines[number : start + reader.line_num]):
                fix = 'write a quote in a cell as ""'
                raise InputError(f"{path}, line {number}: a quote is not closed; {fix}") from None
            yield number, None


def _names_question(cells: list[str]) -> bool:
    return any(field_name(cell) in (*QUESTION_KEYS, "messages") for cell in cells)


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The line that names the question column, the delimiter that shows it, and its cells."""
    found = []
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",;\t|" if ".csv" in path.name.lower() else "\t,;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if _names_question(cells):
                found.append((number, delimiter, cells))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path} has no column named question, query, prompt or messages (it starts {first[:80]!r}); "
            "name the column so in a header row"
        )
    # A title that just says "Questions" gives way to a real header below it.
    return next((entry for entry in found if sum(bool(cell.strip()) for cell in entry[2]) > 1), found[0])
