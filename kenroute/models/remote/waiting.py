"""Waiting for another program without outliving the request's deadline or its cancellation."""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from kenroute.errors import KenrouteError
from kenroute.models.backend import Generation, Prompt
from kenroute.queries import Call

END = object()
_TICK = 0.05  # seconds; a thread cannot wait on a queue and on an event at once
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a thread does not survive a fork
_starting = threading.Lock()


def network_loop() -> asyncio.AbstractEventLoop:
    """The loop that owns every socket. Unlike a blocked thread, a task on it can be stopped at any moment."""
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="kenroute-network", daemon=True).start()
        return _loops[os.getpid()]


def receive(inbox: "queue.SimpleQueue[Any]", call: Call, timeout: float) -> Iterator[Any]:
    """Items up to END. An exception among them is raised, and so is TimeoutError after `timeout` seconds in all."""
    limit = time.monotonic() + timeout
    while True:
        call.check()
        if (left := limit - time.monotonic()) <= 0:
            raise TimeoutError
        try:
            item = inbox.get(timeout=max(0, min(_TICK, left, call.remaining())))
        except queue.Empty:
            continue
        if item is END:
            return
        if isinstance(item, BaseException):
            raise item
        yield item


@contextmanager
def holding(slots: threading.Semaphore, call: Call) -> Iterator[None]:
    while not slots.acquire(timeout=_TICK):
        call.check()
    try:
        call.check()
        yield
    finally:
        slots.release()


def each_row(
    answer: Callable[[Prompt], Generation], prompts: Sequence[Prompt], workers: int
) -> list[Generation | KenrouteError]:
    """Answer the prompts side by side. A row that fails gives its error."""

    def row(prompt: Prompt) -> Generation | KenrouteError:
        try:
            return answer(prompt)
        except KenrouteError as error:
            return error

    if len(prompts) <= 1:
        return [row(prompt) for prompt in prompts]
    pool = ThreadPoolExecutor(min(workers, len(prompts)), thread_name_prefix="kenroute-tier")
    try:
        return list(pool.map(row, prompts))
    except BaseException:  # Ctrl-C: stop paying for answers that nobody will read
        for prompt in prompts:
            prompt.call.cancel.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
