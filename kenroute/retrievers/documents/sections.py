"""What every reader shares: blocks of text become sections that know their headings, and tables become rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat, zip_longest

from kenroute.records import Passage
from kenroute.textfiles import listed

MAX_FILE_BYTES = 100_000_000
MAX_TITLE = 300  # characters; every passage repeats its title
TERM = 100  # the level of a term that is being defined, below that of any heading
CELL = " | "
Skip = Callable[[str, str], None]  # told (what, why) of each thing left out
_SETTING = re.compile(r"(?:--[a-zA-Z][\w-]+|[a-zA-Z][a-zA-Z\d]*(?:[._][a-zA-Z\d]+)*_\w+)(?: \([\w ]{1,20}\))?:?")
_NUMBER = re.compile(r"[-+($€£]*\d[\d.,:/ -]*[%)$€£]*")
_USUAL_NAMES = {"description", "meaning", "value", "definition", "answer", "purpose", "note", "name", "text", "detail"}


@dataclass(frozen=True)
class Block:
    text: str
    level: int = 0  # 0 for body text. A heading or term with no text ends the one before it
    page: int | None = None
    alone: bool = False  # a table's row, which shares no passage with other text


class TooIntricate(Exception):
    pass


class Allowance:
    """Work that a file may cause, in proportion to its size, so that a small one is never slow."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooIntricate


def sections(blocks: Iterable[Block], title: str = "") -> Iterator[Passage]:
    """The text under each heading, cut where the page changes and around the rows of tables."""
    trail = [Block(title)]
    body: list[str] = []
    page = None
    bare = False  # nothing has stood under the last heading yet
    for block in (*blocks, Block("", level=1)):
        if block.level and len(block.text) > MAX_TITLE:  # a paragraph dressed as a heading
            block = Block(f"\n\n{block.text}\n\n", page=block.page)
        if not (block.level or block.alone or block.page != page):
            body.append(block.text)
            continue
        names, last = " > ".join(dict.fromkeys(entry.text for entry in trail if entry.text)), trail[-1]
        if text := "".join(body).strip():
            if bare and last.level >= TERM:
                text = f"{last.text.rstrip(':')}: {text}"
            yield Passage(text, title=names, page=page)
            bare = False
        elif bare and 0 < block.level <= last.level:  # the heading is all that there is, so it is the text
            yield Passage(last.text, title=names, page=last.page)
        body, page = [], block.page
        if block.level:
            trail = [entry for entry in trail if entry.level < block.level] + [block]
            bare = bool(block.text)
        elif block.alone:
            yield Passage(block.text, title=names, page=page)
            bare = False
        else:
            body.append(block.text)


def is_setting(line: str) -> bool:
    """Whether a line holds only a name such as `max_retries (integer)` or `--force`, as a reference's entries begin."""
    return len(line) < 100 and bool(_SETTING.fullmatch(line))


def paragraph(text: str, *, emphasised: bool = False) -> Block:
    """A short paragraph that is all bold, or only a setting's name, is the term for the text after it."""
    line = text.strip()
    if is_setting(line) or (emphasised and 0 < len(line) < 80 and line[-1] not in ".!?" and "\n" not in line):
        return Block(line, TERM)
    return Block(f"\n\n{text}\n\n")


def record(names: Sequence[str], cells: Sequence[str]) -> str:
    """A row as "City: Madrid | Taxi: 42". Empty cells are left out. With no names, two cells are a pair."""
    if not any(names) and len(pair := [cell for cell in cells if cell]) == 2:
        return f"{pair[0].rstrip(':')}: {pair[1]}"
    pairs = zip(chain(names, repeat("")), cells, strict=False)
    return CELL.join(f"{name.rstrip(':')}: {cell}" if name else cell for name, cell in pairs if cell)


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row could be column names. Those may be years, but no other numbers."""
    if max(map(len, cells)) > MAX_TITLE:
        return False
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    return all(re.fullmatch(r"(19|20)\d\d", number) for number in numbers) and not re.search(r"^--?\w|:$", cells[0])


def heads(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row names the columns, where the format does not say.

    Two columns are as often a list of facts, such as "Landlord, Acme" above "Tenant, Ada". Reading names as a pair
    loses little, and reading a pair as names garbles every row, so they are names only on good evidence.
    """
    columns = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    if not is_header(rows[0]) or any(len(name.split()) > 8 for name in rows[0]):
        return False
    if len(columns) != 2:
        return True
    name, *values = columns[1]
    return name.lower().rstrip("s") in _USUAL_NAMES or all(re.search(r"\d", value) for value in values if value)


def table(rows: Iterable[Sequence[str]], header_rows: int | None = None) -> Iterator[tuple[int, str]]:
    """Each row's number from 0, and its text with the column names.

    Unless the format says how many rows are column names, they are the first row that is nearly as wide as the
    table. A title above them comes as plain text.
    """
    grid = [[" ".join(cell.split()) for cell in row] for row in rows]
    filled = [(number, row) for number, row in enumerate(grid) if any(row)]
    start = 0
    if header_rows is None:
        widths = [len(set(row) - {""}) for _, row in filled[:50]]
        start = next((at for at, width in enumerate(widths) if width > max(widths) / 2), 0)
        header_rows = int(len(filled) > start + 1 and heads([row for _, row in filled[start : start + 50]]))
        if header_rows and start and _has_groups(filled[start - 1][1], filled[start][1]):
            start, header_rows = start - 1, 2
            filled[start] = (filled[start][0], _spread(filled[start][1], len(filled[start + 1][1])))
        elif header_rows and _has_parts([row for _, row in filled[start : start + 3]]):
            header_rows = 2
    longest = max((len(name) for _, row in filled[start : start + header_rows] for name in row), default=0)
    if len(filled) <= start + header_rows or longest > MAX_TITLE:  # every row would repeat such a name
        header_rows = 0
    for number, row in filled[:start]:
        yield number, " ".join(dict.fromkeys(filter(None, row)))
    header = [row for _, row in filled[start : start + header_rows]]
    columns = range(max(map(len, header), default=0))
    names = [" ".join(dict.fromkeys(row[at] for row in header if at < len(row) and row[at])) for at in columns]
    for number, row in filled[start + header_rows :]:
        if row not in header:  # a long table repeats them
            yield number, record(names, row)


def _has_groups(above: Sequence[str], names: Sequence[str]) -> bool:
    """Names that repeat are told apart by the row above, such as "2026" and "2027" over two pairs of columns."""
    named = [name for name in names if name]
    return len(set(named)) < len(named) and len(set(above) - {""}) > 1


def _has_parts(rows: Sequence[Sequence[str]]) -> bool:
    """A name merged over columns, such as "2027", with their own names below it and then figures."""
    is_merged = any(name and name == following for name, following in pairwise(rows[0]))
    return is_merged and len(rows) == 3 and is_header(rows[1]) and not is_header(rows[2])


def _spread(groups: Sequence[str], width: int) -> list[str]:
    spread = [*groups, *[""] * (width - len(groups))]
    for at in range(1, len(spread)):
        spread[at] = spread[at] or spread[at - 1]
    return spread


def table_blocks(rows: Iterable[Sequence[str]], header_rows: int | None = None) -> list[Block]:
    return [Block(text, alone=True) for _, text in table(rows, header_rows)]


def places(source: str, unit: str, numbers: Sequence[int]) -> str:
    """Such as "notes.jsonl, lines 2, 7", for a notice of what was skipped."""
    if len(numbers) == 1:
        return f"{source}, {unit} {numbers[0]}"
    return f"{source}, {unit}s {listed(numbers)}"
