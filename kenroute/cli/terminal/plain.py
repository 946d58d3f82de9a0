"""Whatever a command prints is text: a terminal gets no control character from it to obey."""

import re
import sys
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z")  # how a library's download bar starts each redrawing


def plain(text: str) -> str:
    """Control characters are spelt out as JSON spells them. A last carriage return may be half of a line's end."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text.removesuffix("\r"))


class _Plain:
    def __init__(self, stream: TextIO, *, shows_bars: bool) -> None:
        self.unfiltered, self._shows_bars = stream, shows_bars

    def write(self, text: str) -> int:
        move = _BAR_MOVE.match(text) if self._shows_bars else None
        start = move.end() if move else 0
        self.unfiltered.write(text[:start] + plain(text[start:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def print_plainly() -> None:
    """From now on, for results, notes, logs and tracebacks alike."""
    if not isinstance(sys.stdout, _Plain):
        sys.stdout = _Plain(sys.stdout, shows_bars=False)
    if not isinstance(sys.stderr, _Plain):
        sys.stderr = _Plain(sys.stderr, shows_bars=sys.stderr.isatty())


def terminal() -> TextIO:
    """Standard error, for our own control sequences."""
    return getattr(sys.stderr, "unfiltered", sys.stderr)
