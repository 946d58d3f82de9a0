"""Cutting a section into passages of whole sentences that fit the embedder's window."""

from collections.abc import Iterator
from dataclasses import replace

from kenroute.models.encoders.embedder import Embedder
from kenroute.records import Passage
from kenroute.retrievers.documents.sentences import sentences

_BLOCK = 100_000  # characters tokenized at once, since an encoding takes about 100 bytes a token


def chunk(section: Passage, embedder: Embedder, size: int, overlap: int) -> list[Passage]:
    """Passages of about `size` tokens. A longer sentence stays whole if the window can take it."""
    heading = _heading(section.title, embedder)
    room = embedder.room
    if heading:
        room -= embedder.count([heading])[0] + 2  # joining can change how the first word is split
    size = min(size, room)
    units = list(_units(section.text, embedder, size, room))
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
        full = tokens + count > size and tokens >= scrap and left >= scrap
        if tokens and (full or tokens + count > room):
            yield "".join(text for text, _ in held).strip()
            while held and (tokens > overlap or tokens + count > size):
                tokens -= held.pop(0)[1]
        held.append((text, count))
        tokens, left = tokens + count, left - count
    if tokens:
        yield "".join(text for text, _ in held).strip()
