"""Bounded work that follows a request without delaying it."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from kenroute.calls import Call
from kenroute.concurrency import spawn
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
        self._turns = asyncio.Semaphore(RUNNING)
        self._changed = threading.Condition()
        self._pending: dict[str, tuple[Call, Callable[[T | KenrouteError], None]]] = {}

    def start(self, work: Callable[[Call], Awaitable[T]], report: Callable[[T | KenrouteError], None]) -> None:
        call = Call()
        with self._changed:
            has_room = len(self._pending) < PENDING
            if has_room:
                self._pending[call.id] = call, report
        if has_room:
            spawn(self._run(work, call))
        else:
            report(Dropped(f"{PENDING} comparisons were waiting already, so this one was left out"))

    def finish(self, patience: float) -> None:
        """Wait this many seconds for what is pending, and give up on the rest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, patience)
            for call, _ in list(self._pending.values()):
                call.cancel.set()
                self._end(call, Cancelled("the router was closed before the comparison had finished"))

    async def _run(self, work: Callable[[Call], Awaitable[T]], call: Call) -> None:
        outcome: T | KenrouteError
        async with self._turns:
            try:
                call.check()
                outcome = await work(call)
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
