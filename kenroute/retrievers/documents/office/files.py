"""Word documents, PowerPoint slides and Excel workbooks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from xml.etree.ElementTree import Element

from kenroute.markup.ooxml import TAG_COST, Package, Properties, opened
from kenroute.markup.workbooks import Workbook
from kenroute.records import Passage
from kenroute.retrievers.documents.data import row_passages
from kenroute.retrievers.documents.office.walk import OfficeReader
from kenroute.retrievers.documents.sections import Block, File, each_once, sections

_TITLES = ("title", "ctrTitle")
Spots = dict[str, tuple[float, float]]  # where a layout puts each placeholder, by its number and by its type


def read_word(file: File) -> Iterator[Passage]:
    with opened(file.data(), "a Word document", "document") as package:
        reader = OfficeReader(package)
        yield from sections(reader.each(package.root.iterfind("body/*"), package.main))
        # Word keeps the headers of first and even pages after they are switched off.
        options = package.related("settings")
        switches = {"first": package.root.find(".//titlePg"), "even": options.find("evenAndOddHeaders")}
        links = [*package.root.iter("headerReference"), *package.root.iter("footerReference")]
        shown = (link.get("r:id", "") for link in links if switches.get(link.get("type", ""), link) is not None)
        yield _margins(reader.each(map(package.part, dict.fromkeys(shown)), "header or footer"))
        for why in package.notices():
            file.skip(why)


def read_workbook(file: File) -> Iterator[Passage]:
    with opened(file.data(), "an Excel workbook", "workbook") as package:
        reader = OfficeReader(package)
        for sheet in Workbook(package).sheets():
            package.spend(sum(len(cell) for row in sheet.rows.values() for cell in row))
            for passage in chain(row_passages(sheet.rows), sections(reader.each(sheet.drawn, "drawing"))):
                yield replace(passage, sheet=sheet.name)
            for why in sheet.left_out + package.notices():
                file.skip(why, f"sheet {sheet.name}")


def read_slides(file: File) -> Iterator[Passage]:
    with opened(file.data(), "a PowerPoint file", "presentation") as package:
        reader = OfficeReader(package)
        fixed: list[Element] = []  # what layouts draw on their slides

        @cache
        def spots_of(layout: str) -> Spots:
            spots = dict(spots_of(master)) if (master := package.linked(layout, "slideMaster")) else {}
            for shape in _shapes(package.part(layout), spots):
                if kind := _placeholder(shape):
                    spots[kind] = spots[_placeholder(shape, "idx")] = _spot(shape, spots)
                else:
                    fixed.append(shape)
            return spots

        for number, entry in enumerate(package.root.findall("sldIdLst/sldId"), 1):
            name = entry.get("r:id", "?")
            slide = package.part(name)
            if slide.get("show") in ("0", "false"):
                file.skip("hidden", "slide", number)
                continue
            found: list[Passage] = []
            with package.surviving(name):
                shapes = _shapes(slide, spots_of(package.linked(name, "slideLayout")))
                package.spend(len(shapes) * 10 * TAG_COST)
                found += sections(_slide(package, reader, name, shapes))
            yield from (replace(passage, slide=number) for passage in found)
            for why in package.notices() or ([] if found else ["no text"]):
                file.skip(why, "slide", number)
        yield _margins(reader.each(fixed, "layout"))


def _slide(package: Package, reader: OfficeReader, name: str, shapes: list[Element]) -> Iterator[Block]:
    titles = [shape for shape in shapes if _placeholder(shape) in _TITLES]
    yield Block(" ".join(map(reader.text, titles)), 1)
    others = [shape for shape in shapes if _placeholder(shape) not in (*_TITLES, "sldNum")]
    yield from reader.each(others, name)
    page = package.part(package.linked(name, "notesSlide"))
    if notes := reader.each((shape for shape in page.iter("sp") if _placeholder(shape) == "body"), "notes"):
        yield from (Block("Notes", 2), *notes)


def _shapes(slide: Element, spots: Spots) -> list[Element]:
    """From the top of the slide down, and likewise inside each group."""
    for group in [*slide.iter("spTree"), *slide.iter("grpSp")]:
        group[1:] = sorted(group[1:], key=lambda shape: _spot(shape, spots))  # the first child is the group's name
    return slide.findall("cSld/spTree/*")


def _spot(shape: Element, spots: Spots) -> tuple[float, float]:
    if offset := _near(shape, "off"):
        return float(offset["y"]), float(offset["x"])
    return spots.get(_placeholder(shape, "idx")) or spots.get(_placeholder(shape), (0, 0))


def _placeholder(shape: Element, key: str = "type") -> str:
    """A placeholder's type, such as "title", or "" for any other shape."""
    placeholder = _near(shape, "ph")
    return "" if placeholder is None else placeholder.get(key, "body")


def _near(shape: Element, tag: str) -> Properties | None:
    """The attributes of one of the first elements in a shape, where its kind and place are."""
    return next((node.attrib for node in islice(shape.iter(), 30) if node.tag == tag), None)


def _margins(blocks: Iterable[Block]) -> Passage:
    """What every page or slide repeats, once, and without bare page numbers."""
    lines = (block.text.strip() for block in blocks if any(map(str.isalpha, block.text)))
    return Passage(each_once(lines, "\n"))
