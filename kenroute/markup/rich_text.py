"""Runs of formatted text, which Word, PowerPoint and Excel write nearly alike, as plain text that means the same."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import NamedTuple

from kenroute.markup.ooxml import ON, Properties
from kenroute.markup.typography import lowered, note_mark, raised, struck

_PRIVATE = 0xF000  # a symbol font's characters are often stored this far above their codes


def _glyphs(letters: Iterable[str], shown: str) -> dict[int, str]:
    """A symbol that is not listed must not be read as the letter that has its code."""
    glyphs = dict.fromkeys(range(33, 256), "\ufffd") | dict(zip(map(ord, letters), shown, strict=True))
    return glyphs | {_PRIVATE + code: glyphs.get(code, " ") for code in range(32, 256)}


_FONTS = {
    "Symbol": _glyphs(
        map(chr, [*range(33, 127), *range(161, 230), 242]),
        "!∀#∃%&∋()*+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
        "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑∫",
    ),
    "Wingdings": _glyphs("üûþýx¨opqrßàáâçèéêðóJKLCD(*lnØ§Ÿ«", "✓✗☑☒☒☐☐☐☐☐←→↑↓←→↑↓⇒⇔☺😐☹👍👎☎✉●■➢▪•★"),
    "Wingdings 2": _glyphs("PORQST£*", "✓✗☑☒☒☒☐☐"),
    "Wingdings 3": _glyphs("pqtu", "▲▼◀▶"),
    "Webdings": _glyphs("arc", "✓✗☐"),
}


class Look(NamedTuple):
    """What of a run's formatting changes its meaning."""

    shift: Callable[[str], str] = str
    is_struck: bool = False
    font: str = ""  # only if it is one of symbols
    is_bold: bool = False  # as a term is, above its definition


PLAIN = Look()


def look_of(own: Properties, is_short: bool = False) -> Look:
    """From the settings of a run, or of a cell's font. Long text that is moved up or down is only being lined up."""
    moved = own.get("position", "0") if is_short else "0"
    height = float(own.get("baseline", moved).rstrip("%ptcmin"))
    shift: Callable[[str], str] = str
    if "note reference" in own.get("style", ""):
        shift = note_mark
    elif height > 1 or own.get("vertAlign") == "superscript":
        shift = raised
    elif height < -1 or own.get("vertAlign") == "subscript":
        shift = lowered
    is_struck = own.get("strike") in (*ON, "sngStrike", "dblStrike") or own.get("dstrike") in ON
    fonts = map(own.get, ("rFonts", "rFont", "name", "latin"))
    return Look(shift, is_struck, next((font for font in fonts if font in _FONTS), ""), own.get("b") in ON)


def in_font(text: str, font: str) -> str:
    return text.translate(_FONTS[font]) if font in _FONTS else text


def spelt(runs: Iterable[tuple[Look, str]]) -> str:
    """Neighbours that look alike are joined first, since an editor cuts "-3" into runs wherever it likes."""
    text = ""
    for is_struck, stretch in groupby(runs, key=lambda run: run[0].is_struck):
        words = ""
        for shift, alike in groupby(stretch, key=lambda run: run[0].shift):
            words += shift("".join(in_font(piece, look.font) for look, piece in alike))
        text += struck(words) if is_struck else words
    return text
