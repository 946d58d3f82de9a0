"""Server-sent events, split as bytes: text-level line splitters also break at U+2028, which JSON may hold raw."""

from collections.abc import Iterable, Iterator


def events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each event."""
    data: list[bytes] = []
    for line in _lines(chunks):
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name == b"data":
            data.append(value.removeprefix(b" "))
        elif name == b"error":  # older llama.cpp servers report a failure in a field of its own
            data.append(b'{"error":' + value + b"}")
        elif not line and data:
            yield b"\n".join(data)
            data = []
    if data:
        yield b"\n".join(data)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    after_cr = False
    for chunk in filter(None, chunks):
        fresh = chunk.removeprefix(b"\n") if after_cr else chunk  # a CRLF split between two chunks
        after_cr = chunk.endswith(b"\r")
        for piece in fresh.splitlines(keepends=True):
            held.append(piece)
            if piece.endswith((b"\r", b"\n")):
                yield b"".join(held).rstrip(b"\r\n")
                held = []
    if held:
        yield b"".join(held)
