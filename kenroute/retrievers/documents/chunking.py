"""Cutting a section into passages of whole sentences that fit the embedder's window."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kenroute.models.encoders.embedder import Embedder
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import CELL
from kenroute.retrievers.documents.sentences import sentences

_BLOCK = 100_000  # characters tokenized at once, since an encoding takes about 100 bytes a token
_ROW = re.compile(rf"[^\n]{{1,300}}?{re.escape(CELL)}[^\n:|]{{1,80}}: [^\n]*")  # "City: Madrid | Taxi: 42"
# Such a line says nothing apart from the description before it.
_FIELD = re.compile(r"[-*\s]*(?:Defaults?(?: value)?|Type|Range|Units?|(?:Allowed |Valid )?[Vv]alues|Min\w*|Max\w*): ")


def chunk(section: Passage, embedder: Embedder, size: int, overlap: int) -> list[Passage]:
    """Passages of about `size` tokens. A longer sentence stays whole if the window can take it."""
    heading = _heading(section.title, embedder)
    room = embedder.room
    if heading:
        room -= embedder.count([heading])[0] + 2  # joining can change how the first word is split
    size = min(size, room)
    if len(section.text) < 10 * size and 0 < embedder.count([section.text])[0] <= size:  # most rows and records
        return [section]
    if _ROW.fullmatch(section.text):
        packed = _row_parts(section.text, embedder, room)
    else:
        units = list(_units(section.text, embedder, size, room))
        if units and _FIELD.match(units[-1][0].strip().rpartition("\n")[2]):  # a setting's entry stays whole if it can
            size = room if sum(count for _, count in units) <= min(room, 3 * size) else size
        packed = list(_pack(units, size, overlap, room))
    # Sentences were counted one by one, and some tokenizers count differently once they are joined.
    counted = zip(packed, embedder.count(packed), strict=True)
    texts = [part for text, count in counted for part in (embedder.split(text, room) if count > room else [text])]
    return [replace(section, text=text) for text in texts]


def embedded_text(passage: Passage, embedder: Embedder) -> str:
    """What the embedder reads. The headings come first, since a short passage often does not name its subject."""
    return _heading(passage.title, embedder) + passage.text


def _heading(title: str, embedder: Embedder) -> str:
    if len(title.encode()) > embedder.room // 4:
        title = embedder.split(title, max(1, embedder.room // 4))[-1]  # the innermost headings
    return f"{title}\n" if title else ""


def _row_parts(row: str, embedder: Embedder, room: int) -> list[str]:
    """A row, whole if the window can take it. Else each part repeats the first cell, which names the record."""
    if embedder.count([row])[0] <= room:
        return [row]
    first, *cells = row.split(CELL)
    lead = embedder.count([first + CELL])[0]
    if lead > room // 2:
        return [row]
    units = [unit for cell in cells for unit in _units(cell + CELL, embedder, room - lead, room - lead)]
    return [first + CELL + part.removesuffix(CELL.rstrip()) for part in _pack(units, room - lead, 0, room - lead)]


def _units(text: str, embedder: Embedder, size: int, room: int) -> Iterator[tuple[str, int]]:
    """Sentences and their token counts; one that overflows the window comes as runs of words."""
    found = [sentence[at : at + _BLOCK] for sentence in sentences(text) for at in range(0, len(sentence), _BLOCK)]
    for at in range(0, len(found), 64):
        block = found[at : at + 64]
        for sentence, count in zip(block, embedder.count(block), strict=True):
            if count <= room:
                yield sentence, count
            else:
                pieces = [piece + " " for piece in embedder.split(sentence, size)]
                yield from zip(pieces, embedder.count(pieces), strict=True)


def _pack(units: list[tuple[str, int]], size: int, overlap: int, room: int) -> Iterator[str]:
    held: list[tuple[str, int]] = []
    tokens, left, scrap = 0, sum(count for _, count in units), size // 4
    for text, count in units:
        # A scrap such as "See above." joins its neighbour: alone it says nothing.
        full = tokens + count > size and tokens >= scrap and left >= scrap and not _FIELD.match(text)
        if tokens and (full or tokens + count > room):
            yield "".join(text for text, _ in held).strip()
            while held and (tokens > overlap or tokens + count > size):
                tokens -= held.pop(0)[1]
        held.append((text, count))
        tokens, left = tokens + count, left - count
    if tokens:
        yield "".join(text for text, _ in held).strip()
