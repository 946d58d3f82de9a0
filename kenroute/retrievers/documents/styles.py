"""The CSS cascade, for the few properties that hide text or change its meaning. In doubt, text is shown."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree.ElementTree import Element

import cssselect2

Style = dict[str, str]
Declaration = tuple[bool, str, str]  # whether it is !important, a property, its value
_DECLARATION = re.compile(
    r"(?:^|;)\s*(display|visibility|opacity|font|vertical-align|text-decoration|list-style|animation|transition)"
    r"(?:-size|-line|-type|-name)?\s*:([^;!]*)(!?)"
)
_PIECE = re.compile(r"""/\*.*?(?:\*/|\Z)|"[^"\n]*"|'[^'\n]*'|[^{};/"']+|.""", re.DOTALL)
_ALWAYS = re.compile(r"@layer\b.*|@media\s+(?:all|screen)")
_NEVER = re.compile(r"@media\s+(?:only\s+)?print\b[^,]*|@[\w-]*(?:keyframes|page|font-face|starting-style).*")
_MAX_STEPS = 2_000_000  # about a second. Each element adds what ordinary rules need
ZERO = re.compile(r"0(?:\.0+)?[a-z%]*(?:/.*)?")


class _TooIntricate(Exception):
    pass


def cascade(root: Element, leave_out: Callable[[str, str], None]) -> dict[Element, Style]:
    """The winning declarations of each element that has any, by the property's short name."""
    try:
        found = _matched(root, leave_out)
    except (_TooIntricate, RecursionError):
        leave_out("style sheets", "they are too intricate to apply, so text that they hide is indexed")
        found = {}
    for element in root.iterfind(".//*[@style]"):
        found.setdefault(element, []).extend(_declarations(element.attrib["style"]))
    styles = {}
    for element, declarations in found.items():
        declarations.sort(key=lambda declaration: declaration[0])
        styles[element] = {name: value for _, name, value in declarations}
    return styles


def _matched(root: Element, leave_out: Callable[[str, str], None]) -> dict[Element, list[Declaration]]:
    steps = _MAX_STEPS + 20 * sum(1 for _ in root.iter())

    def spend(count: int) -> None:
        nonlocal steps
        steps -= count
        if steps < 0:
            raise _TooIntricate

    class Metered(cssselect2.ElementWrapper):
        """One selector can take exponential time, so every look at an element is counted."""

        def __getattribute__(self, name: str) -> Any:
            spend(1)
            return object.__getattribute__(self, name)

    matcher, bad = cssselect2.Matcher(), []
    classes = {name for element in root.iter() for name in element.get("class", "").split()}
    for selectors, declarations in _rules(root):
        first = re.fullmatch(r"\w*\.([\w-]+)(?:[\s.:>][^,]*)?", selectors)
        if first and first[1] not in classes:  # most of a framework's rules, which are slow to compile
            continue
        spend(200 + 20 * len(selectors))
        try:
            for selector in cssselect2.compile_selector_list(selectors):
                if not selector.pseudo_element:
                    matcher.add_selector(selector, declarations)
        except (cssselect2.SelectorError, SyntaxError, ValueError):
            if not re.search(r"::|:-", selectors):  # those style a part of one browser's controls
                bad.append(selectors)
    if bad:
        leave_out(f"style rule {bad[0][:60]}", f"{len(bad)} such cannot be read, and were not applied")
    found: dict[Element, list[Declaration]] = {}
    for wrapper in Metered.from_html_root(root).iter_subtree() if matcher.order else ():
        for *_, declarations in matcher.match(wrapper):
            spend(len(declarations))
            found.setdefault(wrapper.etree_element, []).extend(declarations)
    return found


def _rules(root: Element) -> Iterator[tuple[str, list[Declaration]]]:
    """Each rule's selectors and declarations. A rule that holds only on some screens may show text, and not hide it."""
    for sheet in root.iter("style"):
        around, text, body = [f"@media {sheet.get('media') or 'all'}"], "", ""
        for piece in _PIECE.findall(sheet.text or ""):
            if piece == "{":
                around.append(text.strip().removeprefix("<!--").strip())
                text = body = ""
            elif piece == ";":
                body += text + ";"
                text = ""
            elif piece == "}" and len(around) > 1:
                selectors, declarations = around.pop(), _declarations(body + text)
                text = body = ""
                if len(around) > 10 or selectors.startswith("@") or any(map(_NEVER.fullmatch, around)):
                    continue
                if not all(map(_ALWAYS.fullmatch, around)):
                    declarations = [entry for entry in declarations if not _hides(entry[2])]
                if declarations:
                    yield selectors, declarations
            elif not piece.startswith("/*"):
                text += piece


def _declarations(css: str) -> list[Declaration]:
    return [(bool(important), name, value.strip()) for name, value, important in _DECLARATION.findall(css.lower())]


def _hides(value: str) -> bool:
    return value in ("none", "hidden", "collapse") or bool(ZERO.fullmatch(value))
