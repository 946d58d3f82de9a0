"""The bullets and numbers that Word and PowerPoint draw before paragraphs."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from kenroute.markup.ooxml import ON, Properties, properties, value
from kenroute.markup.typography import numeral

Counts = dict[int, int]  # the number that each level of a list has got to


class WordLists:
    """A list is an instance of a definition. The instances of one definition count on together."""

    def __init__(self, numbering: Element) -> None:
        definitions = {node.get("abstractNumId"): node for node in numbering.findall("abstractNum")}
        by_style = {value(node, "styleLink", default="none"): node for node in definitions.values()}
        counts: dict[Element, Counts] = defaultdict(dict)
        self._lists: dict[str | None, tuple[Element, Element, Counts]] = {}
        for instance in numbering.findall("num"):
            definition = definitions.get(value(instance, "abstractNumId"), instance)
            definition = by_style.get(value(definition, "numStyleLink"), definition)
            self._lists[instance.get("numId")] = instance, definition, counts[definition]
        self._levels: dict[str | None, dict[int, Properties]] = {}

    def label(self, paragraph: Properties) -> str:
        """Such as "4.2 ", from a paragraph's settings."""
        name, depth = paragraph.get("numId"), int(paragraph.get("ilvl", 0))
        if name not in self._lists:
            return ""
        instance, definition, counts = self._lists[name]
        if name not in self._levels:
            self._levels[name] = defaultdict(dict)
            for node in (*definition.findall("lvl"), *instance.findall("lvlOverride"), *instance.iter("lvl")):
                self._levels[name][int(node.attrib["ilvl"])] |= properties(node)
        levels = self._levels[name]
        level = levels[depth]
        if "startOverride" in level:  # it starts the count again, once
            level["start"] = level.pop("startOverride")
            counts.pop(depth, None)
        counts[depth] = counts[depth] + 1 if depth in counts else int(level.get("start", 0))
        for deeper in range(depth + 1, 9):
            if depth < int(levels[deeper].get("lvlRestart", 9)):
                counts.pop(deeper, None)
        if level.get("numFmt") == "bullet":
            return "- "

        def number(found: re.Match[str]) -> str:
            at = int(found[1]) - 1
            form = levels[at].get("numFmt", "")
            reached = counts.setdefault(at, int(levels[at].get("start", 0)))
            text = numeral(reached, "" if level.get("isLgl") in ON else form)
            return "" if form == "none" else text.zfill(2 * (form == "decimalZero"))

        label = re.sub(r"%(\d)", number, level.get("lvlText", "")[:255])
        return f"{label} " if label else ""


def slide_label(paragraph: Element, counts: Counts) -> str:
    """Such as "b) ". A paragraph with no number ends the count at its level."""
    depth = int(value(paragraph, "pPr", "lvl", "0"))
    scheme = value(paragraph, "pPr/buAutoNum", "type")
    for deeper in range(depth + bool(scheme), 9):
        counts.pop(deeper, None)
    if not scheme:
        return ""
    counts[depth] = counts.get(depth, -1) + 1
    start = int(value(paragraph, "pPr/buAutoNum", "startAt", "1"))
    text = numeral(start + counts[depth], scheme)
    return "(" * ("Both" in scheme) + text + (") " if "Paren" in scheme else ". ")
