"""HTML as a browser shows it, and Markdown by way of HTML."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from xml.etree.ElementTree import Element

from bs4.dammit import EncodingDetector, UnicodeDammit
from markdown_it import MarkdownIt

from kenroute.markup.allowance import Allowance, TooIntricate
from kenroute.markup.typography import numeral
from kenroute.records import Passage
from kenroute.retrievers.documents.plain import read_plain
from kenroute.retrievers.documents.sections import CELL, TERM, Block, File, paragraph, sections
from kenroute.retrievers.documents.showing import BLOCK, LINE_END, line_of, prefix, rewrite, shown, text_of
from kenroute.retrievers.documents.tables import TableRow, table_blocks

Tags = tuple[str, ...]
_FRONT_MATTER = re.compile(r"---[ \t]*\n(?=[\w-]+:)(.{0,5000}?)\n(?:---|\.\.\.)[ \t]*\n", re.DOTALL)
_BOXES = {"admonition", "note", "tip", "important", "caution", "warning"}  # classes, for <aside>
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_INLINE_TAG = re.compile(
    r"<(?:[!?]|/?(?:a|abbr|b|br|code|del|details|div|em|font|i|img|ins|kbd|li|mark|ol|p|s|script|small|span|strong"
    r"|style|sub|summary|sup|u|ul|strike|ruby|r[pt]|math|m(?:[ino]|row|frac|sqrt|sub|sup))[\s/>]|input\s)",
    re.IGNORECASE,
)
_OPERATOR = re.compile(r"(?<=\d)\*+(?=\d)|(?<=[a-z\d])\*(?=[a-z\d])")  # as emphasis, it would make 234 of 2*3*4
_USUAL_CHARSET = re.compile(r"utf|iso.?8859.1$|latin.?1$|windows-1252|(us-)?ascii")  # often declared wrongly
# Browsers read these control codes as Windows-1252, whatever a page declares.
_CONTROLS = {code: html.unescape(f"&#{code};") for code in range(128, 160)}
_MAX_NESTING = 40  # in Markdown, where a list and its item are two levels


def read_html(file: File) -> Iterator[Passage]:
    data = file.data()
    charset = EncodingDetector.find_declared_encoding(data, is_html=True)
    if charset and not _USUAL_CHARSET.match(charset):
        markup = str(UnicodeDammit(data, is_html=True).unicode_markup)
    else:
        markup = file.text()
    return _Page(file, markup.translate(_CONTROLS), rf"[^\S{LINE_END}]+").passages()


def read_markdown(file: File) -> Iterator[Passage]:
    text, title = file.text(), ""
    if front := _FRONT_MATTER.match(text):
        text = text[front.end() :]
        if named := re.search(r"(?m)^title:(.*)", front[1]):
            title = named[1].strip(" \t\"'")
    try:
        markup = _rendered(text, file)
    except TooIntricate:
        file.skip("it is too intricate, so the file is read as plain text", "formatting")
        return read_plain(file)
    for tag in ("script", "style", "title", "textarea", "template", "iframe", "select", "nav"):
        if f"</{tag}" not in markup:  # it is only being mentioned, and would swallow the rest
            markup = markup.replace(f"<{tag}>", f"&lt;{tag}>")
    return _Page(file, markup, r"[ \t]+").passages(title)


def _rendered(text: str, file: File) -> str:
    markdown = MarkdownIt(options_update={"maxNesting": _MAX_NESTING}).enable(["table", "strikethrough"])
    allowance = Allowance(50_000 + len(text) // 2)  # ordinary text takes far fewer steps

    def inline_step(state: Any, silent: bool) -> bool:
        allowance.spend(1)
        if silent or not (operator := _OPERATOR.match(state.src, state.pos)):
            return False
        state.pending += operator[0]
        state.pos = operator.end()
        return True

    def block_step(*state: object) -> bool:
        allowance.spend(2)
        return False

    markdown.inline.ruler.before("text", "step", inline_step)
    markdown.block.ruler.before("table", "step", block_step, {"alt": ["paragraph", "blockquote", "reference"]})
    tokens = markdown.parse(re.sub(r"(?m)^(?=\[\^\w+\]:)", r"\\", text))  # a footnote is not a link's address
    for token in tokens:
        if token.level >= _MAX_NESTING - 1:
            file.skip("they nest too deeply; indent them less", "deepest lists or quotes")
        for child in token.children or ():
            if child.type == "html_inline" and not _INLINE_TAG.match(child.content):
                child.type = "text"  # a placeholder, as in "ssh <host>"
            elif child.attrs:  # an address may be long, and used again and again
                child.attrs = {"href": str(child.attrs.get("href"))[:1]}
    return str(markdown.renderer.render(tokens, markdown.options, {}))


class _Page:
    def __init__(self, file: File, markup: str, spaces: str) -> None:
        self._file, self._markup = file, markup
        self._spaces = re.compile(spaces)
        self._spans = Allowance(2_000_000 + 20 * len(markup))  # characters that the tables may grow to
        self._blocks = [Block("")]
        self._terms: list[str] = []  # that wait for their definition, which several may share
        self._labels: dict[Element, str] = {}  # of the lists' items

    def passages(self, title: str = "") -> Iterator[Passage]:
        root, own_title = shown(self._markup, self._file)
        self._read(root, ("",))
        for section in sections(self._blocks, title or own_title):
            text = re.sub(rf" ?{LINE_END}\s*", "\n", section.text)
            paragraphs = map(str.strip, text.split("\n\n"))
            yield replace(section, text="\n\n".join(filter(None, paragraphs)))

    def _add(self, text: str, level: int = 0) -> None:
        self._blocks.append(Block(text, level))

    def _add_words(self, text: str | None) -> None:
        text = self._spaces.sub(" ", text or "")
        if self._blocks[-1].text[-1:] in " \n":
            text = text.lstrip(" ")
        if text:
            self._add(text)

    def _read(self, element: Element, around: Tags) -> None:
        tag = element.tag
        if tag == "dt" and "dl" in around:
            self._terms.append(line_of(element))
            return
        if self._terms:
            self._add(", ".join(self._terms), _term_level(around))
            self._terms = []
        if tag in _HEADINGS and around[-1] == "aside":  # "Note" heads its box, and not the text after the box
            self._add(f"\n\n{line_of(element).rstrip(':')}:\n")
        elif tag in _HEADINGS:
            self._add(line_of(element), _HEADINGS[tag])
        elif tag == "hr":
            self._add("", TERM)
        elif tag == "pre":
            self._add(f"\n\n{text_of(element)}\n\n")
        elif tag == "table" and (rows := self._table(element)):
            self._blocks += rows
        elif element in self._labels:
            self._item(element, around)
        elif (term := _term(element)) and {"ul", "ol", "dd", "td"}.isdisjoint(around):
            self._add(term, TERM)
        elif tag in BLOCK:
            self._add("\n\n")
            self._contents(element, around)
            self._add("\n\n")
        else:
            self._contents(element, around)

    def _contents(self, element: Element, around: Tags) -> None:
        tag = element.tag
        around += (tag,)
        if _BOXES.intersection(element.get("class", "").split()):
            around += ("aside",)
        if tag in ("ul", "ol"):
            self._labels |= _labels(element)
        elif tag == "tr":
            for cell in _cells(element)[1:]:
                prefix(cell, CELL)
        self._add_words(element.text)
        for child in element:
            self._read(child, around)
            if child not in self._labels or not str(child.tail).isspace():
                self._add_words(child.tail)
        if tag == "dl":
            self._add("", _term_level(around))
            self._add("\n\n".join(self._terms))
            self._terms = []

    def _item(self, item: Element, around: Tags) -> None:
        label, term = self._labels[item], ""
        first = item.find("*")
        if first is not None and first.tag == "p" and str(item.text).isspace():
            term = _term(first)
            first.tag, item.text = "span", ""  # it stays on its number's line
            if term and term != line_of(item):  # an item with a heading of its own
                rewrite(first, "")
                self._add(label.removeprefix("- ") + term, TERM + 20)
                self._contents(item, around)
                self._add("", TERM + 20)
                return
        self._add(label)
        self._contents(item, around)
        self._add("\n")

    def _table(self, table: Element) -> list[Block]:
        """Nothing for a table that only lays out the page."""
        if len(table.findall("tr/th") + table.findall("*/tr/th")) > 1:
            for inner in table.findall(".//table"):
                for row in inner.findall(".//tr"):
                    rewrite(row, f"({' '.join(map(line_of, row))}) ")
        elif any(inner.tag == "table" or inner.tag in _HEADINGS for inner in table.iterfind(".//*")):
            return []
        rows = list(filter(None, map(_cells, table.iter("tr"))))
        if len(rows) < 2 or max(map(len, rows)) < 2:
            return []
        for numbered in table.iter("ol"):
            for item, label in _labels(numbered).items():
                prefix(item, label)
        try:
            grid = _grid(rows, self._spans)
        except TooIntricate:
            self._file.skip("its cells span too many, so its rows are read as plain text", "a table's columns")
            return []
        in_head = set(table.iterfind(".//thead//td"))
        heads = [all(cell.tag == "th" or cell in in_head or not line_of(cell) for cell in cells) for cells in rows[:10]]
        header_rows = heads.index(False) if False in heads else 0
        stated = header_rows or table.find(".//th") is not None  # with a heading on each row, no column has a name
        blocks = table_blocks(grid, header_rows if stated else None)
        for cells in rows:
            for cell in cells:
                rewrite(cell, "")
        if caption := line_of(table):  # with any text that stands outside the cells
            return [Block(caption, TERM + 50), *blocks, Block("", TERM + 50)]
        return blocks


def _term_level(around: Tags) -> int:
    return TERM + min(around.count("dl"), 11)


def _term(element: Element) -> str:
    """The term that a paragraph is, if it is all bold or only a setting's name."""
    if element.tag != "p" or len(line := line_of(element)) >= 100:
        return ""
    bold = "".join(line_of(inner) for inner in element if inner.tag in ("b", "strong"))
    is_bold = bold.replace(" ", "") == line.replace(" ", "")
    return line if paragraph(line, is_bold).level else ""


def _number(element: Element, name: str, default: int) -> int:
    found = re.match(r"\s*(-?[0-9]{1,9})", element.get(name, ""))
    return int(found[1]) if found else default


def _labels(element: Element) -> dict[Element, str]:
    """The number or bullet of each item of a list."""
    labels = dict.fromkeys(element.findall("li"), "- ")
    if element.tag == "ol":
        step = -1 if "reversed" in element.attrib else 1
        number = _number(element, "start", len(labels) if step < 0 else 1)
        for item in labels:
            number = _number(item, "value", number)
            labels[item] = numeral(number, item.get("type") or element.get("type", "")) + ". "
            number += step
    return labels


def _cells(row: Element) -> list[Element]:
    return [cell for cell in row if cell.tag in ("td", "th")]


def _grid(rows: list[list[Element]], allowance: Allowance) -> list[TableRow]:
    """Each cell's text in every place that it spans."""
    grid: list[dict[int, str]] = [{} for _ in rows]
    starts = set()  # the other columns only repeat their neighbours
    for number, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in grid[number]:
                column += 1
            starts.add(column)
            width = min(max(_number(cell, "colspan", 1), 1), 1000)
            height = abs(_number(cell, "rowspan", 1)) or len(rows)
            spanned = grid[number : number + height]
            allowance.spend(5 * width * len(spanned) + column * (len(spanned) - 1))
            across = dict.fromkeys(range(column, column + width), line_of(cell))
            for row in spanned:
                row.update(across)
    table = [[row.get(column, "") for column in range(max(row) + 1) if column in starts] for row in grid]
    allowance.spend(sum(len(cell) for row in table for cell in row))
    return table
