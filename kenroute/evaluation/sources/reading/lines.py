"""Lines from pieces of text, with no more than one of them in memory."""

from collections.abc import Iterable, Iterator

MAX_RECORD = 32_000_000  # characters
TOO_LONG = f"the row is over the limit of {MAX_RECORD // 1_000_000} MB; shorten it"
BLANK = " \t\n\xa0\ufeff\x1a"


def split(chunks: Iterable[str]) -> Iterator[str | None]:
    """None stands for a line past the limit. Lines end at \\n alone: U+2028 is legal inside a JSON string."""
    begun: list[str] = []
    size = 0
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        if ended:
            yield "".join([*begun, ended[0]]) if size + len(ended[0]) <= MAX_RECORD else None
            yield from ended[1:]
            begun, size = [], 0
        size += len(rest)
        if size <= MAX_RECORD:
            begun.append(rest)
    if size:
        yield "".join(begun) if size <= MAX_RECORD else None


def numbered(chunks: Iterable[str]) -> Iterator[tuple[int, str | None]]:
    """The lines that are not blank, with their numbers."""
    for number, line in enumerate(split(chunks), 1):
        if line is None or (line := line.strip(BLANK)):
            yield number, line
