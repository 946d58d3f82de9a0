"""The one stream under every way of asking: text, then tool calls, then the result."""

import asyncio
import contextlib
import contextvars
import threading
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from kenroute.calls import Call, CancelEvent
from kenroute.concurrency import refuse_to_block, running_loop, spawn
from kenroute.errors import InputError, KenrouteError
from kenroute.records import Decision, Result, ToolCall

Event = str | ToolCall | Decision


class Events:
    """Read it once, with `for` or `async for`. The work begins then; leaving the loop early, or `close`, stops it.

    A route with `verify` gives no text until its answer has passed. A failure is raised as KenrouteError.
    """

    def __init__(
        self, work: Callable[[Call], Awaitable[Decision | KenrouteError]], *, stream: bool, pieces: bool = False
    ) -> None:
        self.request_id = uuid.uuid4().hex
        self._work, self._stream, self._pieces = work, stream, pieces
        self._context = contextvars.copy_context()  # the asker's, which their retriever may read
        self._cancel = CancelEvent()
        self._queue: deque[Event] = deque()
        self._wake: Callable[[], object] | None = None  # set while the reader waits
        self._is_started = False
        self._has_text = False
        self._outcome: Decision | BaseException | None = None

    @property
    def result(self) -> Decision:
        if self._outcome is None:
            raise InputError("the answer is not finished; read the stream to its end first")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    @property
    def is_answered(self) -> bool:
        """Whether `result` is there already, even if some text is still unread."""
        return isinstance(self._outcome, Decision)

    @property
    def has_more(self) -> bool:
        """Whether the next event is there already."""
        return bool(self._queue)

    def close(self) -> None:
        self._cancel.set()

    def __iter__(self) -> Iterator[Event]:
        refuse_to_block()
        ready = threading.Event()
        self._start(None)
        with contextlib.closing(self):
            for event in self._drain(ready.set):
                if event is None:
                    ready.wait()
                    ready.clear()
                else:
                    yield event

    async def __aiter__(self) -> AsyncIterator[Event]:
        ready, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            if running_loop() is loop:
                ready.set()
            elif not loop.is_closed():
                loop.call_soon_threadsafe(ready.set)

        self._start(loop)
        with contextlib.closing(self):
            for event in self._drain(wake):
                if event is None:
                    await ready.wait()
                    ready.clear()
                else:
                    yield event

    def _start(self, caller_loop: asyncio.AbstractEventLoop | None) -> None:
        if not self._is_started:
            self._is_started = True
            on_text = self._put_text if self._stream else None
            on_piece = self._put if self._pieces else None
            call = Call(
                self.request_id, cancel=self._cancel, on_text=on_text, on_piece=on_piece, caller_loop=caller_loop
            )
            self._context.run(spawn, self._run(call))

    async def _run(self, call: Call) -> None:
        outcome: Decision | BaseException
        try:
            outcome = await self._work(call)
        except BaseException as error:  # raised again where the stream is read
            outcome = error
        if isinstance(outcome, Result):
            if outcome.answer and not self._has_text:
                self._queue.append(outcome.answer)
            elif outcome.caveat:
                self._queue.append(outcome.caveat)
            self._queue.extend(outcome.tool_calls)
        if isinstance(outcome, Decision):
            self._queue.append(outcome)
        self._outcome = outcome
        self._notify()

    def _put_text(self, text: str) -> None:
        self._has_text = True
        self._put(text)

    def _put(self, event: Any) -> None:
        self._queue.append(event)
        self._notify()

    def _notify(self) -> None:
        wake, self._wake = self._wake, None
        if wake:
            wake()

    def _drain(self, wake: Callable[[], object]) -> Iterator[Event | None]:
        """The events, and None wherever the reader must wait for `wake`."""
        while True:
            is_done = self._outcome is not None  # read first, so that no event can arrive unseen after it
            while self._queue:
                yield self._queue.popleft()
            if is_done:
                _ = self.result
                return
            self._wake = wake
            if not self._queue and self._outcome is None:
                yield None


class AnswerStream:
    """An answer's text, piece by piece, for `for` or `async for`; `result` has the rest once it ends."""

    def __init__(self, events: Events, *, at_once: bool) -> None:
        self._events = events
        if at_once:  # so that a caller can open several streams and read them in turn
            events._start(None)

    @property
    def result(self) -> Result:
        result = self._events.result
        assert isinstance(result, Result)
        return result

    def close(self) -> None:
        self._events.close()

    def __iter__(self) -> Iterator[str]:
        with contextlib.closing(self):
            yield from (event for event in self._events if isinstance(event, str))

    async def __aiter__(self) -> AsyncIterator[str]:
        with contextlib.closing(self):
            async for event in self._events:
                if isinstance(event, str):
                    yield event
