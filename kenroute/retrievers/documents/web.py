"""HTML as a browser shows it, and Markdown by way of HTML."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bs4 import BeautifulSoup, NavigableString, ParserRejectedMarkup, Tag
from markdown_it import MarkdownIt
from soupsieve import SelectorSyntaxError

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import (
    CELL,
    MAX_FILE_BYTES,
    TERM,
    Block,
    Skip,
    paragraph,
    sections,
    table_blocks,
)
from kenroute.textfiles import read_text

_FRONT_MATTER = re.compile(r"---[ \t]*\n(?=[\w-]+:)(.{0,5000}?)\n(?:---|\.\.\.)[ \t]*\n", re.DOTALL)
_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "title", "iframe", "datalist"}
_HIDING = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*hidden|(?:opacity|font-size)\s*:\s*0[a-z%]*\s*(?:[;!]|$)", re.I
)
_NAVIGATION = {"navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "toc", "menu"}  # classes, for <nav>
_BOXES = {"admonition", "note", "tip", "important", "caution", "warning"}  # classes, for <aside>
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = re.compile(
    r"p|div|[uod]l|dd|table|tr|pre|blockquote|section|article|aside|header|footer|main|details|summary|.*caption"
)
_INLINE_TAG = re.compile(
    r"<(?:[!?]|/?(?:a|abbr|b|br|code|del|details|div|em|font|i|img|ins|kbd|li|mark|ol|p|s|script|small|span|strong"
    r"|style|sub|summary|sup|u|ul)[\s/>])",
    re.IGNORECASE,
)
# Browsers read these control codes as Windows-1252, whatever a page declares.
_CONTROLS = {code: html.unescape(f"&#{code};") for code in range(128, 160)}
_MAX_SPAN = 100  # columns or rows that one cell may cover


def read_html(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    page = _parse(read_text(path, MAX_FILE_BYTES, html=True).translate(_CONTROLS))
    title = _line(page.title) if page.title else ""
    return _sections(page, title, spaces=r"\s+")


def read_markdown(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    text, title = read_text(path, MAX_FILE_BYTES), ""
    if front := _FRONT_MATTER.match(text):
        named = re.search(r"^title:(.*)", front[1], re.MULTILINE)
        text, title = text[front.end() :], named[1].strip(" \t\"'") if named else ""
    markdown = MarkdownIt(options_update={"maxNesting": 100}).enable("table")
    tokens = markdown.parse(text)
    for token in tokens:
        for child in token.children or ():
            if child.type == "html_inline" and not _INLINE_TAG.match(child.content):
                child.type = "text"  # a placeholder, as in "ssh <host>"
    return _sections(_parse(markdown.renderer.render(tokens, markdown.options, {})), title, spaces=r"[ \t]+")


def _parse(markup: str) -> BeautifulSoup:
    try:
        # The leading tag stops Beautiful Soup from warning that the page looks like XML or a file name.
        return BeautifulSoup("<p></p>" + markup, "lxml")
    except ParserRejectedMarkup:
        raise InputError("it is not valid HTML") from None


def _sections(page: BeautifulSoup, title: str, spaces: str) -> Iterator[Passage]:
    for tag in _unseen(page):
        tag.extract()
    for tag in page.find_all("br"):
        tag.replace_with("\u2028")  # a line's end that outlives the collapse of white space
    for section in sections(_blocks(page, re.compile(spaces.replace(r"\s", r"[^\S\u2028]"))), title):
        text = re.sub(r" ?\u2028\s*", "\n", section.text)
        paragraphs = (part.strip() for part in text.split("\n\n"))
        yield Passage("\n\n".join(filter(None, paragraphs)), title=section.title)


def _unseen(page: BeautifulSoup) -> list[Tag]:
    found = [
        tag
        for tag in page.find_all()
        if tag.name in _UNSEEN
        or tag.has_attr("hidden")
        or tag.get("role") == "navigation"
        or _NAVIGATION.intersection(tag.get_attribute_list("class"))
        or (tag.name == "dialog" and not tag.has_attr("open"))
        or (tag.name == "a" and tag.get_text().strip() in ("¶", "#"))  # a link to its own heading
        or _HIDING.search(str(tag.get("style", "")))
    ]
    for style in page.find_all("style", media=lambda media: media != "print"):
        for selector in _hiding_selectors(style.get_text()):
            with suppress(SelectorSyntaxError, NotImplementedError):  # a browser passes over such a rule too
                found += page.select(selector)
    return [tag for tag in found if tag.name not in ("html", "body")]  # a script would show those


def _hiding_selectors(css: str) -> Iterator[str]:
    """Of the rules outside any @media block, which holds only for printers or small screens."""
    depth, selector, last = 0, "", ""
    for piece in re.split(r"([{}])", re.sub(r"/\*.*?(?:\*/|\Z)", "", css, flags=re.DOTALL)):
        if piece == "{":
            depth, selector = depth + 1, last.rpartition(";")[2].strip()
        elif piece == "}":
            depth -= 1
            if depth == 0 and _HIDING.search(last.strip()):
                yield selector
        last = piece


def _blocks(page: BeautifulSoup, spaces: re.Pattern[str]) -> Iterator[Block]:
    waiting: list[object] = [page]  # a stack, since unclosed tags nest too deeply for recursion
    while waiting:
        node = waiting.pop()
        if isinstance(node, Block):
            yield node
        elif type(node) is NavigableString:  # its subclasses are comments and declarations
            yield Block(spaces.sub(" ", node))
        elif isinstance(node, Tag):
            waiting += reversed(_parts(node))


def _parts(tag: Tag) -> list[object]:
    """What stands for a tag, in order: blocks, and nodes that are still to be read."""
    if tag.name in _HEADINGS and _in_box(tag):  # "Note" heads its box, and not the text after the box
        return [Block(f"\n\n{_line(tag).rstrip(':')}:\n")]
    if tag.name in _HEADINGS:
        return [Block(_line(tag), _HEADINGS[tag.name])]
    if tag.name == "pre":
        return [Block(f"\n\n{tag.get_text()}\n\n")]
    if tag.name == "table" and (rows := _table(tag)) is not None:
        return [*rows]
    if tag.name == "dl":
        return _definitions(tag)
    if tag.name in ("ul", "ol"):
        return _items(tag)
    if (term := _term(tag)) and not tag.find_parent(("li", "dd", "td")):
        return [term]
    if tag.name == "hr":
        return [Block("", TERM)]
    if tag.name in ("td", "th") and tag.find_previous_sibling(("td", "th")):
        return [Block(CELL), *tag.contents]
    if _BLOCKS.fullmatch(tag.name):
        return [Block("\n\n"), *tag.contents, Block("\n\n")]
    return [*tag.contents]


def _in_box(heading: Tag) -> bool:
    box = heading.parent
    return box is not None and (box.name == "aside" or bool(_BOXES.intersection(box.get_attribute_list("class"))))


def _term(node: object) -> Block | None:
    """The term that a paragraph is, if it is all bold or only a setting's name."""
    if not isinstance(node, Tag) or node.name != "p" or len(line := _line(node)) >= 100:
        return None
    bold = "".join(_line(inner) for inner in node.find_all(("b", "strong"), recursive=False))
    term = paragraph(line, emphasised=bold.replace(" ", "") == line.replace(" ", ""))
    return term if term.level else None


def _line(tag: Tag) -> str:
    return " ".join(tag.get_text().split())


def _items(tag: Tag) -> list[object]:
    start = str(tag.get("start", ""))
    number = int(start) if start.isdecimal() and len(start) < 10 else 1
    parts: list[object] = [Block("\n\n")]
    for child in tag.contents:
        if isinstance(child, Tag) and child.name == "li":
            inside = [node for node in child.contents if isinstance(node, Tag) or str(node).strip()]
            label = f"{number}. " if tag.name == "ol" else "- "
            if len(inside) > 1 and (term := _term(inside[0])):  # an item with a heading of its own
                heading = Block(label.lstrip("- ") + term.text, TERM + 20)
                parts += [heading, *inside[1:], Block("", heading.level)]
            elif inside and isinstance(inside[0], Tag) and inside[0].name == "p":  # it stays on its number's line
                parts += [Block(label), *inside[0].contents, *inside[0].next_siblings, Block("\n")]
            else:
                parts += [Block(label), *child.contents, Block("\n")]
            number += 1
        elif isinstance(child, Tag) or child.get_text().strip():
            parts.append(child)
    return [*parts, Block("\n\n")]


def _definitions(tag: Tag) -> list[object]:
    level = TERM + 1 + len(tag.find_parents("dl", limit=10))
    for group in tag.find_all("div", recursive=False):
        group.unwrap()
    parts: list[object] = []
    terms: list[str] = []  # several may share a definition
    for child in tag.contents:
        if isinstance(child, Tag) and child.name == "dt":
            terms.append(_line(child))
        elif isinstance(child, Tag) and terms:
            parts += [Block(", ".join(terms), level), child]
            terms = []
        else:
            parts.append(child)
    return [*parts, Block("", level), Block("".join(f"\n\n{term}" for term in terms) + "\n\n")]


def _table(tag: Tag) -> list[Block] | None:
    """None for a table that only lays out the page."""
    if tag.find(("table", *_HEADINGS)):
        return None
    rows = [cells for row in tag.find_all("tr") if (cells := row.find_all(("td", "th")))]
    if len(rows) < 2 or max(map(len, rows)) < 2:
        return None
    for inner in tag.find_all(("p", "li", "div")):
        inner.append(" ")
    grid: list[dict[int, str]] = [{} for _ in rows]
    for number, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in grid[number]:
                column += 1
            for below in grid[number : number + _span(cell, "rowspan")]:
                below.update(dict.fromkeys(range(column, column + _span(cell, "colspan")), _line(cell)))
    heads = [all(c.name == "th" or c.find_parent("thead") or not _line(c) for c in cells) for cells in rows]
    header_rows = heads.index(False) if False in heads else 0
    stated = header_rows or tag.find("th")  # with a heading on each row, there are no column names
    blocks = table_blocks(
        ([row.get(column, "") for column in range(max(row) + 1)] for row in grid), header_rows if stated else None
    )
    if tag.caption:
        return [Block(_line(tag.caption), TERM + 50), *blocks, Block("", TERM + 50)]
    return blocks


def _span(cell: Tag, name: str) -> int:
    span = str(cell.get(name, "1"))[:3]
    return min(max(int(span), 1), _MAX_SPAN) if span.isdecimal() else 1
