"""SIGHUP reads the policy again."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kenroute.errors import KenrouteError
from kenroute.telling import Note


@contextmanager
def reloading(reload: Callable[[], None] | None, note: Note) -> Iterator[None]:
    """Reloads run on a thread, one at a time. Windows has no such signal."""
    if reload is None or not hasattr(signal, "SIGHUP"):
        yield
        return
    alone = threading.Lock()

    def run() -> None:
        with alone:
            try:
                reload()
                note("reloaded")
            except KenrouteError as error:
                note(f"not reloaded, so the policy stays as it was: {error}")
            except Exception:
                logging.getLogger(__name__).exception("not reloaded, so the policy stays as it was")

    signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=run, name="kenroute-reload", daemon=True).start())
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # while the last bills are written
