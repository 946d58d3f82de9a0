"""Plain text, whose headings, definitions and tables show only in how its lines are laid out."""

import re
from collections.abc import Iterable, Iterator

from kenroute.records import Passage
from kenroute.retrievers.documents.sections import TERM, Block, File, is_setting, sections
from kenroute.retrievers.documents.tables import TableRow, heads, is_header, record

EMPTY_CELL = "\u200b"  # it keeps a column's place between two tabs, and does not show
_BROKEN_WORD = re.compile(r"(?<=[a-z])\u2010\n( *)([a-z]\S*) *(\n?)")  # as `man` breaks one
_UNDERLINE = re.compile(r"([=~^*-])\1{2,}")
_RULE = re.compile(r"(?=.*[=-]{2})[\s|+:=-]*")  # between a table's rows
_BULLET = re.compile(r"(?:[-*+•·–◦▪o]|\(?(?:\d{1,3}|[a-z])[.)])\s")
_OPTION = re.compile(r"\s*--?\w\S*(?: \S+)?")
_ENTRY = re.compile(r"((?:-\w, )?(?:--?\w|\w*\d)\S{0,30})( {2,})(?=\S)")  # "52     The server did not reply"


class TextLine:
    def __init__(self, raw: str, page: int | None = None, level: int = 0, alone: bool = False) -> None:
        self.block = Block(raw, level, page, alone)
        self.raw, self.page, self.level = raw, page, level
        self.text = raw.strip()
        self.indent = len(raw.removesuffix(raw.lstrip()).expandtabs())

    def cells(self) -> TableRow:
        text = self.text
        if self.level or _BULLET.match(text):
            return []
        cells = text.strip("|").split("|") if "|" in text else re.split(r"\s*\t\s*| {2,}", text)
        return [cell.strip().strip(EMPTY_CELL) for cell in cells]


_BLANK = TextLine("")


def read_plain(file: File) -> Iterator[Passage]:
    text = _BROKEN_WORD.sub(_mended, file.text())
    return sections(laid_out(map(TextLine, text.split("\n"))))


def _mended(broken: re.Match[str]) -> str:
    """The word's end moves up, and whatever is left of its line keeps the indent."""
    indent, end, line_end = broken.groups()
    return f"{end}\n" if line_end else f"{end}\n{indent}"


def laid_out(given: Iterable[TextLine]) -> Iterator[Block]:
    """Blocks from lines. A line that already is a heading stays one."""
    lines = _with_aliases(_with_tables(list(given))) + [_BLANK, _BLANK]
    underlines: dict[str, int] = {}  # their levels, by the order in which they first appear
    terms: list[int] = []  # the indents of the terms that the line stands under
    underline = last_term = None
    for before, line, after, beyond in zip(lines, lines[1:], lines[2:], lines[3:], strict=False):
        text, indent, page = line.text, line.indent, line.page
        if line is underline:
            continue
        if line.level:
            terms = []
        if line.level or line.block.alone:
            yield line.block
            continue
        if text and terms and indent <= terms[-1]:
            terms = [open_at for open_at in terms if open_at < indent]
            yield Block("", TERM + 1 + indent, page)
        if (
            _UNDERLINE.fullmatch(after.text)
            and any(map(str.isalpha, text))
            and len(text) <= min(100, len(after.text) + 3)
        ):
            terms, underline = [], after
            yield Block(text, underlines.setdefault(after.text[0], len(underlines) + 1), page)
            continue
        opens = bool(before.level) or before.text[-1:] in ".:" or before.indent > indent  # a paragraph
        is_listed = bool(_ENTRY.match(before.text))
        term = rest = ""
        if text and (opens or is_listed or before is last_term):
            term, rest = _term(line, after, beyond, is_listed)
        if term:
            terms.append(indent)
            last_term = None if rest else line
            yield Block(term, TERM + 1 + indent, page)
            text = rest
        elif opens and not terms and is_setting(text):
            yield Block(text, TERM, page)
            continue
        # Under a term, the indent has said what it had to, and would only cost tokens.
        body = " ".join(re.sub(r"^o(?=  |$)", "-", text).split()) if terms else line.raw
        yield Block(body + "\n", page=page)


def _with_aliases(lines: Iterable[TextLine]) -> list[TextLine]:
    """An option's spellings, such as "-w seconds" above "--wait=seconds", share one line and so one definition."""
    joined = [_BLANK]
    for line in lines:
        before = joined[-1]
        if _OPTION.fullmatch(line.raw) and _OPTION.fullmatch(before.raw) and line.indent == before.indent:
            line = TextLine(f"{joined.pop().raw}, {line.text}", line.page)
        joined.append(line)
    return joined


def _term(line: TextLine, after: TextLine, beyond: TextLine, is_listed: bool) -> tuple[str, str]:
    """The term that a line opens, if any, and the start of its definition on the same line."""
    text = line.text.replace("\t", "   ")
    following = after if after.text else beyond
    hangs = following.text and not following.level and following.indent >= line.indent + 2
    if _BULLET.match(text):
        return "", ""
    if (entry := _ENTRY.match(text)) and (hangs or is_listed or len(entry[2]) > 2):
        return entry[1], text[entry.end() :]
    is_close = after.text and not _BULLET.match(after.text)
    is_short = len(text) <= 60 and len(text.split()) <= 6 and text[-1] not in ".,;{(\\"
    is_label = text.endswith(":") and text[0].isalpha() and not is_setting(text)  # "Example:" belongs to its entry
    if hangs and (is_close or text.isupper()) and is_short and not is_label:
        return " ".join(text.split()), ""
    return "", ""


def _with_tables(lines: list[TextLine]) -> Iterator[TextLine]:
    """Three or more lines with the same number of cells are a table. One may go on after a gap or a page's end."""
    names: TableRow = []
    end = table_end = 0
    while (at := end) < len(lines):
        first = lines[at].cells()
        width, end = len(first), at + 1
        if width < 2 or _RULE.fullmatch(lines[at].raw):
            yield lines[at]
            continue
        while end < len(lines) and (len(lines[end].cells()) == width or _RULE.fullmatch(lines[end].raw)):
            end += 1
        rows = [line for line in lines[at:end] if not _RULE.fullmatch(line.raw)]
        goes_on = len(names) == width and at - table_end <= 3 and (first == names or not is_header(first))
        if not goes_on:
            if len(rows) < 3 or not is_header(first) or not _aligned(rows, first):
                yield from lines[at:end]
                continue
            names = first if heads([row.cells() for row in rows]) else [""] * width
        for row in rows:
            if row.cells() != names:
                yield TextLine(record(names if any(names) else [], row.cells()), row.page, alone=True)
        table_end = end


def _aligned(rows: list[TextLine], names: TableRow) -> bool:
    """Justified prose has double spaces too, but they do not line up. Nor is a list of options a table."""
    rows = rows[:10]
    if _ENTRY.match(rows[0].text) or any(len(name.split()) > 5 for name in names):
        return False
    if all("|" in row.text for row in rows):
        return True
    if len({name[:1].islower() for name in names}) > 1:  # "getty  The login program" is a row, not names
        return False
    if all("\t" in row.text for row in rows):
        return True
    gaps = [{at for gap in re.finditer(r"(?<=\S) {2,}(?=\S)", row.raw) for at in range(*gap.span())} for row in rows]
    return bool(set.intersection(*gaps))
