"""Records under a header row, in delimited text or on a sheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kenroute.errors import InputError
from kenroute.evaluation.sources.reading import lines
from kenroute.evaluation.sources.reading.fields import (
    ANSWER_KEYS,
    UNIQUE_KEYS,
    IsLog,
    Numbered,
    field_name,
    named,
    names_question,
)

_HEADER_WITHIN = 50  # rows; titles may come before the header
_HEAD = 50_000  # characters
Cells = tuple[int, list[str] | str]  # a row's line, and its cells or why they cannot be read


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str
    log_columns: list[str] | None  # None for a question file

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(head: str, is_log: IsLog, is_table: bool, delimiters: str) -> Header | None:
    """Unless the file's name says that it is a table, it may as well be one question a line."""
    csv.field_size_limit(max(csv.field_size_limit(), lines.MAX_RECORD))
    found = []
    for number, line in enumerate(head[:_HEAD].split("\n")[:_HEADER_WITHIN], 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = _header(number, cells, delimiter, is_log)
            if header and (is_table or _is_no_prose(header, is_first=head.lstrip().startswith(line.strip()))):
                found.append(header)
    return _best(found)


def sheet_header(rows: Mapping[int, list[str]], is_log: IsLog) -> Header | None:
    found = (_header(number, cells, "\t", is_log) for number, cells in islice(rows.items(), _HEADER_WITHIN))
    # A merged title fills its whole row.
    return _best([one for one in found if one and (len(one.cells) == 1 or len(set(one.cells)) > 1)])


def no_header(head: str, path: Path) -> InputError:
    first = head.lstrip()[:80].partition("\n")[0]
    return InputError(
        f"{path} has no column named question, query, prompt or messages (it starts {first!r}); "
        "name the column so in a header row"
    )


def _header(number: int, cells: list[str], delimiter: str, is_log: IsLog) -> Header | None:
    # trace_id, from traceId or Trace ID. A span's attributes keep their dots.
    columns = [field_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell[:200])) for cell in cells]
    if len(cells) > 1 and is_log(dict.fromkeys(columns, "")):
        return Header(number, cells, delimiter, columns)
    return Header(number, cells, delimiter, None) if names_question(cells) else None


def _is_no_prose(header: Header, is_first: bool) -> bool:
    if len(header.cells) < 2:
        return False
    if header.log_columns or header.delimiter == "\t":
        return True
    is_known = any(field_name(cell) in (*ANSWER_KEYS, "id", "set") for cell in header.cells)
    return is_known or (is_first and "?" not in "".join(header.cells))


def _best(found: list[Header]) -> Header | None:
    """A title that just says "Questions" gives way to a real header below it."""
    return min(found, key=lambda header: header.width < 2, default=None)


def cell_records(rows: Iterable[Cells], header: Header, path: Path) -> Iterator[Numbered]:
    names, columns = [field_name(cell) for cell in header.cells], header.log_columns
    for name in UNIQUE_KEYS:
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named '{name}'; keep one")
    for number, cells in rows:
        if isinstance(cells, str):
            yield number, cells
        elif cells == header.cells or not any(cell.strip(lines.BLANK) for cell in cells):
            continue
        elif any(cell.strip() for cell in cells[len(names) :]):
            fix = f"quote cells that hold {header.delimiter!r}"
            yield number, f"the row has {len(cells)} cells under {len(names)} columns; {fix}"
        elif columns is None:
            yield number, named(zip(header.cells, cells, strict=False))
        elif len(cells) < len(columns):
            yield number, "the row has fewer cells than columns; export the log again"
        else:
            yield number, dict(zip(columns, cells, strict=False))


def delimited_rows(text: Iterable[str | None], header: Header, path: Path) -> Iterator[Cells]:
    taken: list[str] = []  # the lines of the row that is being read
    start = header.line + 1

    def fed() -> Iterator[str]:
        nonlocal start
        for line in islice(text, header.line, None):
            if line is None:
                raise InputError(f"{path}, line {start}: {lines.TOO_LONG}")
            if taken or line.strip(header.delimiter):
                taken.append(line)
                yield f"{line}\n"
            else:
                start += 1

    # With strict quoting, a stray quote cannot swallow the rows after it unnoticed.
    reader = csv.reader(fed(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if any(taken[1:]):
                fix = 'write a quote in a cell as ""'
                raise InputError(f"{path}, line {start}: a quote is not closed; {fix}") from None
            cells = None
        yield start, _mended(cells, taken[0], header)
        start += len(taken)
        taken.clear()


def _mended(cells: list[str] | None, line: str, header: Header) -> list[str] | str:
    """`cells` is None where a quote is out of place."""
    if header.delimiter == "\t":  # tab-separated files are often written with no quoting at all
        return line.split("\t") if cells is None else cells
    if len(header.cells) == 1 and (cells is None or (any(cells[1:]) and line[0] != '"')):
        return [line]  # with one column, a comma or a quote is part of the question
    if cells is None:
        return 'a quote is out of place; put the cell in quotes, and write a quote inside it as ""'
    return cells
