"""The CSS cascade, for the few properties that hide text or change its meaning. In doubt, text is shown."""

import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

import cssselect2

from kenroute.markup.allowance import Allowance, TooIntricate
from kenroute.retrievers.documents.sections import File

Style = dict[str, str]
Declaration = tuple[bool, str, str]  # whether it is !important, a property, its value
_DECLARATION = re.compile(
    r"(?:^|;)\s*(display|visibility|opacity|font(?:-family)?|top|float|vertical-align|text-decoration|list-style"
    r"|animation|transition)(?:-size|-line|-type|-name)?\s*:([^;!]*)(!?)"
)
_PIECE = re.compile(r"""/\*.*?(?:\*/|\Z)|"[^"\n]*"|'[^'\n]*'|[^{};/"']+|.""", re.DOTALL)
_ALWAYS = re.compile(r"@layer\b.*|@media\s+(?:all|screen)")
_NEVER = re.compile(
    r"(?s)(?!@).*|@media\s+(?:only\s+)?print\b[^,]*|@[\w-]*(?:keyframes|page|font-face|starting-style).*"
)
_CHOSEN = re.compile(r":(?:checked|target)\b")  # a tab, which is a click away
ZERO = re.compile(r"0(?:\.0+)?[a-z%]*(?:/.*)?")
_HIDING = re.compile("none|hidden|collapse|" + ZERO.pattern)


def cascade(root: Element, size: int, file: File) -> dict[Element, Style]:
    """The winning declarations of each element that has any, by the property's short name."""
    try:
        found = _matched(root, size, file)
    except (TooIntricate, RecursionError):
        file.skip("they are too intricate to apply, so text that they hide is indexed", "style sheets")
        found = {}
    for element in root.iterfind(".//*[@style]"):
        found.setdefault(element, []).extend(_declarations(element.attrib["style"]))
    styles = {}
    for element, declarations in found.items():
        declarations.sort(key=lambda declaration: declaration[0])
        styles[element] = {name: value for _, name, value in declarations}
    return styles


def _matched(root: Element, size: int, file: File) -> dict[Element, list[Declaration]]:
    spend = Allowance(1_000_000 + 3 * size).spend  # a million take half a second

    class Metered(cssselect2.ElementWrapper):
        """One selector can take exponential time, so every look at an element is counted."""

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            spend(1 + len(value) // 50 if name == "etree_siblings" else 1)
            return value

    matcher, bad = cssselect2.Matcher(), []
    classes = {name for element in root.iter() for name in element.get("class", "").split()}
    for selectors, declarations in _rules(root):
        first = re.fullmatch(r"\w*\.([\w-]+)(?:[\s.:>][^,]*)?", selectors)
        if first and first[1] not in classes:  # most of a framework's rules, which are slow to compile
            continue
        spend(100 + 10 * len(selectors))
        try:
            for selector in cssselect2.compile_selector_list(selectors):
                if not selector.pseudo_element:
                    matcher.add_selector(selector, declarations)
        except (cssselect2.SelectorError, SyntaxError, ValueError):
            if not re.search(r"::|:-", selectors):  # those style a part of one browser's controls
                bad.append(selectors)
    if bad:
        file.skip(f"{len(bad)} such cannot be read, and were not applied", f"style rule {bad[0][:60]}")
    found: dict[Element, list[Declaration]] = {}
    for wrapper in Metered.from_html_root(root).iter_subtree() if matcher.order else ():
        for *_, declarations in matcher.match(wrapper):
            spend(len(declarations))
            found.setdefault(wrapper.etree_element, []).extend(declarations)
    return found


def _rules(root: Element) -> Iterator[tuple[str, list[Declaration]]]:
    """Each rule's selectors and declarations. A rule that holds only on some screens may show text, and not hide it."""
    for sheet in root.iter("style"):
        around = [_opened(f"@media {sheet.get('media') or 'all'}")]
        text = body = ""
        for piece in _PIECE.findall(sheet.text or ""):
            if piece == "{":
                around.append(_opened(text.strip().removeprefix("<!--").strip()))
                text = body = ""
            elif piece == ";":
                body += text + ";"
                text = ""
            elif piece == "}" and len(around) > 1:
                selectors, _ = around.pop()
                declarations = _declarations(body + text)
                text = body = ""
                when = {when for _, when in around[-10:]}
                selectors, is_tab = _CHOSEN.subn(":nth-child(n)", selectors)  # always true, and as specific
                if is_tab or "sometimes" in when:
                    declarations = [entry for entry in declarations if not _HIDING.fullmatch(entry[2])]
                if declarations and "never" not in when and not selectors.startswith("@"):
                    yield selectors, declarations
            elif not piece.startswith("/*"):
                text += piece


def _opened(prelude: str) -> tuple[str, str]:
    """What stands before a brace, and when the rules inside it hold on a screen."""
    if _ALWAYS.fullmatch(prelude):
        return prelude, "always"
    return prelude, "never" if _NEVER.fullmatch(prelude) else "sometimes"


def _declarations(css: str) -> list[Declaration]:
    return [(bool(important), name, value.strip()) for name, value, important in _DECLARATION.findall(css.lower())]
