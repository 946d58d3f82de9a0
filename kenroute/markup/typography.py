"""Formatting that changes what text means, spelt in plain text. Every reader spells it the same way."""

import re

_PLAIN = "0123456789+-−–=()"
_RAISED = str.maketrans(_PLAIN + "n", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾ⁿ")
_LOWERED = str.maketrans(_PLAIN, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")
# These read the same on the line: the end of "1st", a sign such as ®, and a note's mark in brackets.
_LEVEL = re.compile(r"st|nd|rd|th|er|re|ème|[®™℠©°ºª*†‡§,]+|\[.*\]")
_SENTENCE = re.compile(r"\S+(?:(?<![.!?])[^\S\n]+\S+)*")
_ROMAN = (("c", 100), ("xc", 90), ("l", 50), ("xl", 40), ("x", 10), ("ix", 9), ("v", 5), ("iv", 4), ("i", 1))


def raised(text: str) -> str:
    """The 6 of 10⁶, or ^(...) where Unicode has no raised form."""
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    """The 2 of H₂O, or _(...) where Unicode has no lowered form."""
    return _shifted(text, _LOWERED, "_")


def struck(text: str) -> str:
    """Text with a line through it. Each sentence is marked, since a passage may end after any of them."""
    return _SENTENCE.sub(r"[struck out: \g<0>]", text)


def note_mark(text: str) -> str:
    """The mark of a footnote, which must not be read as an exponent."""
    core = text.strip().strip("[]")
    return f"[{core}]" if core else text


def check_box(checked: bool) -> str:
    return "[checked]" if checked else "[not checked]"


def numeral(number: int, form: str) -> str:
    """A list item's number. `form` is its name in HTML, CSS, Word or PowerPoint. Any but these comes as digits."""
    text = ""
    if re.search("(?i)^a$|^alpha|er-?(alpha|latin|letter)", form) and 0 < number <= 26:
        text = chr(ord("a") + number - 1)
    elif re.search("(?i)^i$|roman", form) and 0 < number < 400:
        for letters, worth in _ROMAN:
            times, number = divmod(number, worth)
            text += letters * times
    else:
        return str(number)
    return text.upper() if re.search("^[AI]$|upper|Uc", form) else text


def _shifted(text: str, glyphs: dict[int, int], sign: str) -> str:
    core = text.strip()
    if not core or _LEVEL.fullmatch(core):
        return text
    if all(ord(letter) in glyphs for letter in core):
        return text.replace(core, core.translate(glyphs))
    return text.replace(core, f"{sign}({core})")
