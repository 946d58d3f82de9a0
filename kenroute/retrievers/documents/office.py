"""Word documents and PowerPoint slides, and the checks that they share with Excel workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import (
    MAX_FILE_BYTES,
    Block,
    Skip,
    paragraph,
    places,
    sections,
    table_blocks,
)
from kenroute.textfiles import read_bytes

MAX_UNPACKED_BYTES = 300_000_000  # of XML, which takes about ten times that in memory
_LOCKED = b"\xd0\xcf\x11\xe0"  # the container of encrypted Office files, and of those from before 2007
_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
# Deleted and moved text, and the copy of a text box that is kept for old versions of Word.
_UNSEEN = {f"{_W}del", f"{_W}moveFrom", "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"}
_CHARACTERS = {f"{_W}tab": " ", f"{_W}br": "\n", f"{_W}cr": "\n", f"{_W}noBreakHyphen": "-"}
_ROMAN = (("c", 100), ("xc", 90), ("l", 50), ("xl", 40), ("x", 10), ("ix", 9), ("v", 5), ("iv", 4), ("i", 1))


@contextmanager
def opened(path: Path, kind: str) -> Iterator[io.BytesIO]:
    """An Office file's bytes. Whatever goes wrong while they are read becomes an InputError."""
    data = read_bytes(path, MAX_FILE_BYTES)
    if data.startswith(_LOCKED):
        raise InputError(f"it needs a password, or is in the old format; save it as {path.suffix} without one")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES / 1e6:.0f} MB; split it")
        yield io.BytesIO(data)
    except InputError:
        raise
    except Exception as error:  # a malformed file can raise nearly anything
        raise InputError(f"it cannot be read as {kind}: {error}") from None


def read_word(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    import docx

    with opened(path, "a Word document") as file:
        return iter(list(WordText(docx.Document(file)).sections()))


class WordText:
    """Walks the XML, since python-docx's own text leaves out tracked insertions, text boxes and content controls."""

    def __init__(self, document: Any) -> None:
        from docx.oxml import parse_xml

        self._body = document.element.body
        self._styles = {style.get(f"{_W}styleId"): style for style in document.styles.element.findall(f"{_W}style")}
        self._parts: dict[str, list[Any]] = {}
        for link in document.part.rels.values():
            kind = link.reltype.rpartition("/")[2]
            if kind in ("numbering", "footnotes", "endnotes", "header", "footer") and not link.is_external:
                self._parts.setdefault(kind, []).append(parse_xml(link.target_part.blob))
        self._counters: dict[str, list[int]] = {}  # for each list, where each of its levels has got to

    def sections(self) -> Iterator[Passage]:
        yield from sections(self._blocks(self._body))
        margins = (self._text(part) for kind in ("header", "footer") for part in self._parts.get(kind, ()))
        yield Passage("\n".join(dict.fromkeys(text.strip() for text in margins if any(map(str.isalpha, text)))))

    def _blocks(self, parent: Any) -> Iterator[Block]:
        for node in parent:
            if node.tag == f"{_W}p":
                yield from self._paragraph(node)
            elif node.tag == f"{_W}tbl":
                yield from self._table(node)
            elif node.tag not in _UNSEEN:
                yield from self._blocks(node)

    def _paragraph(self, node: Any) -> Iterator[Block]:
        text, style = self._text(node).strip(), (self._property(node, "name") or "").lower()
        if not text or re.fullmatch(r"(toc|contents) \d", style):
            return
        label, outline = self._label(node), self._property(node, "pPr/outlineLvl")
        if heading := re.fullmatch(r"heading (\d)", style):
            outline = str(int(heading[1]) - 1)
        if style == "title":
            yield Block(text, 1)
        elif outline and int(outline) < 9:
            yield Block(label + text, int(outline) + 2)
        elif label:
            yield Block(f"\n{label}{text}\n")
        else:
            runs = [run for run in node.iter(f"{_W}r") if self._text(run).strip()]
            yield paragraph(text, emphasised=all(self._is_on(run, "rPr/b") for run in runs))

    def _table(self, node: Any) -> Iterator[Block]:
        grid: list[list[str]] = []
        rows = [row for row in node.iter(f"{_W}tr") if next(row.iterancestors(f"{_W}tbl")) is node]
        for row in rows:
            cells: list[str] = []
            for cell in (cell for cell in row.iter(f"{_W}tc") if next(cell.iterancestors(f"{_W}tr")) is row):
                merged = _value(cell, "tcPr/vMerge") in ("", "continue") and grid and len(grid[-1]) > len(cells)
                text = grid[-1][len(cells)] if merged else self._text(cell)
                cells += [text] * min(int(_value(cell, "tcPr/gridSpan") or 1), 64)
            grid.append(cells)
        if max(map(len, grid), default=0) < 2:  # a frame around ordinary text
            yield from self._blocks(node)
        else:
            yield from table_blocks(grid, sum(self._is_on(row, "trPr/tblHeader") for row in rows) or None)

    def _text(self, node: Any) -> str:
        if node.tag in _UNSEEN or node.tag == f"{_W}pPr" or (node.tag == f"{_W}r" and self._is_on(node, "rPr/vanish")):
            return ""
        if node.tag == f"{_W}t":
            return str(node.text or "")
        if node.tag in (f"{_W}footnoteReference", f"{_W}endnoteReference"):
            parts = self._parts.get(node.tag.removeprefix(_W).replace("Reference", "s"), ())
            notes = (note for part in parts for note in part if note.get(f"{_W}id") == node.get(f"{_W}id"))
            return "".join(f" [{self._text(note).strip()}]" for note in notes)
        text = _CHARACTERS.get(node.tag) or "".join(map(self._text, node))
        return f"\n{text}\n" if node.tag == f"{_W}p" else text

    def _property(self, node: Any, path: str) -> str | None:
        """A paragraph's or run's own setting, or else that of its style or the styles that this is based on."""
        for _ in range(20):  # styles could be based on each other in a circle
            if (value := _value(node, path)) is not None:
                return value
            name = _value(node, "basedOn") or _value(node, "pPr/pStyle" if node.tag == f"{_W}p" else "rPr/rStyle")
            if (node := self._styles.get(name)) is None:
                break
        return None

    def _is_on(self, node: Any, path: str) -> bool:
        return self._property(node, path) in ("", "1", "true", "on")

    def _label(self, node: Any) -> str:
        """The bullet or number that Word would draw before a paragraph, such as "4.2 "."""
        number, depth = self._property(node, "pPr/numPr/numId"), int(self._property(node, "pPr/numPr/ilvl") or 0)
        if not (number or "").isdecimal() or "numbering" not in self._parts:
            return ""
        lists = self._parts["numbering"][0]
        if (instance := lists.find(f"{_W}num[@{_W}numId='{number}']")) is None:
            return ""
        name = _value(instance, "abstractNumId") or ""
        levels = lists.findall(f"{_W}abstractNum[@{_W}abstractNumId='{int(name)}']/{_W}lvl")
        if depth >= len(levels) or (form := _value(levels[depth], "numFmt")) == "none":
            return ""
        if form == "bullet":
            return "- "
        restarts = instance.find(f"{_W}lvlOverride/{_W}startOverride") is not None
        counts = self._counters.setdefault(f"list {number}" if restarts else name, [0] * len(levels))
        counts[depth:] = [counts[depth] + 1] + [0] * (len(levels) - depth - 1)
        label = _value(levels[depth], "lvlText") or ""
        for at, level in enumerate(levels[: depth + 1]):
            reached = int(_value(level, "start") or 1) + max(counts[at] - 1, 0)
            label = label.replace(f"%{at + 1}", _numeral(reached, _value(level, "numFmt") or ""))
        return f"{label} " if label else ""


def _value(node: Any, path: str) -> str | None:
    """The `val` of the element at `path`: "" if it has none, and None if there is no such element."""
    found = node.find(_W + path.replace("/", f"/{_W}"))
    return None if found is None else str(found.get(f"{_W}val", ""))


def _numeral(number: int, form: str) -> str:
    if form.endswith("Letter") and number <= 26:
        text = chr(ord("a") + number - 1)
    elif form.endswith("Roman") and number < 400:
        text = ""
        for letters, worth in _ROMAN:
            times, number = divmod(number, worth)
            text += letters * times
    else:
        return str(number)
    return text.upper() if form.startswith("upper") else text


def read_slides(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    import pptx

    found, hidden, blank = [], [], []
    with opened(path, "a PowerPoint file") as file:
        for number, slide in enumerate(pptx.Presentation(file).slides, 1):
            if slide.element.get("show") in ("0", "false"):
                hidden.append(number)
                continue
            title = slide.shapes.title
            blocks = [Block(" ".join(title.text.split()) if title is not None else "", 1)]
            blocks += _shapes([shape for shape in slide.shapes if title is None or shape != title])
            if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) and notes.text.strip():
                blocks += [Block("Notes", 2), Block(notes.text)]
            if not (read := [replace(section, slide=number) for section in sections(blocks)]):
                blank.append(number)
            found += read
    for numbers, why in ((hidden, "hidden"), (blank, "no text")):
        if numbers and found:
            skip(places(source, "slide", numbers), why)
    return iter(found)


def _shapes(shapes: Any) -> Iterator[Block]:
    """From the top of the slide down."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if shape.element.xpath("./*/p:cNvPr[@hidden='1' or @hidden='true'] | ./*/p:nvPr/p:ph[@type='sldNum']"):
            continue
        if hasattr(shape, "shapes"):  # a group
            yield from _shapes(shape.shapes)
        elif shape.has_text_frame:
            lines = (line.text.replace("\v", "\n") for line in shape.text_frame.paragraphs)
            yield Block("".join(f"{line}\n\n" for line in lines if line.strip()))
        elif getattr(shape, "has_table", False):
            yield from table_blocks([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False):
            yield from _chart(shape.chart)


def _chart(chart: Any) -> Iterator[Block]:
    if chart.has_title and chart.chart_title.has_text_frame:
        yield Block(chart.chart_title.text_frame.text + "\n\n")
    for plot in chart.plots:
        columns = [["", *plot.categories]]
        for series in plot.series:
            columns.append([series.name, *("" if value is None else f"{value:.15g}" for value in series.values)])
        yield from table_blocks(zip(*columns, strict=False), header_rows=1)
