"""PDF through PDFium, the library that Chrome shows them with."""

import ctypes
import re
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.plain import laid_out
from kenroute.retrievers.documents.sections import MAX_FILE_BYTES, Block, Skip, places, sections
from kenroute.textfiles import read_bytes

Box = tuple[float, float, float, float]  # left, bottom, right, top, in points from the page's lower left corner
_lock = threading.Lock()  # PDFium is not safe for threads
_BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen at the end of a line
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "\0": "", "\xad": ""})
_PAGE_NUMBER = re.compile(r"[-– ]*(?:page )?(?:\d{1,4}|[ivx]{1,5})(?: ?(?:of|/) ?\d+)?[-– ]*", re.IGNORECASE)
_CONTENTS_LINE = re.compile(r"(?:\.\s?){5}\s*\d+$")
_MARGIN = 0.12  # of the page's height
_WIDE, _NARROW = 0.75, 0.3  # gaps, in heights of a line. A space is about 0.22


@dataclass
class Word:
    text: str
    box: Box


@dataclass
class Line:
    words: list[Word]
    in_margin: bool
    level: int = 0
    gap: float = _WIDE  # what parts two columns

    @property
    def box(self) -> Box:
        return self.words[0].box

    @property
    def height(self) -> int:
        return round(min(word.box[3] - word.box[1] for word in self.words))

    @property
    def text(self) -> str:
        """With a tab at each gap that is wide enough to part two columns."""
        parts = [self.words[0].text]
        for before, word in pairwise(self.words):
            wide = word.box[0] - before.box[2] > self.gap * (word.box[3] - word.box[1])
            parts += ["\t" if wide and not self.level else " ", word.text]
        return "".join(parts)


def read_pdf(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        with _lock, closing(pdfium.PdfDocument(data)) as document:
            document.init_forms()
            title = document.get_metadata_value("Title")
            pages = [_lines(document, number) for number in range(len(document))]
            blank = [number for number, lines in enumerate(pages, 1) if not lines]
            _mend_words([word for lines in pages for line in lines for word in line.words])
            _drop_furniture(pages)
            for lines in pages:
                _part_tight_rows(lines)
            if not _mark_bookmarks(document, pages):
                _mark_large_lines(pages)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise InputError("it needs a password; save a copy without one") from None
        raise InputError(f"it cannot be read as a PDF: {error}") from None
    if len(blank) == len(pages):
        raise InputError("it has no text; run OCR on a scanned PDF first")
    if blank:
        skip(places(source, "page", blank), "no text; run OCR on scanned pages")
    for section in sections(laid_out(list(_blocks(pages))), "" if title.lower() == "untitled" else title):
        yield replace(section, text=re.sub(r"\n +", "\n", section.text))


def _blocks(pages: list[list[Line]]) -> Iterator[Block]:
    for number, lines in enumerate(pages, 1):
        left = min((line.box[0] for line in lines), default=0)
        for line in lines:
            indent = 0 if line.level else min(round((line.box[0] - left) / 6), 40)  # a letter is about 6 points wide
            yield Block(" " * indent + line.text, line.level, number)


def _lines(document: pdfium.PdfDocument, number: int) -> list[Line]:
    with closing(document[number]) as page, closing(page.get_textpage()) as text:
        characters = "".join(chr(raw.FPDFText_GetUnicode(text.raw, at)) for at in range(text.count_chars()))
        _, bottom, _, top = page.get_bbox()
        margin = _MARGIN * (top - bottom)
        lines = []
        for row in re.finditer(r"[^\r\n]+", characters):
            words = []
            for word in re.finditer(r"\S+", row[0]):
                first, last = (text.get_charbox(row.start() + at, loose=True) for at in (word.start(), word.end() - 1))
                words.append(Word(word[0].translate(_LIGATURES), (first[0], first[1], last[2], first[3])))
            if words:
                lines.append(Line(words, not bottom + margin < words[0].box[1] < top - margin))
        for name, value in list(_filled(document, page)):
            _place(lines, name, value)
    return lines


def _filled(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> Iterator[tuple[str, Word]]:
    """The name and value of each field of a form, and of each note that was typed onto the page."""
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        field, box = raw.FPDFPage_GetAnnot(page, number), raw.FS_RECTF()
        kind, name, value = raw.FPDFAnnot_GetSubtype(field), "", ""
        if kind == raw.FPDF_ANNOT_FREETEXT:
            value = _string(raw.FPDFAnnot_GetStringValue, field, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = _field(document.formenv, field)
        hidden = raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW)
        raw.FPDFAnnot_GetRect(field, box)
        raw.FPDFPage_CloseAnnot(field)
        if value.strip() and not hidden:
            (left, right), (bottom, top) = sorted((box.left, box.right)), sorted((box.bottom, box.top))
            yield name, Word(" ".join(value.split()), (left, bottom, right, top))


def _field(form: Any, field: Any) -> tuple[str, str]:
    if form is None:  # the file lists no form, and viewers show its fields all the same
        return _string(raw.FPDFAnnot_GetStringValue, field, b"T"), _string(raw.FPDFAnnot_GetStringValue, field, b"V")
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, field)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, field)
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        state = _string(raw.FPDFAnnot_GetStringValue, field, b"AS") or _string(
            raw.FPDFAnnot_GetStringValue, field, b"V"
        )
        return name, "[not checked]" if state in ("", "Off") else "[checked]"
    if kind == raw.FPDF_FORMFIELD_TEXTFIELD:
        if raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
            return name, ""
    elif kind not in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        return name, ""
    options = range(raw.FPDFAnnot_GetOptionCount(form, field))
    chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, field, at)]
    labels = [_string(raw.FPDFAnnot_GetOptionLabel, form, field, at) for at in chosen]
    return name, ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _string(getter: Callable[..., int], *args: Any) -> str:
    size = getter(*args, None, 0)  # bytes of UTF-16, with a closing zero
    buffer = ctypes.create_string_buffer(size)
    getter(*args, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _place(lines: list[Line], name: str, value: Word) -> None:
    """Put a field's value beside its label, which is level with it or just above it. Else its name is the label."""
    left, bottom, right, top = value.box
    level = [line for line in lines if bottom - 2 <= (line.box[1] + line.box[3]) / 2 <= top + 2]
    above = [line for line in lines if 0 <= line.box[3] - top < 30 and line.box[0] < right]
    if not level and not above:
        value.text = f"{name}: {value.text}" if name else value.text
        lines.append(Line([value], in_margin=False))
        return
    line = min(level or above, key=lambda line: min(abs(word.box[2] - left) for word in line.words))
    at = sum(word.box[0] < (left if level else right) for word in line.words)
    beside = line.words[max(at - 1, 0)].box  # it takes its label's box, so that no gap parts the two
    line.words.insert(at, Word(value.text, beside))
    line.in_margin = False


def _mend_words(words: list[Word]) -> None:
    """A hyphen at a line's end goes, unless the document spells the word with one elsewhere."""
    spellings = {_letters(word.text, also="-") for word in words if "-" in word.text}
    for word in words:
        if _BROKEN_WORD in word.text:
            if _letters(word.text.replace(_BROKEN_WORD, "-"), also="-") not in spellings:
                word.text = re.sub(f"{_BROKEN_WORD}(?=[a-z])", "", word.text)
            word.text = word.text.replace(_BROKEN_WORD, "-")


def _part_tight_rows(lines: list[Line]) -> None:
    """In a table's longest rows, and often its first, the gaps are narrow. They count if they match a neighbour's."""
    pairs = list(pairwise(lines))
    for row, neighbour in (*pairs, *(pair[::-1] for pair in reversed(pairs))):
        gaps = row.text.count("\t")
        if gaps > neighbour.text.count("\t") and replace(neighbour, gap=_NARROW).text.count("\t") == gaps:
            neighbour.gap = _NARROW


def _drop_furniture(pages: list[list[Line]]) -> None:
    """Page numbers, the table of contents, and all but the first of each running header or footer."""
    ends = [[line for line in (*lines[:2], *lines[2:][-2:]) if line.in_margin] for lines in pages]
    counts = Counter(line.text for lines in ends for line in lines)
    numbered = sum(any(_PAGE_NUMBER.fullmatch(line.text) for line in lines) for lines in ends) > 1
    offsets = Counter(_offset(line, number) for number, lines in enumerate(ends) for line in lines)
    seen = set()
    for number, (lines, margins) in enumerate(zip(pages, ends, strict=True)):
        for line in margins:
            offset = _offset(line, number)
            counts_pages = offset is not None and offset <= 1 and offsets[offset] > max(3, len(pages) / 2)
            repeated = line.text in seen and counts[line.text] >= 3
            if counts_pages or repeated or (numbered and _PAGE_NUMBER.fullmatch(line.text)):
                lines.remove(line)
            seen.add(line.text)
        lines[:] = [line for line in lines if not _CONTENTS_LINE.search(line.text)]


def _offset(line: Line, page: int) -> int | None:
    """How far a number that stands apart at the line's start or end is from the page's own."""
    number = re.search(r"^\d{1,4}(?=\t)|(?<=\t)\d{1,4}$", line.text)
    return int(number[0]) - page if number else None


def _mark_bookmarks(document: pdfium.PdfDocument, pages: list[list[Line]]) -> bool:
    """Make a heading of the line that each bookmark names. Returns whether there were any."""
    found = False
    for bookmark in document.get_toc():
        target, title = bookmark.get_dest(), bookmark.get_title()
        number = target.get_index() if target else None
        if number is None or not 0 <= number < len(pages) or not (letters := _letters(title)):
            continue
        lines, found = pages[number], True
        mode, view = target.get_view()
        top = view[1] if mode == raw.PDFDEST_VIEW_XYZ and len(view) > 1 and view[1] else float("inf")
        below = [line for line in lines if line.box[1] <= top + 5 and not line.level]
        named = (line for line in below if _letters(line.text).endswith(letters) and len(line.text) < len(title) + 15)
        if (heading := next(named, None)) is None:
            heading = Line([Word(title, lines[0].box if lines else (0, 0, 0, 0))], in_margin=False)
            lines.insert(lines.index(below[0]) if below else len(lines), heading)
        heading.level = bookmark.level + 1
    return found


def _letters(text: str, also: str = "") -> str:
    return "".join(letter for letter in text.lower() if letter.isalnum() or letter in also)


def _mark_large_lines(pages: list[list[Line]]) -> None:
    """Without bookmarks, a heading is a short line in larger type than most of the text."""
    lines = [line for page in pages for line in page]
    usual = statistics.median(line.height for line in lines for _ in line.words) if lines else 0
    large = [line for line in lines if line.height > 1.2 * usual and len(line.words) <= 15 and "\t" not in line.text]
    heights = sorted({line.height for line in large}, reverse=True)
    for line in large:
        line.level = 1 + heights.index(line.height)
    for page in pages:
        for at in range(len(page) - 1, 0, -1):
            first, second = page[at - 1 : at + 1]
            if first.level and first.level == second.level and first.box[1] - second.box[3] < first.height / 2:
                first.words += page.pop(at).words  # one heading, wrapped
