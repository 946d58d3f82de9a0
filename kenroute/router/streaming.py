"""Blocking work on a thread of its own, for async callers and for streams."""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from kenroute.calls import Call
from kenroute.errors import InputError
from kenroute.records import Result

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> "Future[T]":
    """Not a pool: these threads mostly wait for a shared batch, and a pool's size would cap that batch."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="kenroute-request", daemon=True).start()
    return future


async def awaited(work: Callable[[Call], T]) -> T:
    """Cancelling the awaiting task stops the work."""
    call = Call()
    try:
        return await asyncio.wrap_future(in_background(lambda: work(call)))
    finally:
        call.cancel.set()


class AnswerStream:
    """An answer's text, piece by piece, for `for` or `async for`; `result` has the rest once it ends.

    A route with `verify` gives nothing until its answer has passed. Leaving the loop early, or `close`, stops the work.
    """

    def __init__(self, work: Callable[[Call], Result]) -> None:
        self._pieces: deque[str] = deque()
        self._wake: Callable[[], object] = lambda: None
        self._call = call = Call(on_text=self._arrived)
        self._future = in_background(lambda: work(call))
        self._future.add_done_callback(lambda _: self._notify())

    @property
    def result(self) -> Result:
        if not self._future.done():
            raise InputError("the answer is not finished; read the stream to its end first")
        return self._future.result()

    def close(self) -> None:
        self._call.cancel.set()

    def __iter__(self) -> Iterator[str]:
        ready = threading.Event()
        self._wake = ready.set
        with contextlib.closing(self):
            for piece in self._drain(ready):
                if piece is None:
                    ready.wait()
                else:
                    yield piece

    async def __aiter__(self) -> AsyncIterator[str]:
        ready, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(ready.set)
        with contextlib.closing(self):
            for piece in self._drain(ready):
                if piece is None:
                    await ready.wait()
                else:
                    yield piece

    def _drain(self, ready: threading.Event | asyncio.Event) -> Iterator[str | None]:
        """The pieces, and None wherever the reader must wait for `ready`."""
        while True:
            ready.clear()
            done = self._future.done()  # read first, so that no piece can arrive unseen after it
            while self._pieces:
                yield self._pieces.popleft()
            if done:
                self._future.result()
                return
            yield None

    def _arrived(self, text: str) -> None:
        self._pieces.append(text)
        self._notify()

    def _notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            self._wake()
