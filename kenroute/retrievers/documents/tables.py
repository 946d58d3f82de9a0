"""A table's rows as text that carries the column names, whatever format the table came in."""

import re
from collections.abc import Iterable
from itertools import chain, pairwise, repeat, zip_longest

from kenroute.retrievers.documents.sections import CELL, MAX_TITLE, Block, each_once

TableRow = list[str]
_NUMBER = re.compile(r"(?!(?:19|20)\d\d$)[-+($€£]*\d[\d.,:/ -]*[%)$€£]*")  # but not a year
_USUAL_NAMES = {"description", "meaning", "value", "definition", "answer", "purpose", "note", "name", "text", "detail"}


def record(names: TableRow, cells: TableRow) -> str:
    """A row as "City: Madrid | Taxi: 42". Empty cells are left out. With no names, two cells are a pair."""
    if not names and len(pair := list(filter(None, cells))) == 2:
        names, cells = pair[:1], pair[1:]
    pairs = zip(chain(names, repeat("")), cells, strict=False)
    return CELL.join(f"{name.rstrip(':')}: {cell}" if name else cell for name, cell in pairs if cell)


def is_header(cells: TableRow) -> bool:
    """Whether a row could be column names. Those may be years, but no other numbers."""
    if max(map(len, cells)) > MAX_TITLE or any(map(_NUMBER.fullmatch, cells)):
        return False
    return not re.search(r"^--?\w|:$", cells[0])


def heads(rows: list[TableRow]) -> bool:
    """Whether the first row names the columns, where the format does not say.

    Two columns are as often a list of facts, such as "Landlord, Acme" above "Tenant, Ada". Reading names as a pair
    loses little, and reading a pair as names garbles every row, so they are names only on good evidence.
    """
    if not is_header(rows[0]) or any(len(name.split()) > 8 for name in rows[0]):
        return False
    columns = list(filter(any, zip_longest(*rows[:50], fillvalue="")))
    if len(columns) != 2:
        return True
    name, *values = columns[1]
    return name.lower().rstrip("s") in _USUAL_NAMES or all(re.search(r"\d", value) for value in values if value)


def table(grid: list[TableRow], header_rows: int | None = None) -> list[str]:
    """The text of each row that holds anything, or "" for a row of column names, which a long table repeats.

    Unless the format says how many rows are column names, they are the first row that is nearly as wide as the
    table. A title above them comes as plain text.
    """
    rows = [[" ".join(cell.split()) for cell in row] for row in grid]
    rows = list(filter(any, rows))
    start = 0
    if header_rows is None:
        start, header_rows = _find_header(rows)
    header = rows[start : start + header_rows]
    is_long = any(len(name) > MAX_TITLE for name in chain(*header))  # every row would repeat such a name
    if is_long or len(rows) <= start + header_rows:
        header = []
    names = list(map(each_once, zip_longest(*header)))
    titles = list(map(each_once, rows[:start]))
    return titles + ["" if row in header else record(names, row) for row in rows[start:]]


def table_blocks(grid: list[TableRow], header_rows: int | None) -> list[Block]:
    return [Block(text, alone=True) for text in table(grid, header_rows) if text]


def _find_header(rows: list[TableRow]) -> tuple[int, int]:
    """Where the column names start, and how many rows they take. A group's name is spread over its columns."""
    widths = [len(set(row) - {""}) for row in rows[:50]]
    start = next((at for at, width in enumerate(widths) if width > max(widths) / 2), 0)
    below = rows[start:]
    if len(below) < 2 or not heads(below):
        return start, 0
    names = below[0]
    named = list(filter(None, names))
    # Names that repeat are told apart by the row above, such as "2026" and "2027" over two pairs of columns.
    if start and widths[start] < len(named) and widths[start - 1] > 1:
        groups = rows[start - 1]
        groups += [""] * (len(names) - len(groups))
        for at in range(1, len(groups)):
            groups[at] = groups[at] or groups[at - 1]
        return start - 1, 2
    # A name may be merged over columns, such as "2027", with their own names below it and then figures.
    # A CSV file has it only in the first of them.
    is_merged = any(name and name == following for name, following in pairwise(names))
    if (is_merged or len(named) < len(set(below[1]) - {""})) and opens_figures(below[1:3]):
        return start, 2
    return start, 1


def opens_figures(rows: Iterable[TableRow]) -> bool:
    """Whether these are a row of names and then one of figures."""
    return list(map(is_header, rows)) == [True, False]
