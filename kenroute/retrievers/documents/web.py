"""HTML as a browser shows it, and Markdown by way of HTML."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

from markdown_it import MarkdownIt

from kenroute.markup.typography import numeral
from kenroute.records import Passage
from kenroute.retrievers.documents.plain import read_plain
from kenroute.retrievers.documents.sections import (
    CELL,
    MAX_FILE_BYTES,
    TERM,
    Allowance,
    Block,
    Skip,
    TooIntricate,
    paragraph,
    sections,
    table_blocks,
)
from kenroute.retrievers.documents.showing import BLOCK, LINE_END, set_apart, shown, text_of
from kenroute.textfiles import read_text

Part = Block | Element | str
_FRONT_MATTER = re.compile(r"---[ \t]*\n(?=[\w-]+:)(.{0,5000}?)\n(?:---|\.\.\.)[ \t]*\n", re.DOTALL)
_BOXES = {"admonition", "note", "tip", "important", "caution", "warning"}  # classes, for <aside>
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_INLINE_TAG = re.compile(
    r"<(?:[!?]|/?(?:a|abbr|b|br|code|del|details|div|em|font|i|img|ins|kbd|li|mark|ol|p|s|script|small|span|strong"
    r"|style|sub|summary|sup|u|ul|strike|ruby|r[pt]|math|m(?:[ino]|row|frac|sqrt|sub|sup))[\s/>]|input\s)",
    re.IGNORECASE,
)
# Browsers read these control codes as Windows-1252, whatever a page declares.
_CONTROLS = {code: html.unescape(f"&#{code};") for code in range(128, 160)}
_MAX_NESTING = 40  # in Markdown, where a list and its item are two levels


def read_html(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    markup = read_text(path, MAX_FILE_BYTES, html=True)
    return _Reader(source, skip, spaces=rf"[^\S{LINE_END}]+").read(markup.translate(_CONTROLS))


def read_markdown(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    text, title = read_text(path, MAX_FILE_BYTES), ""
    if front := _FRONT_MATTER.match(text):
        named = re.search(r"^title:(.*)", front[1], re.MULTILINE)
        text, title = text[front.end() :], named[1].strip(" \t\"'") if named else ""
    markdown = MarkdownIt(options_update={"maxNesting": _MAX_NESTING}).enable(["table", "strikethrough"])
    allowance = Allowance(50_000 + len(text) // 2)  # ordinary text takes far fewer steps

    def step(*state: object) -> bool:
        allowance.spend(1)
        return False

    markdown.inline.ruler.before("text", "step", step)
    markdown.block.ruler.before("table", "step", step, {"alt": ["paragraph", "blockquote", "reference"]})
    try:
        tokens = markdown.parse(re.sub(r"(?m)^(?=\[\^\w+\]:)", r"\\", text))  # a footnote is not a link's address
    except TooIntricate:
        skip(f"{source}, formatting", "it is too intricate, so the file is read as plain text")
        return read_plain(path, source, skip)
    if any(token.level >= _MAX_NESTING - 1 for token in tokens):
        skip(f"{source}, deepest lists or quotes", "they nest too deeply; indent them less")
    for token in tokens:
        for child in token.children or ():
            if child.type == "html_inline" and not _INLINE_TAG.match(child.content):
                child.type = "text"  # a placeholder, as in "ssh <host>"
            elif child.attrs:  # an address may be long, and used again and again
                child.attrs = {"href": str(child.attrs.get("href"))[:1]}
    markup = markdown.renderer.render(tokens, markdown.options, {})
    for tag in ("script", "style", "title", "textarea", "template", "iframe", "select", "nav"):
        if f"</{tag}" not in markup:  # it is only being mentioned, and would swallow the rest
            markup = markup.replace(f"<{tag}>", f"&lt;{tag}>")
    return _Reader(source, skip, spaces=r"[ \t]+").read(markup, title)


class _Reader:
    def __init__(self, source: str, skip: Skip, spaces: str) -> None:
        self._source, self._skip = source, skip
        self._spaces = re.compile(spaces)

    def read(self, markup: str, title: str = "") -> Iterator[Passage]:
        self._spans = Allowance(2_000_000 + 20 * len(markup))  # characters that the tables may grow to
        root, own_title = shown(markup, self._leave_out)
        for section in sections(self._blocks(root), title or own_title):
            text = re.sub(rf" ?{LINE_END}\s*", "\n", section.text)
            paragraphs = (part.strip() for part in text.split("\n\n"))
            yield replace(section, text="\n\n".join(filter(None, paragraphs)))

    def _leave_out(self, part: str, why: str) -> None:
        self._skip(f"{self._source}, {part}", why)

    def _blocks(self, root: Element) -> Iterator[Block]:
        waiting: list[tuple[Part, tuple[str, ...]]] = [(root, ())]  # each with the tags around it
        spaced = False  # a space ends the text so far
        while waiting:
            part, around = waiting.pop()
            if isinstance(part, Element):
                inside = (*around, part.tag)
                waiting += [(inner, inside) for inner in reversed(self._parts(part, around))]
                continue
            if isinstance(part, str):
                text = self._spaces.sub(" ", part)
                part = Block(text.lstrip(" ") if spaced else text)
            spaced = part.text.endswith((" ", "\n")) if part.text else spaced
            yield part

    def _parts(self, element: Element, around: tuple[str, ...]) -> list[Part]:
        """What stands for an element, in order: blocks, and what is still to be read."""
        tag = element.tag
        if tag in _HEADINGS:
            return [Block(_line(element), _HEADINGS[tag])]
        if tag == "pre":
            return [Block(f"\n\n{text_of(element)}\n\n")]
        if tag == "table" and (rows := self._table(element)) is not None:
            return rows
        if tag == "dl":
            return _definitions(element, TERM + 1 + min(around.count("dl"), 10))
        if tag in ("ul", "ol"):
            return _items(element)
        if (term := _term(element)) and not {"ul", "ol", "dd", "td"}.intersection(around):
            return [term]
        if tag == "hr":
            return [Block("", TERM)]
        if tag == "tr":
            for cell in _cells(element)[1:]:
                cell.text = CELL + (cell.text or "")
        parts = _contents(element)
        if tag == "aside" or _BOXES.intersection(element.get("class", "").split()):
            parts = [_in_box(part) for part in parts]
        return [Block("\n\n"), *parts, Block("\n\n")] if BLOCK.fullmatch(tag) else parts

    def _table(self, table: Element) -> list[Part] | None:
        """None for a table that only lays out the page."""
        if any(inner.tag == "table" or inner.tag in _HEADINGS for inner in table.iterfind(".//*")):
            return None
        rows = [cells for row in table.iter("tr") if (cells := _cells(row))]
        if len(rows) < 2 or max(map(len, rows)) < 2:
            return None
        for inner in table.iter():
            if inner.tag == "ol":
                for item, label in _labels(inner).items():
                    item.text = label + (item.text or "")
            if BLOCK.fullmatch(inner.tag):
                set_apart(inner)
        try:
            grid = _grid(rows, self._spans)
        except TooIntricate:
            self._leave_out("a table's columns", "its cells span too many, so its rows are read as plain text")
            return None
        in_head = set(table.iterfind(".//thead//td"))
        heads = [all(cell.tag == "th" or cell in in_head or not _line(cell) for cell in cells) for cells in rows[:10]]
        header_rows = heads.index(False) if False in heads else 0
        stated = header_rows or table.find(".//th") is not None  # with a heading on each row, no column has a name
        blocks = table_blocks(grid, header_rows if stated else None)
        for cells in rows:
            for cell in cells:
                cell.text, cell[:] = "", []
        if caption := _line(table):  # with any text that stands outside the cells
            return [Block(caption, TERM + 50), *blocks, Block("", TERM + 50)]
        return [*blocks]


def _contents(element: Element) -> list[Part]:
    parts: list[Part] = [element.text] if element.text else []
    for child in element:
        parts += [child, child.tail] if child.tail else [child]
    return parts


def _filled(element: Element) -> list[Part]:
    return [part for part in _contents(element) if not isinstance(part, str) or part.strip()]


def _in_box(part: Part) -> Part:
    """A heading such as "Note" heads its box, and not the text after the box."""
    if isinstance(part, Element) and part.tag in _HEADINGS:
        return Block(f"\n\n{_line(part).rstrip(':')}:\n")
    return part


def _term(part: Part) -> Block | None:
    """The term that a paragraph is, if it is all bold or only a setting's name."""
    if not isinstance(part, Element) or part.tag != "p" or len(line := _line(part)) >= 100:
        return None
    bold = "".join(_line(inner) for inner in part if inner.tag in ("b", "strong"))
    term = paragraph(line, emphasised=bold.replace(" ", "") == line.replace(" ", ""))
    return term if term.level else None


def _line(element: Element) -> str:
    return " ".join(text_of(element).split())


def _number(element: Element, name: str, default: int) -> int:
    found = re.match(r"\s*(-?[0-9]{1,9})", element.get(name, ""))
    return int(found[1]) if found else default


def _labels(element: Element) -> dict[Element, str]:
    """The number or bullet of each item of a list."""
    items = element.findall("li")
    if element.tag == "ul":
        return dict.fromkeys(items, "- ")
    step = -1 if "reversed" in element.attrib else 1
    number = _number(element, "start", len(items) if step < 0 else 1)
    labels = {}
    for item in items:
        number = _number(item, "value", number)
        labels[item] = numeral(number, item.get("type") or element.get("type", "")) + ". "
        number += step
    return labels


def _items(element: Element) -> list[Part]:
    labels = _labels(element)
    parts: list[Part] = [Block("\n\n")]
    for item in _filled(element):
        if not (isinstance(item, Element) and (label := labels.get(item))):
            parts.append(item)
            continue
        first, *rest = _filled(item) or [""]
        if rest and (term := _term(first)):  # an item with a heading of its own
            heading = Block(label.removeprefix("- ") + term.text, TERM + 20)
            parts += [heading, *rest, Block("", heading.level)]
            continue
        if isinstance(first, Element) and first.tag == "p":  # it stays on its number's line
            first.tag, item.text = "span", ""
        parts += [Block(label), *_contents(item), Block("\n")]
    return [*parts, Block("\n\n")]


def _definitions(element: Element, level: int) -> list[Part]:
    parts: list[Part] = []
    terms: list[str] = []  # several may share a definition
    for group in _contents(element):
        for child in _contents(group) if isinstance(group, Element) and group.tag == "div" else [group]:
            if isinstance(child, Element) and child.tag == "dt":
                terms.append(_line(child))
            elif isinstance(child, Element) and terms:
                parts += [Block(", ".join(terms), level), child]
                terms = []
            else:
                parts.append(child)
    return [*parts, Block("", level), Block("".join(f"\n\n{term}" for term in terms) + "\n\n")]


def _cells(row: Element) -> list[Element]:
    return [cell for cell in row if cell.tag in ("td", "th")]


def _grid(rows: list[list[Element]], allowance: Allowance) -> list[list[str]]:
    """Each cell's text in every place that it spans."""
    grid: list[dict[int, str]] = [{} for _ in rows]
    starts = set()  # the other columns only repeat their neighbours
    for number, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in grid[number]:
                column += 1
            starts.add(column)
            text, width = _line(cell), min(max(_number(cell, "colspan", 1), 1), 1000)
            height = abs(_number(cell, "rowspan", 1)) or len(rows)
            spanned = grid[number : number + height]
            allowance.spend(5 * width * len(spanned) + column * (len(spanned) - 1))
            for row in spanned:
                row.update(dict.fromkeys(range(column, column + width), text))
    table = [[row.get(column, "") for column in range(max(row) + 1) if column in starts] for row in grid]
    allowance.spend(sum(len(cell) for row in table for cell in row))
    return table
