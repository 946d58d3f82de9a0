"""Parsing a page, and rewriting its tree so that it holds the text that a browser shows and no other."""

import re
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder

from lxml import etree

from kenroute.errors import InputError
from kenroute.markup.typography import check_box, lowered, note_mark, raised, struck
from kenroute.retrievers.documents.sections import Skip
from kenroute.retrievers.documents.styles import ZERO, Style, cascade

LINE_END = "\u2028"  # it outlives the collapse of white space
BLOCK = re.compile(
    r"p|div|[uod]l|d[dt]|li|table|tr|pre|blockquote|section|article|aside|header|footer|main|details|summary|.*caption"
    r"|address|center|figure|form|fieldset|legend|dialog|h\d|text"
)
_UNSEEN = re.compile(
    r"script|style|template|noscript|nav|title|datalist|rp|desc|defs|symbol|metadata|annotation.*|mphantom|audio|video"
)
_NAVIGATION = {"navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "toc", "menu"}  # classes, for <nav>
_NOTE = re.compile(r"note|\bfn|ref\b|reference|cit")  # in a class
_SCRIPTS = {  # what follows the base, in MathML
    **dict.fromkeys(("msup", "mover"), (raised,)),
    **dict.fromkeys(("msub", "munder"), (lowered,)),
    **dict.fromkeys(("msubsup", "munderover"), (lowered, raised)),
}
_AROUND = {"msqrt": "√({})", "mfenced": "({})", "mtr": "[{}]", "mtd": " {} ", "rt": "({})", "q": "“{}”"}
_LIST_TYPES = {"decimal": "1", "lower-alpha": "a", "upper-alpha": "A", "lower-roman": "i", "upper-roman": "I"}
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


def shown(markup: str, leave_out: Skip) -> tuple[Element, str]:
    """The page's tree and its title. `leave_out` is told of each part that cannot be read, and why."""
    parser = etree.HTMLParser(target=_Builder(markup.count("</")), huge_tree=True)
    parser.feed(markup or " ")
    root: Element = parser.close()
    title = root.findtext(".//head/title", "")
    _Page(cascade(root, len(markup), leave_out), leave_out).show(root, _Inherited())
    return root, title


def text_of(element: Element) -> str:
    return "".join(element.itertext())


@dataclass(frozen=True)
class _Inherited:
    visible: bool = True
    sized: bool = True  # its letters have a size
    struck: bool = False
    in_note: bool = False  # it is all that a link to a place on the page holds


@dataclass
class _Page:
    styles: dict[Element, Style]
    leave_out: Skip

    def show(self, element: Element, outer: _Inherited) -> None:
        tag, style = element.tag, self.styles.get(element, {})
        if tag not in ("html", "body") and _is_gone(element, style):  # a script would show those two
            _replace(element, "")
            return
        state = _inherit(element, style, outer)
        own = self._own_text(element)
        if own is not None:
            _replace(element, own if state.visible else "")
            return
        legible = state.visible and state.sized
        if not legible:
            element.text = " "
        for child in element:
            self.show(child, state)
            if not legible:
                child.tail = " "
        _spell(element, style, state)
        if state.struck and not outer.struck:
            _strike(element)

    def _own_text(self, element: Element) -> str | None:
        """What an element shows in place of its content."""
        tag, get = element.tag, element.get
        if tag == "br":
            return LINE_END
        if tag in ("iframe", "frame", "object", "embed"):
            self.leave_out(f"frame {get('src') or get('data') or ''}"[:80].strip(), "index its content as a file")
            return "" if tag == "iframe" else None  # libxml2 puts all that follows an <embed> inside it
        if tag == "input" and get("type", "").lower() in ("checkbox", "radio"):
            return f" {check_box('checked' in element.attrib)} "
        if tag == "input":
            return "" if get("type", "").lower() in ("hidden", "password") else f" {get('value', '')} "
        if tag == "select":
            options = list(element.iter("option"))
            chosen = [option for option in options if "selected" in option.attrib]
            if not chosen and "multiple" not in element.attrib:
                chosen = options[:1]
            return f" {', '.join(map(text_of, chosen))} "
        label = get("alt") or get("aria-label")
        if label and tag in ("img", "svg", "i", "span") and not text_of(element).strip():
            return f" {label} "
        return None


def _is_gone(element: Element, style: Style) -> bool:
    tag, classes = element.tag, element.get("class", "").split()
    if _UNSEEN.fullmatch(tag) or element.get("role") == "navigation" or "katex-html" in classes:  # it repeats MathML
        return True
    if tag == "a" and text_of(element).strip() in ("¶", "#"):  # a link to its own heading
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
    if not (style or lined or in_note):
        return outer
    visible, sized = outer.visible, outer.sized
    if element.tag not in ("html", "body") and style.get("visibility") in ("visible", "hidden", "collapse"):
        visible = style["visibility"] == "visible"
    if ZERO.fullmatch(size := style.get("font", "inherit")):
        sized = False
    elif not re.fullmatch(r"inherit|[\d.]+(?:em|%)", size):
        sized = True
    return _Inherited(visible, sized, outer.struck or lined, outer.in_note or in_note)


def _links_to_note(element: Element) -> bool:
    return element.tag == "a" and "#" in element.get("href", "")


def _spell(element: Element, style: Style, state: _Inherited) -> None:
    """Write out what the element's formatting says."""
    tag = element.tag
    shift = style.get("vertical-align") if tag in ("span", "a", "small", "font") else None
    if tag == "sup" or shift == "super":
        linked = any(map(_links_to_note, element.iter()))
        is_note = linked or state.in_note or _NOTE.search(element.get("class", ""))
        _replace(element, (note_mark if is_note else raised)(text_of(element)))
    elif tag == "sub" or shift == "sub":
        _replace(element, lowered(text_of(element)))
    elif tag in (*_SCRIPTS, "mfrac", "mroot") and len(element) > 1:
        _replace(element, _formula(tag, *(text_of(child).strip() for child in element)))
    elif tag in _AROUND:
        _replace(element, _AROUND[tag].format(text_of(element).strip()))
    elif form := _LIST_TYPES.get(style.get("list-style", "").replace("latin", "alpha")):
        element.set("type", form)
    display = style.get("display", "")
    if tag in ("button", "label", "textarea") or display in ("block", "table-cell"):
        set_apart(element)
    if display.endswith(("flex", "grid")):
        for child in element:
            set_apart(child)


def set_apart(element: Element) -> None:
    """Keep its words from running into those around it."""
    element.text, element.tail = f" {element.text or ''}", f" {element.tail or ''}"


def _formula(tag: str, base: str, *others: str) -> str:
    if tag == "mroot":
        return f"{raised(others[0])}√({base})"
    if tag == "mfrac":
        return "(" + "/".join(part if part.isalnum() else f"({part})" for part in (base, *others)) + ")"
    return base + "".join(shift(part) for shift, part in zip(_SCRIPTS[tag], others, strict=False))


def _strike(element: Element) -> None:
    if not any(BLOCK.fullmatch(inner.tag) or inner.tag in ("td", "th") for inner in element.iterfind(".//*")):
        element.text, element[:] = struck(text_of(element)), []
        return
    element.text = struck(element.text or "")
    for child in element:
        _strike(child)
        child.tail = struck(child.tail or "")


def _replace(element: Element, text: str) -> None:
    element.tag, element.text, element[:] = "span", text, []
