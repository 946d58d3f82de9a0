"""Text that is piped into `ask` or `decide`."""

import os
import stat
import sys
import threading

from kenroute.cli.terminal.console import aside
from kenroute.errors import InputError
from kenroute.messages.queries import MAX_CHARACTERS
from kenroute.textfiles import decode

_MAX_BYTES = 4 * MAX_CHARACTERS
PATIENCE = 3.0  # seconds; a script's own input may stay open and empty for ever


def with_piped_text(question: str | None) -> str | None:
    """The question, then what standard input holds. Without a question, or with "-", the input is the question."""
    if question in (None, "-"):
        return _read(None) if question or _is_piped() else None
    if _is_piped() and (text := _read(PATIENCE)):
        return f"{question}\n\n{text}"
    return question


def _is_piped() -> bool:
    try:
        number = sys.stdin.fileno()
        mode = os.fstat(number).st_mode
    except (AttributeError, OSError, ValueError):  # there is no real standard input
        return False
    # A file that is partly read belongs to a shell loop around this command.
    return stat.S_ISFIFO(mode) or (stat.S_ISREG(mode) and os.lseek(number, 0, os.SEEK_CUR) == 0)


def _read(patience: float | None) -> str:
    first: list[bytes] = []
    reader = threading.Thread(target=lambda: first.append(os.read(sys.stdin.fileno(), 1)), daemon=True)
    reader.start()
    reader.join(patience)
    if not first:
        aside(f"nothing came through the pipe in {patience:g} s, so only the question is asked")
        return ""
    data = first[0] + sys.stdin.buffer.read(_MAX_BYTES)
    if len(data) > _MAX_BYTES:
        raise InputError(f"the piped text is over the limit of {MAX_CHARACTERS:,} characters; use --docs for it")
    return decode(data, "the piped input").strip("\n")
