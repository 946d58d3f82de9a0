"""One walk over the XML of Word's pages, PowerPoint's slides, and what floats over Excel's cells."""

import re
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

from kenroute.markup.ooxml import ON, TAG_COST, Package, Properties, properties, value
from kenroute.markup.rich_text import PLAIN, Look, in_font, look_of, spelt
from kenroute.markup.typography import check_box
from kenroute.retrievers.documents.office.charts import chart_rows
from kenroute.retrievers.documents.office.equations import equation
from kenroute.retrievers.documents.office.numbering import Counts, WordLists, slide_label
from kenroute.retrievers.documents.sections import Block, paragraph
from kenroute.retrievers.documents.tables import TableRow, table_blocks

# Tracked deletions, the copy of a shape for old programs, a pronunciation guide, and settings.
_UNSEEN = {"del", "moveFrom", "Fallback", "rt", "pPr", "rPr", "sdtPr", "extLst"}
_CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n"}
_FLOATING = ("drawing", "pict", "object", "contentPart")
_UNREADABLE = {
    **dict.fromkeys(("pic", "imagedata", "contentPart"), "picture"),
    **dict.fromkeys(("object", "oleObj", "oleObjects", "altChunk", "subDoc"), "embedded object"),
    "control": "form control",
}
_SYMBOL = re.compile("[\uf020-\uf0ff]")
_DRAWN_FIELD = re.compile(r"\s*(EQ|SYMBOL)\b")  # these store no result


class OfficeReader:
    """Only Word has the styles, lists and notes that are looked up here."""

    def __init__(self, package: Package) -> None:
        self._package, self._spend = package, package.spend
        self._unresolved = {style.get("styleId", ""): style for style in package.related("styles").findall("style")}
        self._styles: dict[str, Properties] = {}
        self._lists = WordLists(package.related("numbering"))
        notes = [*package.related("footnotes"), *package.related("endnotes")]
        self._notes = {(f"{note.tag}Reference", note.get("id")): note for note in notes}

    def each(self, nodes: Iterable[Element], part: str) -> list[Block]:
        """A node that cannot be read is noted, and costs no other."""
        found: list[Block] = []
        for node in nodes:
            with self._package.surviving(part):
                found += self.blocks(node)
        return found

    def blocks(self, node: Element) -> Iterator[Block]:
        tag, link = node.tag, node.get("r:id")
        if tag == "p":
            yield from self._paragraph(node)
        elif tag in _UNSEEN or _is_hidden(node):
            return
        elif tag == "tbl":
            yield from self._table(node)
        elif tag in ("txBody", "rich"):
            counts: Counts = {}
            for line in node.findall("p"):
                if text := spelt(self._runs(line, {}, [])).strip():
                    yield Block(f"{slide_label(line, counts)}{text}\n\n")
        elif tag == "chart" and link:
            yield from self._chart(link)
        elif tag == "relIds":
            yield from self._diagram(node.get("r:dm", "?"))
        elif tag == "drawing" and link:
            yield from self.blocks(self._package.part(link))
        elif tag == "textpath":  # WordArt, or a watermark
            yield Block(f"{node.get('string', '')}\n\n")
        elif tag in _UNREADABLE:
            self._package.unread[_UNREADABLE[tag]] += 1
        else:
            for child in node:
                yield from self.blocks(child)

    def text(self, node: Element) -> str:
        """On one line, with each row of a table in brackets."""
        parts = [f"({block.text})" if block.alone else block.text for block in self.blocks(node)]
        return " ".join(" ".join(parts).split())

    def _paragraph(self, node: Element) -> Iterator[Block]:
        own = self._styled(node.find("pPr"))
        floating: list[Element] = []
        runs = list(self._runs(node, own, floating))
        text, style = spelt(runs).strip(), own.get("style", "")
        label = ""
        # An empty item takes a number, unless it was deleted or hidden as a whole.
        if "numId" in own and (text or not properties(node.find("pPr/rPr")).keys() & {"del", "moveFrom", "vanish"}):
            with self._package.surviving("numbering"):
                label = self._lists.label(own)
        heading = re.fullmatch(r"heading (\d)", style)
        outline = int(heading[1]) - 1 if heading else int(own.get("outlineLvl", 9))
        if not text or re.fullmatch(r"(toc|contents) \d", style):
            pass
        elif style == "title":
            yield Block(text, 1)
        elif outline < 9:
            yield Block(label + text, outline + 2)
        elif label:
            yield Block(f"\n{label}{text}\n")
        else:
            yield paragraph(text, all(look.is_bold for look, piece in runs if piece.strip()))
        for shape in floating:
            for block in self.blocks(shape):  # a heading in a box does not head the text outside it
                yield Block(f"\n\n{block.text}\n") if block.level else block

    def _runs(self, node: Element, own: Properties, floating: list[Element]) -> Iterator[tuple[Look, str]]:
        """The pieces of a paragraph's text. The shapes that hang on it are added to `floating`."""
        for child in node:
            tag = child.tag
            if tag == "t":
                text = child.text or ""
                self._spend(2 * len(text))
                if "sym" in own:  # PowerPoint's font for the symbols among ordinary letters
                    text = _SYMBOL.sub(lambda symbol: in_font(symbol[0], own["sym"]), text)
                yield look_of(own, is_short=len(text) < 5), text
            elif tag in ("r", "fld"):
                inner = own | self._styled(child.find("rPr"))
                if inner.get("vanish") not in ON:
                    yield from self._runs(child, inner, floating)
            elif tag in _UNSEEN:
                continue
            elif tag in _CHARACTERS:
                yield PLAIN, _CHARACTERS[tag]
            elif tag == "noBreakHyphen":
                yield look_of(own), "-"
            elif tag in _FLOATING:
                floating.append(child)
            elif tag in ("sym", "symEx"):
                glyph = in_font(chr(int(child.attrib["char"], 16)), child.get("font", ""))
                yield look_of(own)._replace(font=""), glyph
            elif tag in ("oMath", "oMathPara"):
                self._spend(10 * sum(map(len, child.itertext())))
                yield PLAIN, equation(child)
            elif tag == "instrText" and _DRAWN_FIELD.match(child.text or ""):
                self._package.unread["equation field"] += 1
            elif tag == "checkBox":
                box = properties(child)
                yield PLAIN, check_box(box.get("checked", box.get("default")) in ON)
            elif tag == "ddList":
                chosen = int(value(child, "result") or value(child, "default") or 0)
                yield PLAIN, value(child, f"listEntry[{chosen + 1}]")
            elif (note := self._notes.pop((tag, child.get("id")), None)) is not None:
                yield PLAIN, f" [{self.text(note)}]"
            else:
                yield from self._runs(child, own, floating)

    def _styled(self, node: Element | None) -> Properties:
        """A paragraph's or run's own settings, over those of its style."""
        if node is None:
            return {}
        own = properties(node) | properties(node.find("numPr"))
        own = self._style(own.get("pStyle") or own.get("rStyle", "")) | own
        self._spend(len(own))
        return own

    def _style(self, name: str) -> Properties:
        # Each is taken out to be resolved, since styles could be based on each other in a circle.
        if (style := self._unresolved.pop(name, None)) is not None:
            own = self._style(value(style, "basedOn")) | self._styled(style.find("pPr")) | properties(style.find("rPr"))
            self._styles[name] = own | {"style": value(style, "name").lower()}
        return self._styles.get(name, {})

    def _table(self, node: Element) -> Iterator[Block]:
        """A merged cell's text fills its range."""
        rows = [row for row in _inside(node, "tr") if row.find("trPr/del") is None]
        if all(len(list(_inside(row, "tc"))) < 2 for row in rows):  # a frame around ordinary text
            for row in rows:
                yield from self.blocks(row)
            return
        grid: list[TableRow] = []
        above: TableRow = []
        for row in rows:
            cells = [""] * min(int(value(row, "trPr/gridBefore") or 0), 64)
            for cell in _inside(row, "tc"):
                own = properties(cell.find("tcPr"))
                merges = own | cell.attrib  # Word's, and PowerPoint's
                if merges.get("vMerge") in (*ON, "continue") and len(above) > len(cells):
                    text = above[len(cells)]
                elif merges.get("hMerge") in (*ON, "continue") and cells:
                    text = cells[-1]
                else:
                    text = self.text(cell)
                span = min(int(own.get("gridSpan", 1)), 64)
                self._spend(span * (len(text) + TAG_COST))
                cells += [text] * span
            grid.append(cells)
            above = cells
        marks = [properties(row.find("trPr")).get("tblHeader") in ON for row in rows]
        header_rows = [*marks, False].index(False)  # Word heeds the mark only on the first rows
        for block in table_blocks(grid, header_rows or None):
            self._spend(len(block.text))
            yield block

    def _chart(self, name: str) -> Iterator[Block]:
        chart = self._package.part(name)
        for title in chart.iter("title"):
            yield Block(f"{self.text(title) or title.findtext('.//v', '')}\n\n")
        with self._package.surviving(name):
            row = ""
            for row in chart_rows(chart):
                self._spend(len(row))
                yield Block(row, alone=True)
            if not row:
                self._package.unread["chart"] += 1

    def _diagram(self, name: str) -> Iterator[Block]:
        """Each box of a SmartArt, after the box that it is under."""
        model = self._package.part(name)
        texts = {point.get("modelId"): self.text(point) for point in model.iter("pt")}
        links = (link for link in model.iter("cxn") if link.get("type", "parOf") == "parOf")
        parents = {link.get("destId"): texts.get(link.get("srcId")) for link in links}
        for box, text in texts.items():
            if text:
                line = " > ".join(filter(None, [parents.get(box), text]))
                self._spend(len(line))
                yield Block(f"{line}\n\n")


def _is_hidden(shape: Element) -> bool:
    """A shape's first child holds its name, or is its name."""
    names = shape.find("docPr")
    if names is None and len(shape):
        names = shape[0].find("cNvPr")
    return names is not None and names.get("hidden") in ON


def _inside(node: Element, tag: str) -> Iterator[Element]:
    """Rows or cells, also those that a content control wraps."""
    for child in node:
        if child.tag == tag:
            yield child
        else:
            yield from _inside(child, tag)
