"""From the glyphs of a PDF's page to the lines that its reader sees."""

import ctypes
import math
import re
import statistics
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, repeat

import pypdfium2 as pdfium
from pypdfium2 import raw

from kenroute.markup.typography import lowered, raised, struck

Shift = Callable[[str], str] | None  # `raised`, `lowered`, or None on the line
WIDE = 0.75  # a gap that parts two columns, in heights of a line. A space is about 0.22
_RIGHT_TO_LEFT = re.compile("[\u05d0-\u05ea\u0620-\u064a\u066e-\u06d3]")
# A word whose middle may leave the line, as in H2O, or be out of order. Any other needs a look only at each end.
_UNEVEN = re.compile(rf"\d(?![.,]\d)\D|{_RIGHT_TO_LEFT.pattern}")
_IN_ORDER = re.compile("\u0644[\u0622\u0623\u0625\u0627]|\u0627\u0644\u0644\u0647")  # lam-alef, and "Allah"


@dataclass(slots=True)
class Box:
    """In points from the page's lower left corner."""

    left: float = 0
    bottom: float = 0
    right: float = 0
    top: float = 0

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def area(self) -> float:
        return (self.right - self.left) * self.height

    def overlaps(self, other: "Box") -> bool:
        beside = self.left > other.right or other.left > self.right
        return not beside and self.bottom <= other.top and other.bottom <= self.top


@dataclass(slots=True)
class Word(Box):
    text: str = ""
    baseline: float = 0
    before: str = " "  # the white space that PDFium puts before it
    shift: Shift = None
    struck: bool = False
    walled: bool = False  # a table's border runs between it and the word before


class Page:
    """A page, turned so that its text is upright, and without the text that it does not show."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        self._rules = defaultdict[int, list[Box]](list)  # thin lines, by their height on the page
        self._striking: dict[float, list[Box]] = {}  # those that strike text out, by its baseline
        self._walls: list[Box] = []  # upright ones
        self._rect, self._x, self._y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
        self._bottom = math.nan
        objects = [raw.FPDFPage_GetObject(page.raw, at) for at in range(raw.FPDFPage_CountObjects(page.raw))]
        self._text = page.get_textpage()
        count = self._text.count_chars()
        sample = range(0, count, count // 20 + 1)
        self.garbled = sum(raw.FPDFText_HasUnicodeMapError(self._text, at) for at in sample) > len(sample) / 2
        angles = [round(math.degrees(raw.FPDFText_GetCharAngle(self._text, at)) / 90) % 4 for at in sample]
        turns = statistics.mode(angles or [0])
        self.upright = pdfium.PdfMatrix().rotate(90 * turns, ccw=True)
        self.box = Box(*self.upright.on_rect(*page.get_bbox()))
        for part in objects if turns else ():
            raw.FPDFPageObj_Transform(part, *self.upright.get())
        unseen = self._survey(objects)
        if turns or unseen or page.get_rotation():
            self._text.close()
            for part in unseen:
                raw.FPDFPageObj_SetIsActive(part, False)
            page.set_rotation(0)
            self._text = page.get_textpage()

    def _survey(self, objects: list[object]) -> list[object]:
        """Note the thin lines and the largest picture. Returns the text that is invisible or off the page."""
        edges = [ctypes.c_float() for _ in range(4)]
        picture = Box()
        outside, invisible, texts = [], [], 0
        for part in objects:
            kind = raw.FPDFPageObj_GetType(part)
            raw.FPDFPageObj_GetBounds(part, *edges)
            box = Box(*[edge.value for edge in edges])
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                texts += 1
                if not box.overlaps(self.box):
                    outside.append(part)
                elif raw.FPDFTextObj_GetTextRenderMode(part) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
                    invisible.append((part, box))
            elif kind == raw.FPDF_PAGEOBJ_PATH and box.height < 3 < box.right - box.left:
                self.add_rule(box)
            elif kind == raw.FPDF_PAGEOBJ_PATH and box.right - box.left < 3 and len(self._walls) < 1000:
                self._walls.append(box)
            elif kind in (raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM):
                picture = max(picture, box, key=Box.area)
        self.is_picture = picture.area() > self.box.area() / 2
        if len(invisible) > texts / 2:  # OCR lays invisible text over what it has read
            return outside
        return outside + [part for part, box in invisible if not box.overlaps(picture)]

    def add_rule(self, box: Box) -> None:
        self._rules[round((box.bottom + box.top) / 2)].append(box)

    def lines(self) -> list[list[Word]]:
        with closing(self._text):
            handle = self._text.raw
            codes = map(raw.FPDFText_GetUnicode, repeat(handle), range(self._text.count_chars()))
            characters = "".join(map(chr, codes))
            lines = [_words(runs) for runs in _lines(self._runs(characters))]
        for words in lines if self._walls else ():
            level = words[0].baseline
            walls = sorted((wall.left + wall.right) / 2 for wall in self._walls if wall.bottom < level < wall.top)
            for before, word in pairwise(words):
                word.walled = bisect(walls, before.right - 1) < bisect(walls, word.left + 1)
        if letters := len(_RIGHT_TO_LEFT.findall(characters)):
            leftwards = letters > sum(map(str.isalpha, characters)) / 2
            return [_in_reading_order(words, leftwards, self.box.right) for words in lines]
        return lines

    def _runs(self, characters: str) -> Iterator[Word]:
        """Words, in parts where the baseline changes or a line starts to strike through them."""
        for word in re.finditer(r"(\s*)(\S+)", characters.rstrip()):
            start, end = word.span(2)
            first = self._glyph(start, word[2], word[1])
            if not (_UNEVEN.search(word[2]) or (self._rules and self._strikes(first))):
                last = self._box(end - 1)
                if abs(last.bottom - first.bottom) < 0.5:
                    first.right = last.right
                    yield first
                    continue
            first.text = characters[start]
            glyphs = [first, *(self._glyph(at, characters[at], "") for at in range(start + 1, end))]
            for glyph in glyphs if self._rules else ():
                middle = (glyph.left + glyph.right) / 2
                glyph.struck = any(rule.left < middle < rule.right for rule in self._strikes(glyph))
            for _, run in groupby(glyphs, lambda glyph: (glyph.baseline, glyph.struck)):
                yield _joined(list(run), "")

    def _glyph(self, at: int, text: str, before: str) -> Word:
        box = self._box(at)
        if box.bottom != self._bottom:  # else it stands on the same baseline as the last
            self._bottom = box.bottom
            raw.FPDFText_GetCharOrigin(self._text.raw, at, self._x, self._y)
        return Word(box.left, box.bottom, box.right, box.top, text, self._y.value, before)

    def _box(self, at: int) -> raw.FS_RECTF:
        """It holds until the next call."""
        raw.FPDFText_GetLooseCharBox(self._text.raw, at, self._rect)
        return self._rect

    def _strikes(self, word: Word) -> list[Box]:
        """The lines through the middle of a word. Unlike a table's or a chart's, they begin and end on text."""
        if word.baseline not in self._striking:
            height = min(word.height, 100)
            low, middle, high = (round(word.baseline + share * height) for share in (0.15, 0.3, 0.45))
            rules = [rule for level in range(low, high + 1) for rule in self._rules.get(level, ())[:20]]
            self._striking[word.baseline] = [
                rule
                for rule in rules
                if None not in (self._text.get_index(x, middle, height, 2) for x in (rule.left, rule.right))
            ]
        return self._striking[word.baseline]


def _lines(runs: Iterator[Word]) -> list[list[Word]]:
    """Mark the raised and lowered runs. PDFium often takes the return from one for a new line."""
    lines: list[list[Word]] = []
    base = Word()  # the last run that stood on the line
    for run in runs:
        last = lines[-1][-1] if lines else base
        if run.baseline != base.baseline and -last.height < run.left - last.right < 0.4 * base.height:
            run.shift = _shift(run, base)
            if last is base and len(last.text) < 4 and run.height > 1.05 * last.height:  # before its word, as in ¹⁴C
                last.shift = _shift(last, run)
        goes_on = run.shift or (last.shift and abs(run.baseline - base.baseline) < 0.6 * run.height)
        if not lines or ("\n" in run.before and not goes_on):
            lines.append([])
        elif "\n" in run.before:
            run.before = " " * (run.left - last.right > 0.15 * base.height)
        lines[-1].append(run)
        if not run.shift:
            base = run
    return lines


def _shift(run: Word, base: Word) -> Shift:
    rise = run.baseline - base.baseline
    largest = 1.01 if run.text.isdigit() and base.text[-1:].isalnum() and not run.before else 0.95
    if 0.45 * base.height < run.height < largest * base.height and 0.07 < abs(rise) / base.height < 0.6:
        return raised if rise > 0 else lowered
    return None


def _words(runs: list[Word]) -> list[Word]:
    words: list[Word] = []
    for (shift, is_struck), group in groupby(runs, lambda run: (run.shift, run.struck)):
        parts = list(group)
        if shift or is_struck:
            text = "".join(" " * bool(run.before) + run.text for run in parts).strip()
            text = shift(text) if shift else text
            parts = [replace(_joined(parts, ""), text=struck(text) if is_struck else text)]
        for part in parts:
            if words and not part.before:
                words[-1].text += part.text
                words[-1].right = part.right
            else:
                words.append(part)
    return words


def _joined(words: list[Word], space: str) -> Word:
    text = space.join(word.text for word in words)
    if not space and _RIGHT_TO_LEFT.search(text):  # PDFium also reverses the letters inside a ligature
        glyphs = [
            "".join(word.text for word in same) for _, same in groupby(words, lambda word: (word.left, word.right))
        ]
        text = "".join(glyph if _IN_ORDER.fullmatch(glyph) else glyph[::-1] for glyph in glyphs)
    first, last = words[0], words[-1]
    return replace(first, text=text, left=min(first.left, last.left), right=max(first.right, last.right))


def _in_reading_order(words: list[Word], leftwards: bool, width: float) -> list[Word]:
    """Order a line of Arabic or Hebrew by where its words stand. A phrase in the other direction becomes one word."""
    placed = sorted(words, key=lambda word: word.left)
    kinds = ""  # right to left, left to right or neither; in lower case after a wide gap
    for before, word in pairwise([placed[0], *placed]):
        kind = "R" if _RIGHT_TO_LEFT.search(word.text) else "L" if any(map(str.isalpha, word.text)) else "N"
        kinds += kind.lower() if word.left - before.right > WIDE * word.height else kind
    if "R" not in kinds.upper() and (kinds.isupper() or not leftwards):
        return words
    leftwards = leftwards or kinds.upper().count("R") > kinds.upper().count("L")
    ordered = []
    for phrase in re.finditer("[Ll][LN]*|." if leftwards else "[Rr](?:N*R)*|.", kinds):
        inside = placed[phrase.start() : phrase.end()]
        ordered.append(_joined(inside if leftwards else inside[::-1], " "))
    if re.match(r"[^(]*\)[^(]*\(", " ".join(word.text for word in words)):  # the file had mirrored them already
        for word in ordered:
            word.text = word.text.translate(str.maketrans("()", ")("))
    if leftwards:
        ordered.reverse()
        for word in ordered:  # so that indents and gaps count from the right
            word.left, word.right = width - word.right, width - word.left
    return ordered
