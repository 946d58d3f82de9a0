"""Office's equations on one line, such as x=(-b±√(b²-4ac))/(2a)."""

import re
import unicodedata
from collections import defaultdict
from xml.etree.ElementTree import Element

from kenroute.markup.ooxml import properties
from kenroute.markup.typography import lowered, raised

_SHIFTS = {"sup": raised, "deg": raised, "sub": lowered, "lim": lowered}
# Each layout names its children and its settings. Any other element is all of its children, in order.
_LAYOUTS = {
    "f": "({num})/({den})",
    "noBar": "({num}; {den})",
    "m": "[{all}]",
    "rad": "{deg}√({e})",
    "func": "{fName} {e}",
    "nary": "{chr}{sub}{sup} {e}",
    "acc": "{e}{chr}",
    "bar": "{e}\u0305",
    "d": "{begChr}{all}{endChr}",
}
_SEPARATORS = {"d": "|", "mr": ", ", "m": "; ", "eqArr": "; ", "oMathPara": "\n"}
_ITALIC = re.compile("[ℎ\U0001d400-\U0001d7ff]")  # as PowerPoint stores letters


def equation(node: Element) -> str:
    if node.tag == "t":
        return _ITALIC.sub(lambda letter: unicodedata.normalize("NFKC", letter[0]), node.text or "")
    fields = defaultdict(str, begChr="(", endChr=")", chr="∫" if node.tag == "nary" else "\u0302")
    fields.update(properties(node.find(f"{node.tag}Pr")))
    parts = [(child.tag, equation(child)) for child in node if not child.tag.endswith(("Pr", "del"))]
    separator = fields.get("sepChr", _SEPARATORS.get(node.tag, ""))
    fields.update(parts, all=separator.join(text for _, text in parts))
    layout = _LAYOUTS.get(fields["type"]) or _LAYOUTS.get(node.tag, "{all}")
    return _SHIFTS.get(node.tag, str)(layout.format_map(fields))
