"""What every command prints with: results go to standard output, all else to standard error.

All of it is text: a terminal gets no control character from it to obey.
"""

import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from kenroute.telling import OnProgress

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z")  # how a library's download bar starts each redrawing


def note(text: str, *, dim: bool = False) -> None:
    clear_status()
    text = plain(text)
    if dim and _is_terminal() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[2m{text}\x1b[0m"
    print(text, file=terminal(), flush=True)


aside = partial(note, dim=True)


def _is_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _Status(logging.Handler):
    """On a terminal, a line that the next output replaces."""

    is_shown = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            note(f"warning: {record.getMessage()}")
        elif not _is_terminal():
            note(record.getMessage())
        else:
            clear_status()
            width = shutil.get_terminal_size().columns - 1
            print(plain(record.getMessage())[:width], end="\r", file=terminal(), flush=True)
            self.is_shown = True


_status = _Status()


def clear_status() -> None:
    if _status.is_shown:
        _status.is_shown = False
        print("\r\x1b[K", end="", file=terminal(), flush=True)


@contextmanager
def model_status() -> Iterator[None]:
    """Show which model is being downloaded or loaded."""
    log = logging.getLogger("kenroute.models")
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(_status)
    try:
        yield
    finally:
        log.removeHandler(_status)
        log.setLevel(level)
        clear_status()


@contextmanager
def progress(label: str) -> Iterator[OnProgress]:
    """A progress bar, moved by calling the yielded function with (done, total). A log gets a line per tenth."""
    if not sys.stderr.isatty():
        shown = 0

        def line(done: int, total: int) -> None:
            nonlocal shown
            if total and done * 10 // total > shown:
                shown = done * 10 // total
                note(f"{label}: {done}/{total}")

        yield line
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(file=terminal())
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        print_plainly()  # the bar has put streams of its own in place, until it ends
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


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
