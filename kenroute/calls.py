"""The handles of one request: its id, its deadline, and the means to cancel it."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kenroute.errors import Cancelled, DeadlineError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class CancelEvent(threading.Event):
    """An event that can also wake an event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._listeners: list[Callable[[], object]] = []

    def set(self) -> None:
        super().set()
        for listener in list(self._listeners):
            listener()

    @contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


class Clock:
    """A request's own time. It is time.monotonic until it is slowed."""

    def __init__(self) -> None:
        self._state = (0.0, 0.0, 1.0)  # its reading, the moment of that reading, and its speed since
        self._speeds: list[float] = []

    def now(self) -> float:
        reading, since, speed = self._state
        return reading + (time.monotonic() - since) * speed

    @contextmanager
    def slowed(self, speed: float) -> Iterator[None]:
        self._speeds.append(speed)
        self._state = (self.now(), time.monotonic(), min(self._speeds))
        try:
            yield
        finally:
            self._speeds.remove(speed)
            self._state = (self.now(), time.monotonic(), min(self._speeds, default=1.0))


@dataclass(frozen=True)
class Call:
    """The handles of one request, which any thread may use."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    deadline: float = math.inf  # on `clock`
    cancel: CancelEvent = field(default_factory=CancelEvent)
    on_text: Callable[[str], None] | None = None  # receives text once it is safe to show
    on_piece: Callable[[Any], None] | None = None  # for a server: thinking, and a reply in its client's own API
    caller_loop: "AbstractEventLoop | None" = None  # an async caller's, to which its LangChain models may be tied
    in_batch: bool = False
    clock: Clock = field(default_factory=Clock)

    def remaining(self) -> float:
        return self.deadline - self.clock.now()

    def queued(self) -> AbstractContextManager[None]:
        """Around a wait for a slot. A row is not late because the other rows of its batch went first."""
        return self.clock.slowed(0.0) if self.in_batch else nullcontext()

    def check(self) -> None:
        """Raise if the work is no longer wanted."""
        if self.cancel.is_set():
            raise Cancelled("the request was cancelled")
        if self.remaining() <= 0:
            raise DeadlineError("the request's deadline passed; raise limits.deadline_seconds", retryable=True)
