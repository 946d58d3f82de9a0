"""PDF through PDFium, the library that Chrome shows them with."""

import ctypes
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from kenroute.errors import InputError
from kenroute.markup.typography import check_box
from kenroute.models.remote.billing.bounds import PDFIUM_LOCK
from kenroute.records import Passage
from kenroute.retrievers.documents.glyphs import WIDE, Box, Page, Word
from kenroute.retrievers.documents.plain import EMPTY_CELL, TextLine, laid_out
from kenroute.retrievers.documents.sections import File, sections
from kenroute.retrievers.documents.tables import record

WordsByCell = list[list[Word]]  # the words of each cell
Pages = list[list["PageLine"]]
_BROKEN_WORD = "\x02"  # PDFium's mark for a hyphen at the end of a line
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_PAGE_NUMBER = re.compile(r"[-– ]*(?:page )?(?:\d{1,4}|[ivx]{1,5})(?: ?(?:of|/) ?\d+)?[-– ]*", re.IGNORECASE)
_CONTENTS_LINE = re.compile(r"(?:\.\s?){5}\s*(\d{1,4})$")
_MARGIN = 0.12  # of the page's height
_NARROW = 0.3  # the least gap that may part two columns, in heights of a line
_FEW_WORDS = 15  # on a scan, such as a stamp or a page number
_MAX_PAIRS = 300_000  # of a field and a line that could be its label, on one page
_NO_TEXT = "no text; run OCR on scanned pages"


@dataclass(eq=False)
class PageLine:
    words: list[Word]
    in_margin: bool = False
    level: int = 0
    gap: float = WIDE  # what parts two columns

    @property
    def first(self) -> Word:
        return self.words[0]

    @property
    def height(self) -> int:
        return round(min(word.height for word in self.words))

    @property
    def cells(self) -> WordsByCell:
        """The words, parted at each gap that is wide enough to lie between two columns."""
        cells = [[self.first]]
        for before, word in pairwise(self.words):
            if (word.walled or word.left - before.right > self.gap * word.height) and not self.level:
                cells.append([])
            cells[-1].append(word)
        return cells

    @property
    def text(self) -> str:
        return _tabbed(self.cells)


def _tabbed(cells: WordsByCell) -> str:
    return "\t".join(" ".join([word.text for word in cell]) or EMPTY_CELL for cell in cells)


def read_pdf(file: File) -> Iterator[Passage]:
    data, pages = file.data(), []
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
                    file.skip(trouble, "page", number + 1)
            _mend_words([word for lines in pages for line in lines for word in line.words])
            _drop_furniture(pages)
            for lines in pages:
                _drop_contents(lines, len(pages))
                _part_tight_rows(lines)
            if not _mark_bookmarks(document, pages):
                _mark_large_lines(pages)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise InputError("it needs a password; save a copy without one") from None
        raise InputError(f"it cannot be read as a PDF: {error}") from None
    if not any(pages) and set(file.skipped) == {("page", _NO_TEXT)}:
        file.skipped.clear()
        raise InputError("it has no text; run OCR on a scanned PDF first")
    for section in sections(laid_out(_as_text(pages)), "" if title.lower() == "untitled" else title):
        yield replace(section, text=re.sub(r"\n +", "\n", section.text))


def _as_text(pages: Pages) -> Iterator[TextLine]:
    for number, lines in enumerate(pages, 1):
        left = min((line.first.left for line in lines), default=0)
        columns: WordsByCell = []  # the last full row of a table
        for line in lines:
            indent = (
                0 if line.level else min(round((line.first.left - left) / 6), 40)
            )  # a letter is about 6 points wide
            cells = line.cells
            if not (row := _under(columns, cells)):
                columns = row = cells
            yield TextLine(" " * indent + _tabbed(row), number, line.level)


def _under(columns: WordsByCell, cells: WordsByCell) -> WordsByCell:
    """A row with its empty cells put in, if each of the others stands under a column of its own."""
    if not 1 < len(cells) < len(columns) < 100:
        return []
    row: WordsByCell = [[] for _ in columns]
    for cell in cells:
        left, right = cell[0].left, cell[-1].right
        above = [at for at, column in enumerate(columns) if column[0].left < right and left < column[-1].right]
        if len(above) != 1 or row[above[0]]:
            return []
        row[above[0]] = cell
    return row


def _lines(document: pdfium.PdfDocument, number: int) -> tuple[list[PageLine], str]:
    """A page's lines, and what could not be read of it."""
    with closing(document[number]) as stored:
        page = Page(stored)
        values = list(_annotations(document, stored, page))
        margin = _MARGIN * page.box.height
        low, high = page.box.bottom + margin, page.box.top - margin
        lines = [PageLine(words, in_margin=not low < words[0].bottom < high) for words in page.lines()]
    is_crowded = len(values) * (len(values) + len(lines)) > _MAX_PAIRS
    for name, value in values:
        if is_crowded or not _place(lines, value):
            value.text = record([name], [value.text])
            lines.append(PageLine([value]))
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
            value = _entry(field, b"Contents")
        elif kind == raw.FPDF_ANNOT_WIDGET:
            name, value = _field(document.formenv, field)
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            for line in range(raw.FPDFAnnot_CountAttachmentPoints(field)):
                raw.FPDFAnnot_GetAttachmentPoints(field, line, quad)
                xs, ys = (quad.x1, quad.x2, quad.x3), (quad.y1, quad.y2, quad.y3)
                page.add_rule(Box(*page.upright.on_rect(min(xs), min(ys), max(xs), max(ys))))
        raw.FPDFAnnot_GetRect(field, rect)
        raw.FPDFPage_CloseAnnot(field)
        if value.strip():
            left, bottom, right, top = page.upright.on_rect(rect.left, rect.bottom, rect.right, rect.top)
            yield name, Word(left, bottom, right, top, " ".join(value.split()))


def _field(form: Any, field: Any) -> tuple[str, str]:
    if form is None:  # the file lists no form, and viewers show its fields all the same
        return _entry(field, b"T"), _entry(field, b"V")
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, field) or _string(
        raw.FPDFAnnot_GetFormFieldName, form, field
    )
    kind = raw.FPDFAnnot_GetFormFieldType(form, field)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        state = _entry(field, b"AS") or _entry(field, b"V")
        return name, check_box(state not in ("", "Off"))
    is_password = raw.FPDFAnnot_GetFormFieldFlags(form, field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    if is_password or kind not in (
        raw.FPDF_FORMFIELD_TEXTFIELD,
        raw.FPDF_FORMFIELD_COMBOBOX,
        raw.FPDF_FORMFIELD_LISTBOX,
    ):
        return name, ""
    labels = []
    for at in range(raw.FPDFAnnot_GetOptionCount(form, field)):
        if raw.FPDFAnnot_IsOptionSelected(form, field, at):
            labels.append(_string(raw.FPDFAnnot_GetOptionLabel, form, field, at))
    return name, ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, field)


def _entry(field: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, field, key)


def _string(getter: Callable[..., int], *args: Any) -> str:
    size = getter(*args, None, 0)  # bytes of UTF-16, with a closing zero
    buffer = ctypes.create_string_buffer(size)
    getter(*args, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _place(lines: list[PageLine], value: Word) -> bool:
    """Put a field's value beside its label, if one is level with it or just above it."""
    level = [line for line in lines if value.bottom - 2 <= line.first.top - line.first.height / 2 <= value.top + 2]
    above = [line for line in lines if 0 <= line.first.top - value.top < 30 and line.first.left < value.right]
    if not level and not above:
        return False
    line = min(level or above, key=lambda line: min(abs(word.right - value.left) for word in line.words))
    edge = value.left if level else value.right
    at = sum(word.left < edge for word in line.words)
    beside = line.words[max(at - 1, 0)]  # it takes its label's box, so that no gap parts the two
    line.words.insert(at, replace(beside, text=value.text, walled=False))
    line.in_margin = False
    return True


def _mend_words(words: list[Word]) -> None:
    """Ligatures become letters. A hyphen at a line's end goes, unless the word has one elsewhere."""
    for word in words:
        if not word.text.isascii():
            word.text = word.text.translate(_LIGATURES)
    spellings = {_spelling(word.text) for word in words if "-" in word.text}
    for word in words:
        if _BROKEN_WORD in word.text:
            if _spelling(word.text) not in spellings:
                word.text = re.sub(f"{_BROKEN_WORD}(?=[a-z])", "", word.text)
            word.text = word.text.replace(_BROKEN_WORD, "-")


def _spelling(word: str) -> str:
    return re.sub(r"[^\w-]", "", word.lower().replace(_BROKEN_WORD, "-"))


def _part_tight_rows(lines: list[PageLine]) -> None:
    """In a table's longest rows, and often its first, the gaps are narrow. They count if they match a neighbour's."""
    widths = [len(line.cells) for line in lines]
    pairs = list(pairwise(range(len(lines))))
    for row, neighbour in (*pairs, *(pair[::-1] for pair in reversed(pairs))):
        if widths[row] > widths[neighbour] and len(replace(lines[neighbour], gap=_NARROW).cells) == widths[row]:
            lines[neighbour].gap, widths[neighbour] = _NARROW, widths[row]


def _drop_furniture(pages: Pages) -> None:
    """Page numbers, and all but the first of each running header or footer."""
    ends: dict[PageLine, int] = {}  # the lines in the margins, with their pages
    for number, lines in enumerate(pages):
        ends |= {line: number for line in (*lines[:2], *lines[2:][-2:]) if line.in_margin}
    counts = Counter(line.text for line in ends)
    offsets = Counter(_offset(line.text, number) for line, number in ends.items())
    numbered = {number for line, number in ends.items() if _PAGE_NUMBER.fullmatch(line.text)}
    seen = set()
    for line, number in ends.items():
        text = line.text
        offset = _offset(text, number)
        if _PAGE_NUMBER.fullmatch(text):  # a figure that keeps step with no other page may be a total
            counts_pages = len(numbered) > 1 and (offset is None or offsets[offset] > 1)
        else:
            counts_pages = offset is not None and offset <= 1 and offsets[offset] > max(3, len(pages) / 2)
        if counts_pages or (text in seen and counts[text] >= 3):
            pages[number].remove(line)
        seen.add(text)


def _offset(text: str, page: int) -> int | None:
    """How far a number that stands apart at the line's start or end is from the page's own."""
    number = re.search(r"^\d{1,4}(?=\t|$)|(?<=\t)\d{1,4}$", text)
    return int(number[0]) - page if number else None


def _drop_contents(lines: list[PageLine], page_count: int) -> None:
    """Dots lead to prices too, but only the numbers in a table of contents go up and stay within the file."""
    targets = {}
    for line in lines:
        if line.words[-1].text[-1:].isdigit() and (entry := _CONTENTS_LINE.search(line.text)):
            targets[line] = int(entry[1])
    numbers = [*targets.values(), page_count]
    if numbers == sorted(numbers):
        lines[:] = [line for line in lines if line not in targets]


def _mark_bookmarks(document: pdfium.PdfDocument, pages: Pages) -> bool:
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
        below = [line for line in lines if line.first.bottom <= top + 5 and not line.level]
        for heading in below[:200]:  # more lines than a page has room for
            text = heading.text
            if len(text) < len(title) + 15 and _letters(text).endswith(letters):
                break
        else:
            heading = PageLine([replace(lines[0].first if lines else Word(), text=title)])
            lines.insert(lines.index(below[0]) if below else len(lines), heading)
        heading.level = bookmark.level + 1
    return found


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _mark_large_lines(pages: Pages) -> None:
    """Without bookmarks, a heading is a short line in larger type than most of the text."""
    lines = [line for page in pages for line in page]
    usual = statistics.median(line.height for line in lines for _ in line.words) if lines else 0
    large = [line for line in lines if line.height > 1.2 * usual and len(line.words) <= 15 and "\t" not in line.text]
    heights = sorted({line.height for line in large}, reverse=True)
    for line in large:
        line.level = 1 + heights.index(line.height)
    for page in pages:
        for at in range(len(page) - 1, 0, -1):
            upper, lower = page[at - 1 : at + 1]
            if upper.level and upper.level == lower.level and upper.first.bottom - lower.first.top < upper.height / 2:
                upper.words += page.pop(at).words  # one heading, wrapped
