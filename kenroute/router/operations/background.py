"""Bounded work that follows a request without delaying it."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from kenroute.calls import Call
from kenroute.errors import Cancelled, KenrouteError

T = TypeVar("T")
RUNNING = 16  # a quarter of a local model's batch, which leaves the rest to callers
PENDING = 256
_log = logging.getLogger(__name__)


class Dropped(KenrouteError):
    """Too much work was waiting already."""


class Background(Generic[T]):
    """Every piece of work is reported exactly once: with its value, its error, or that it never finished."""

    def __init__(self) -> None:
        self._turns = threading.Semaphore(RUNNING)
        self._changed = threading.Condition()
        self._pending: dict[str, tuple[Call, Callable[[T | KenrouteError], None]]] = {}

    def start(self, work: Callable[[Call], T | KenrouteError], report: Callable[[T | KenrouteError], None]) -> None:
        call = Call()
        with self._changed:
            if room := len(self._pending) < PENDING:
                self._pending[call.id] = call, report
        if room:
            # A daemon, since a local model stops serving once the interpreter begins to exit.
            threading.Thread(target=self._run, args=(work, call), name="kenroute-background", daemon=True).start()
        else:
            report(Dropped(f"{PENDING} comparisons were waiting already, so this one was left out"))

    def finish(self, patience: float) -> None:
        """Wait this many seconds for what is pending, and give up on the rest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, patience)
            for call, _ in list(self._pending.values()):
                call.cancel.set()
                self._end(call, Cancelled("the router was closed before the comparison had finished"))

    def _run(self, work: Callable[[Call], T | KenrouteError], call: Call) -> None:
        with self._turns:
            try:
                call.check()
                outcome = work(call)
            except KenrouteError as error:
                outcome = error
            except Exception as error:  # nobody is waiting to be told
                _log.exception("a comparison failed")
                outcome = KenrouteError(f"the comparison failed with {type(error).__name__}")
        self._end(call, outcome)

    def _end(self, call: Call, outcome: T | KenrouteError) -> None:
        with self._changed:
            if pending := self._pending.pop(call.id, None):
                self._changed.notify_all()
                pending[1](outcome)
