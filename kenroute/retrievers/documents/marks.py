"""Formatting that changes what text means, spelt in plain text. Every reader spells it the same way."""

import re

_PLAIN = "0123456789+-−–=()"
_RAISED = str.maketrans(_PLAIN + "n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾ⁿ")
_LOWERED = str.maketrans(_PLAIN, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")
# These read the same on the line: the end of "1st", a sign such as ®, and a note's mark in brackets.
_LEVEL = re.compile(r"st|nd|rd|th|er|re|ème|[®™℠©°ºª*†‡§,]+|\[.*\]")


def raised(text: str) -> str:
    """The 6 of 10⁶, or ^(...) where Unicode has no raised form."""
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    """The 2 of H₂O, or _(...) where Unicode has no lowered form."""
    return _shifted(text, _LOWERED, "_")


def struck(text: str) -> str:
    """Text that is shown with a line through it, such as an old price."""
    core = text.strip()
    return text.replace(core, f"[struck out: {core}]") if core else text


def note_mark(text: str) -> str:
    """The mark of a footnote, which must not be read as an exponent."""
    core = text.strip().strip("[]")
    return f"[{core}]" if core else text


def check_box(checked: bool) -> str:
    return "[checked]" if checked else "[not checked]"


def _shifted(text: str, glyphs: dict[int, int], sign: str) -> str:
    core = text.strip()
    if not core or _LEVEL.fullmatch(core):
        return text
    if all(ord(letter) in glyphs for letter in core):
        return text.replace(core, core.translate(glyphs))
    return text.replace(core, f"{sign}({core})")
