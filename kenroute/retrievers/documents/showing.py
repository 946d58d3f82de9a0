"""Parsing a page, and rewriting its tree so that it holds the text that a browser shows and no other."""

import re
from itertools import cycle
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder

from lxml import etree

from kenroute.errors import InputError
from kenroute.markup.rich_text import in_font
from kenroute.markup.typography import check_box, lowered, note_mark, raised, struck
from kenroute.retrievers.documents.sections import File
from kenroute.retrievers.documents.styles import ZERO, Style, cascade

LINE_END = "\u2028"  # it outlives the collapse of white space
BLOCK = frozenset(
    """p div ul ol dl dd dt li table tr pre blockquote section article aside header footer main details summary caption
    figcaption address center figure form fieldset legend dialog h1 h2 h3 h4 h5 h6 text""".split()  # noqa: SIM905
)
_APART = BLOCK | {"button", "label", "textarea"}
_CELLS = ("cell", "gridcell", "columnheader", "rowheader")  # roles
_UNSEEN = re.compile(
    r"script|style|template|noscript|nav|title|datalist|rp|desc|defs|symbol|metadata|annotation.*|mphantom|audio|video"
)
_NAVIGATION = {"navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "toc", "menu"}  # classes, for <nav>
_NOTE = re.compile(r"note|\bfn|ref\b|reference|cit")  # in a class
_FORMULAS = re.compile("m(?:su[bp]|subsup|under|over|underover|multiscripts|frac|root|fenced)")
_AROUND = {"msqrt": "√({})", "mtr": "[{}]", "mtd": " {} ", "rt": "({})", "q": "“{}”"}
_MAX_DEPTH = 120  # unclosed tags nest too deeply for recursion


class _Builder:
    """A tree of limited depth. At the limit, the inner half of the open elements are closed early."""

    def __init__(self, end_tags: int) -> None:
        self._tree = TreeBuilder()
        self._depth = self._unclosed = 0  # in the tree, and in the page
        self._max_unclosed = 300_000_000 // (end_tags + 1)  # libxml2 looks through them all at each stray end tag
        self._root = self._tree.start("html", {})
        self.data = self._tree.data

    def start(self, tag: str, attributes: Any) -> None:
        self._unclosed += 1
        if self._unclosed > self._max_unclosed:
            raise InputError("it has too many tags that are never closed; open it in a browser and save it again")
        if self._depth == _MAX_DEPTH:
            while self._depth > _MAX_DEPTH // 2:
                self._leave()
        self._depth += 1
        self._tree.start(tag.removeprefix("mml:"), dict(attributes))

    def end(self, tag: str) -> None:
        self._unclosed -= 1
        if self._depth:
            self._leave()

    def close(self) -> Element:
        self._tree.end("html")
        return self._root

    def _leave(self) -> None:
        self._depth -= 1
        self._tree.end("")


def shown(markup: str, file: File) -> tuple[Element, str]:
    """The page's tree and its title."""
    parser = etree.HTMLParser(target=_Builder(markup.count("</")), huge_tree=True)
    parser.feed(markup or " ")
    root: Element = parser.close()
    title = root.findtext(".//head/title", "")
    styles = cascade(root, len(markup), file)

    def show(element: Element, outer: _Inherited) -> None:
        tag, style = element.tag, styles.get(element, {})
        if tag in ("html", "body"):  # a script would show those two
            style.pop("visibility", None)
        elif _is_gone(element, style):
            rewrite(element, "")
            return
        if tag in ("iframe", "frame", "object", "embed"):  # libxml2 puts all that follows an <embed> inside it
            address = element.get("src") or element.get("data", "")
            file.skip("index its content as a file", f"frame {address}"[:80].strip())
        state = _inherit(element, style, outer)
        if (own := _own_text(element)) is not None:
            rewrite(element, own if state.visible else "")
            return
        element.text = state.shown(element.text)
        for child in element:
            child.tail = state.shown(child.tail)
            show(child, state)
        _spell(element, style, state)
        if state.struck and not outer.struck:
            _strike(element)

    show(root, _Inherited())
    return root, title


def text_of(element: Element) -> str:
    return "".join(element.itertext())


def line_of(element: Element) -> str:
    return " ".join(text_of(element).split())


def prefix(element: Element, text: str) -> None:
    element.text = text + (element.text or "")


def rewrite(element: Element, text: str) -> None:
    element.tag, element.text, element[:] = "span", text, []


class _Inherited(NamedTuple):
    visible: bool = True
    sized: bool = True  # its letters have a size
    struck: bool = False
    in_note: bool = False  # it is all that a link to a place on the page holds
    font: str = ""

    def shown(self, text: str | None) -> str:
        return in_font(text or "", self.font) if self.visible and self.sized else " "


def _own_text(element: Element) -> str | None:
    """What an element shows in place of its content."""
    tag, get = element.tag, element.get
    if tag == "br":
        return LINE_END
    if tag == "iframe":
        return ""
    if tag == "input":
        kind = get("type", "").lower()
        if kind in ("checkbox", "radio"):
            return f" {check_box('checked' in element.attrib)} "
        return "" if kind in ("hidden", "password") else f" {get('value', '')} "
    if tag == "select":
        chosen = element.findall(".//option[@selected]")
        if not chosen and "multiple" not in element.attrib:
            chosen = element.findall(".//option")[:1]
        return f" {', '.join(map(text_of, chosen))} "
    label = get("alt") or get("aria-label")
    if label and tag in ("img", "svg", "i", "span") and not line_of(element):
        return f" {label} "
    return None


def _is_gone(element: Element, style: Style) -> bool:
    tag, classes = element.tag, element.get("class", "").split()
    if _UNSEEN.fullmatch(tag) or element.get("role") == "navigation" or "katex-html" in classes:  # it repeats MathML
        return True
    if tag == "a" and line_of(element) in ("¶", "#"):  # a link to its own heading
        return True
    if _NAVIGATION.intersection(classes) and _is_mostly_links(element):
        return True
    if ZERO.fullmatch(style.get("opacity", "")) and not {"animation", "transition"} & set(style):  # else it fades in
        return True
    closed = element.get("hidden", "until-found") != "until-found" or (tag == "dialog" and "open" not in element.attrib)
    return style.get("display", "none" if closed else "") == "none"


def _is_mostly_links(element: Element) -> bool:
    """A restaurant's menu has the same class as a site's. A bar of links may also name the pages that they lead to."""
    links = [len(text_of(link).split()) for link in element.iterfind(".//a[@href]")]
    return bool(links) and len(text_of(element).split()) <= 2 * sum(links) + 12


def _inherit(element: Element, style: Style, outer: _Inherited) -> _Inherited:
    lined = element.tag in ("del", "s", "strike") or "line-through" in style.get("text-decoration", "")
    in_note = _links_to_note(element) and len(element) == 1 and text_of(element) == text_of(element[0])
    family = style.get("font-family") or element.get("face", "")
    if not (style or lined or in_note or family):
        return outer
    visible, sized = outer.visible, outer.sized
    if style.get("visibility") in ("visible", "hidden", "collapse"):
        visible = style["visibility"] == "visible"
    size = style.get("font", "inherit")
    if ZERO.fullmatch(size) or not re.fullmatch(r"inherit|[\d.]+(?:em|%)", size):
        sized = not ZERO.fullmatch(size)
    font = family.split(",")[0].strip("\"'").title() or outer.font
    return _Inherited(visible, sized, outer.struck or lined, outer.in_note or in_note, font)


def _links_to_note(element: Element) -> bool:
    return element.tag == "a" and "#" in element.get("href", "")


def _spell(element: Element, style: Style, state: _Inherited) -> None:
    """Write out what the element's formatting says."""
    tag = element.tag
    shift = _shift(element, style) if style else ""
    if tag == "sup" or shift == "super":
        linked = any(map(_links_to_note, element.iter()))
        is_note = linked or state.in_note or _NOTE.search(element.get("class", ""))
        rewrite(element, (note_mark if is_note else raised)(text_of(element)))
    elif tag == "sub" or shift == "sub":
        rewrite(element, lowered(text_of(element)))
    elif _FORMULAS.fullmatch(tag) and len(element):
        rewrite(element, _formula(tag, *(line_of(child) for child in element if child.tag != "mprescripts")))
    elif tag in _AROUND:
        rewrite(element, _AROUND[tag].format(text_of(element).strip()))
    elif re.search("decimal|alpha|latin|roman", style.get("list-style", "")):
        element.set("type", style["list-style"])
    display = style.get("display", "")
    is_placed = (tag == "tspan" and element.get("x")) or style.get("float") in ("left", "right")
    is_box = display == "inline-block" and len(element.text or "") > 1  # a single letter is being animated
    if is_placed or is_box or tag in _APART or display in ("block", "table-cell") or element.get("role") in _CELLS:
        _set_apart(element)
    if display.endswith(("flex", "grid")):
        for child in element:
            _set_apart(child)


def _shift(element: Element, style: Style) -> str:
    """A few figures in a size of their own are an exponent however they were moved up."""
    if element.tag not in ("span", "a", "small", "font", "i", "em", "b"):
        return ""
    shift = style.get("vertical-align", "")
    is_up = re.match(r"(text-)?top|0?\.?[1-9]", shift) or style.get("top", "").startswith("-")
    return "super" if is_up and "font" in style and re.fullmatch(r"[-−]?\d{1,3}", text_of(element)) else shift


def _set_apart(element: Element) -> None:
    """Keep its words from running into those around it."""
    prefix(element, " ")
    element.tail = f" {element.tail or ''}"


def _formula(tag: str, base: str = "", *others: str) -> str:
    if tag == "mroot":
        return f"{raised(''.join(others))}√({base})"
    if tag == "mfenced":
        return "(" + ", ".join([base, *others]) + ")"
    if tag == "mfrac":
        return "(" + "/".join(part if part.isalnum() else f"({part})" for part in (base, *others)) + ")"
    shifts = cycle([raised] if tag in ("msup", "mover") else [lowered, raised])
    return base + "".join(next(shifts)(part) for part in others)


def _strike(element: Element) -> None:
    if not any(inner.tag in BLOCK or inner.tag in ("td", "th") for inner in element.iterfind(".//*")):
        element.text, element[:] = struck(text_of(element)), []
        return
    element.text = struck(element.text or "")
    for child in element:
        _strike(child)
        child.tail = struck(child.tail or "")
