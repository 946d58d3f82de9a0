"""What every reader shares: blocks of text become sections that know their headings."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kenroute.records import Passage
from kenroute.textfiles import read_bytes, read_text

MAX_FILE_BYTES = 100_000_000
MAX_TITLE = 300  # characters; every passage repeats its title
TERM = 100  # the level of a term that is being defined, below that of any heading
CELL = " | "
_SETTING = re.compile(r"(?:--[a-zA-Z][\w-]+|[a-zA-Z][a-zA-Z\d]*(?:[._][a-zA-Z\d]+)*_\w+)(?: \([\w ]{1,20}\))?:?")


class File:
    """A document that is being read, and what is left out of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.skipped: dict[tuple[str, str], list[int]] = {}

    def data(self) -> bytes:
        return read_bytes(self.path, MAX_FILE_BYTES)

    def text(self, limit: int = MAX_FILE_BYTES) -> str:
        return read_text(self.path, limit)

    def skip(self, why: str, part: str = "", *numbers: int) -> None:
        """Such as ("hidden", "slide", 3). Parts with the same reason share a notice."""
        self.skipped.setdefault((part, why), []).extend(numbers)


class Block(NamedTuple):
    text: str
    level: int = 0  # 0 for body text. A heading or term with no text ends the one before it
    page: int | None = None
    alone: bool = False  # a table's row, which shares no passage with other text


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
        names = each_once((entry.text for entry in trail), " > ")
        last = trail[-1]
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


def paragraph(text: str, is_bold: bool) -> Block:
    """A short paragraph that is all bold, or only a setting's name, is the term for the text after it."""
    line = text.strip()
    if is_setting(line) or (is_bold and 0 < len(line) < 80 and line[-1] not in ".!?" and "\n" not in line):
        return Block(line, TERM)
    return Block(f"\n\n{text}\n\n")


def each_once(parts: Iterable[str], between: str = " ") -> str:
    return between.join(dict.fromkeys(filter(None, parts)))
