"""PDF through PDFium, the library that Chrome shows them with."""

import ctypes
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from kenroute.errors import InputError
from kenroute.markup.typography import check_box
from kenroute.models.remote.billing.bounds import PDFIUM_LOCK
from kenroute.records import Passage
from kenroute.retrievers.documents.glyphs import WIDE, Box, Page, Word
from kenroute.retrievers.documents.plain import EMPTY_CELL, laid_out
from kenroute.retrievers.documents.sections import MAX_FILE_BYTES, Block, Skip, places, sections
from kenroute.textfiles import read_bytes

_BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen at the end of a line
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_PAGE_NUMBER = re.compile(r"[-– ]*(?:page )?(?:\d{1,4}|[ivx]{1,5})(?: ?(?:of|/) ?\d+)?[-– ]*", re.IGNORECASE)
_CONTENTS_LINE = re.compile(r"(?:\.\s?){5}\s*\d+$")
_MARGIN = 0.12  # of the page's height
_NARROW = 0.3  # the least gap that may part two columns, in heights of a line
_FEW_WORDS = 15  # on a scan, such as a stamp or a page number
_NO_TEXT = "no text; run OCR on scanned pages"


@dataclass
class Line:
    words: list[Word]
    in_margin: bool
    level: int = 0
    gap: float = WIDE  # what parts two columns

    @property
    def box(self) -> Box:
        return self.words[0].box

    @property
    def height(self) -> int:
        return round(min(word.height for word in self.words))

    @property
    def cells(self) -> list[list[Word]]:
        """The words, parted at each gap that is wide enough to lie between two columns."""
        cells = [[self.words[0]]]
        for before, word in pairwise(self.words):
            if (word.walled or word.box[0] - before.box[2] > self.gap * word.height) and not self.level:
                cells.append([])
            cells[-1].append(word)
        return cells

    @property
    def text(self) -> str:
        return "\t".join(" ".join([word.text for word in cell]) for cell in self.cells)


def read_pdf(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    data = read_bytes(path, MAX_FILE_BYTES)
    pages, troubles = [], defaultdict[str, list[int]](list)
    try:
        with PDFIUM_LOCK, closing(pdfium.PdfDocument(data)) as document:
            document.init_forms()
            title = document.get_metadata_value("Title")
            for number in range(len(document)):
                try:
                    lines, trouble = _lines(document, number)
                except (pdfium.PdfiumError, ValueError, OverflowError):
                    lines, trouble = [], "damaged; save the file again from its source"
                pages.append(lines)
                if trouble:
                    troubles[trouble].append(number + 1)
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
    if not any(pages) and set(troubles) == {_NO_TEXT}:
        raise InputError("it has no text; run OCR on a scanned PDF first")
    for trouble, numbers in troubles.items():
        skip(places(source, "page", numbers), trouble)
    for section in sections(laid_out(list(_blocks(pages))), "" if title.lower() == "untitled" else title):
        yield replace(section, text=re.sub(r"\n +", "\n", section.text))


def _blocks(pages: list[list[Line]]) -> Iterator[Block]:
    for number, lines in enumerate(pages, 1):
        left = min((line.box[0] for line in lines), default=0)
        columns: list[list[Word]] = []  # the last full row of a table
        for line in lines:
            indent = 0 if line.level else min(round((line.box[0] - left) / 6), 40)  # a letter is about 6 points wide
            cells = line.cells
            if not (row := _under(columns, cells)):
                columns = row = cells
            texts = [" ".join([word.text for word in cell]) or EMPTY_CELL for cell in row]
            yield Block(" " * indent + "\t".join(texts), line.level, number)


def _under(columns: list[list[Word]], cells: list[list[Word]]) -> list[list[Word]]:
    """A row with its empty cells put in, if each of the others stands under a column of its own."""
    if not 1 < len(cells) < len(columns) < 100:
        return []
    row: list[list[Word]] = [[] for _ in columns]
    for cell in cells:
        left, right = cell[0].box[0], cell[-1].box[2]
        above = [at for at, column in enumerate(columns) if column[0].box[0] < right and left < column[-1].box[2]]
        if len(above) != 1 or row[above[0]]:
            return []
        row[above[0]] = cell
    return row


def _lines(document: pdfium.PdfDocument, number: int) -> tuple[list[Line], str]:
    """A page's lines, and what could not be read of it."""
    with closing(document[number]) as stored:
        page = Page(stored)
        values = list(_annotations(document, stored, page))
        _, bottom, _, top = page.box
        margin = _MARGIN * (top - bottom)
        lines = [Line(words, not bottom + margin < words[0].box[1] < top - margin) for words in page.lines()]
    for name, value in values:
        _place(lines, name, value)
    if not lines:
        return lines, _NO_TEXT
    if page.is_picture and sum(len(line.words) for line in lines) < _FEW_WORDS:
        return lines, "mostly a picture, whose text is not read; run OCR on scanned pages"
    return lines, "its font does not name its letters, so the text may be garbled; run OCR" if page.garbled else ""


def _annotations(document: pdfium.PdfDocument, stored: pdfium.PdfPage, page: Page) -> Iterator[tuple[str, Word]]:
    """The name and value of each field of a form, and of each note typed onto the page. Strikes go to `page`."""
    for number in range(raw.FPDFPage_GetAnnotCount(stored)):
        field, rect, quad = raw.FPDFPage_GetAnnot(stored, number), raw.FS_RECTF(), raw.FS_QUADPOINTSF()
        kind, name, value = raw.FPDFAnnot_GetSubtype(field), "", ""
        if raw.FPDFAnnot_GetFlags(field) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
            pass
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            value = _string(raw.FPDFAnnot_GetStringValue, field, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = _field(document.formenv, field)
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            for line in range(raw.FPDFAnnot_CountAttachmentPoints(field)):
                raw.FPDFAnnot_GetAttachmentPoints(field, line, quad)
                xs, ys = (quad.x1, quad.x2, quad.x3), (quad.y1, quad.y2, quad.y3)
                page.add_rule(page.upright.on_rect(min(xs), min(ys), max(xs), max(ys)))
        raw.FPDFAnnot_GetRect(field, rect)
        raw.FPDFPage_CloseAnnot(field)
        if value.strip():
            yield (
                name,
                Word(" ".join(value.split()), page.upright.on_rect(rect.left, rect.bottom, rect.right, rect.top)),
            )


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
        return name, check_box(state not in ("", "Off"))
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
    """Ligatures become letters. A hyphen at a line's end goes, unless the word has one elsewhere."""
    for word in words:
        if not word.text.isascii():
            word.text = word.text.translate(_LIGATURES)
    spellings = {_letters(word.text, also="-") for word in words if "-" in word.text}
    for word in words:
        if _BROKEN_WORD in word.text:
            if _letters(word.text.replace(_BROKEN_WORD, "-"), also="-") not in spellings:
                word.text = re.sub(f"{_BROKEN_WORD}(?=[a-z])", "", word.text)
            word.text = word.text.replace(_BROKEN_WORD, "-")


def _part_tight_rows(lines: list[Line]) -> None:
    """In a table's longest rows, and often its first, the gaps are narrow. They count if they match a neighbour's."""
    widths = [len(line.cells) for line in lines]
    pairs = list(pairwise(range(len(lines))))
    for row, neighbour in (*pairs, *(pair[::-1] for pair in reversed(pairs))):
        if widths[row] > widths[neighbour] and len(replace(lines[neighbour], gap=_NARROW).cells) == widths[row]:
            lines[neighbour].gap, widths[neighbour] = _NARROW, widths[row]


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
        lines[:] = [line for line in lines if not _is_contents(line)]


def _is_contents(line: Line) -> bool:
    return line.words[-1].text[-1:].isdigit() and bool(_CONTENTS_LINE.search(line.text))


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
