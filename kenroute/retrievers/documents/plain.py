"""Plain text, whose headings, definitions and tables show only in how its lines are laid out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kenroute.records import Passage
from kenroute.retrievers.documents.sections import (
    MAX_FILE_BYTES,
    TERM,
    Block,
    Skip,
    heads,
    is_header,
    is_setting,
    record,
    sections,
)
from kenroute.textfiles import read_text

EMPTY_CELL = "\u200b"  # it keeps a column's place between two tabs, and does not show
_BROKEN_WORD = re.compile(r"(?<=[a-z])\u2010\n( *)([a-z]\S*) *(\n?)")  # as `man` breaks one
_UNDERLINE = re.compile(r"([=~^*-])\1{2,}")
_RULE = re.compile(r"(?=.*[=-]{2})[\s|+:=-]*")  # between a table's rows
_BULLET = re.compile(r"(?:[-*+•·–◦▪o]|\(?(?:\d{1,3}|[a-z])[.)])\s")
_OPTION = re.compile(r"\s*--?\w\S*(?: \S+)?")
_ENTRY = re.compile(r"((?:-\w, )?(?:--?\w|\w*\d)\S{0,30})( {2,})(?=\S)")  # "52     The server did not reply"


def read_plain(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    text = _BROKEN_WORD.sub(_mended, read_text(path, MAX_FILE_BYTES))
    return sections(laid_out([Block(line) for line in text.split("\n")]))


def _mended(broken: re.Match[str]) -> str:
    """The word's end moves up, and whatever is left of its line keeps the indent."""
    indent, end, line_end = broken.groups()
    return f"{end}\n" if line_end else f"{end}\n{indent}"


def laid_out(lines: Sequence[Block]) -> Iterator[Block]:
    """Blocks from lines. A line that already is a heading stays one."""
    lines = _with_aliases(_with_tables(lines))
    underlines: list[str] = []  # in the order that they first appear, which gives their levels
    terms: list[int] = []  # the indents of the terms that the line stands under
    underlined = last_term = -2
    for at, line in enumerate(lines):
        text, indent = line.text.strip(), _indent(line)
        if at == underlined:
            continue
        if line.level or line.alone:
            terms = [] if line.level else terms
            yield line
            continue
        if text and terms and indent <= terms[-1]:
            terms = [open_at for open_at in terms if open_at < indent]
            yield Block("", TERM + 1 + indent, line.page)
        after = lines[at + 1] if at + 1 < len(lines) else Block("")
        if any(map(str.isalpha, text)) and _underlines(after.text.strip(), text):
            if (mark := after.text.strip()[0]) not in underlines:
                underlines.append(mark)
            terms, underlined = [], at + 1
            yield Block(text, 1 + underlines.index(mark), line.page)
            continue
        term, rest = _term(lines, at, last_term == at - 1) if text else ("", "")
        if term:
            terms.append(indent)
            last_term = -2 if rest else at
            yield Block(term, TERM + 1 + indent, line.page)
            yield Block(" ".join(rest.split()) + "\n", page=line.page)
        elif not terms and is_setting(text) and _starts_paragraph(lines, at):
            yield Block(text, TERM, line.page)
        elif terms:  # the indent has said what it had to, and would only cost tokens
            yield Block(" ".join(re.sub(r"^o(?=  |$)", "-", text).split()) + "\n", page=line.page)
        else:
            yield Block(line.text + "\n", page=line.page)


def _with_aliases(lines: Iterable[Block]) -> list[Block]:
    """An option's spellings, such as "-w seconds" above "--wait=seconds", share one line and so one definition."""
    joined: list[Block] = []
    for line in lines:
        before = joined[-1] if joined else Block("")
        if _OPTION.fullmatch(line.text) and _OPTION.fullmatch(before.text) and _indent(line) == _indent(before):
            joined[-1] = Block(f"{before.text}, {line.text.strip()}", page=line.page)
        else:
            joined.append(line)
    return joined


def _indent(line: Block) -> int:
    text = line.text.expandtabs()
    return len(text) - len(text.lstrip())


def _underlines(line: str, text: str) -> bool:
    return len(text) <= 100 and len(line) >= len(text) - 3 and bool(_UNDERLINE.fullmatch(line))


def _starts_paragraph(lines: Sequence[Block], at: int) -> bool:
    before = lines[at - 1] if at else Block("")
    text = before.text.strip()
    return not text or bool(before.level) or text[-1] in ".:" or _indent(before) > _indent(lines[at])


def _term(lines: Sequence[Block], at: int, under_term: bool) -> tuple[str, str]:
    """The term that a line opens, if any, and the start of its definition on the same line."""
    text, indent = lines[at].text.strip().replace("\t", "   "), _indent(lines[at])
    if _BULLET.match(text):
        return "", ""
    listed = at > 0 and _ENTRY.match(lines[at - 1].text.strip())
    if not (listed or under_term or _starts_paragraph(lines, at)):
        return "", ""
    following = next((line for line in lines[at + 1 : at + 3] if line.text.strip()), None)
    hangs = following is not None and not following.level and _indent(following) >= indent + 2
    if (entry := _ENTRY.match(text)) and (hangs or listed or len(entry[2]) > 2):
        return entry[1], text[entry.end() :]
    close = hangs and following is lines[at + 1] and not _BULLET.match(lines[at + 1].text.strip())
    if hangs and (close or text.isupper()) and len(text) <= 60 and len(text.split()) <= 6 and text[-1] not in ".,;{(\\":
        is_label = text.endswith(":") and text[0].isalpha()  # "Example:" belongs to the entry around it
        return ("", "") if is_label and not is_setting(text) else (" ".join(text.split()), "")
    return "", ""


def _cells(line: Block) -> list[str]:
    text = line.text.strip()
    if line.level or _BULLET.match(text):
        return []
    cells = text.strip("|").split("|") if "|" in text else re.split(r"\s*\t\s*| {2,}", text)
    return [cell.strip().strip(EMPTY_CELL) for cell in cells]


def _with_tables(lines: Sequence[Block]) -> Iterator[Block]:
    """Three or more lines with the same number of cells are a table. One may go on after a gap or a page's end."""
    names: list[str] = []
    at, table_end = 0, 0
    while at < len(lines):
        width, end = len(_cells(lines[at])), at + 1
        if width < 2 or _RULE.fullmatch(lines[at].text):
            yield lines[at]
            at += 1
            continue
        while end < len(lines) and (len(_cells(lines[end])) == width or _RULE.fullmatch(lines[end].text)):
            end += 1
        rows = [line for line in lines[at:end] if not _RULE.fullmatch(line.text)]
        first = _cells(rows[0])
        goes_on = len(names) == width and at - table_end <= 3 and (first == names or not is_header(first))
        if not goes_on and not (len(rows) >= 3 and is_header(first) and _aligned(rows)):
            yield from lines[at:end]
            at = end
            continue
        if not goes_on:
            names = first if heads([_cells(row) for row in rows[:50]]) else [""] * width
        for row in rows:
            if _cells(row) != names:
                yield Block(record(names, _cells(row)), page=row.page, alone=True)
        at = table_end = end


def _aligned(rows: Sequence[Block]) -> bool:
    """Justified prose has double spaces too, but they do not line up. Nor is a list of options a table."""
    texts = [row.text for row in rows[:10]]
    if _ENTRY.match(texts[0].strip()) or any(len(name.split()) > 5 for name in _cells(rows[0])):
        return False
    if all("|" in text for text in texts):
        return True
    if len({name[:1].islower() for name in _cells(rows[0])}) > 1:  # "getty  The login program" is a row, not names
        return False
    if all("\t" in text.strip() for text in texts):
        return True
    gaps = [{at for gap in re.finditer(r"(?<=\S) {2,}(?=\S)", text) for at in range(*gap.span())} for text in texts]
    return bool(set.intersection(*gaps))
