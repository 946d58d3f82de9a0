"""Cutting a section into passages of whole sentences that fit the embedder's window."""

import re
from collections.abc import Iterator
from dataclasses import replace

from kenroute.models.encoders.embedder import Embedder
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import CELL
from kenroute.retrievers.documents.sentences import sentences

Unit = tuple[str, int]  # a sentence and its tokens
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
        units = _units(section.text, embedder, size, room)
        is_setting = units and _FIELD.match(units[-1][0].strip().rpartition("\n")[2])
        if is_setting and sum(count for _, count in units) <= min(room, 3 * size):  # its entry stays whole
            size = room
        packed = list(_pack(units, size, overlap, room))
    # Sentences were counted one by one, and some tokenizers count differently once they are joined.
    texts = []
    for text, count in zip(packed, embedder.count(packed), strict=True):
        texts += embedder.split(text, room) if count > room else [text]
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
    first, *cells = row.split(CELL)
    whole, lead = embedder.count([row, first + CELL])
    if whole <= room or lead > room // 2:
        return [row]
    room -= lead
    units = [unit for cell in cells for unit in _units(cell + CELL, embedder, room, room)]
    return [first + CELL + part.removesuffix(CELL.rstrip()) for part in _pack(units, room, 0, room)]


def _units(text: str, embedder: Embedder, size: int, room: int) -> list[Unit]:
    """A sentence that overflows the window comes as runs of words."""
    found = [sentence[at : at + _BLOCK] for sentence in sentences(text) for at in range(0, len(sentence), _BLOCK)]
    units = []
    for at in range(0, len(found), 64):
        block = found[at : at + 64]
        for sentence, count in zip(block, embedder.count(block), strict=True):
            if count <= room:
                units.append((sentence, count))
            else:
                pieces = [piece + " " for piece in embedder.split(sentence, size)]
                units += zip(pieces, embedder.count(pieces), strict=True)
    return units


def _pack(units: list[Unit], size: int, overlap: int, room: int) -> Iterator[str]:
    held: list[Unit] = []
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
