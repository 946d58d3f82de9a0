"""One background event loop runs every request, whichever thread or loop the caller is on."""

import asyncio
import atexit
import contextvars
import math
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from kenroute.calls import Call
from kenroute.errors import InputError

T = TypeVar("T")
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork leaves the thread behind
_starting = threading.Lock()
_spawned: set[object] = set()


def shared_loop(make: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop) -> asyncio.AbstractEventLoop:
    """`make` counts only on a process's first call."""
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = make()
            threading.Thread(target=loop.run_forever, name="kenroute-loop", daemon=True).start()
        return _loops[os.getpid()]


@atexit.register
def _let_threads_rest() -> None:
    """A result goes out before its tensors are freed. A thread that frees one while Python exits aborts the process."""
    if os.getpid() in _loops:
        wait([submit(asyncio.sleep(0.001))], timeout=1)
    if working := next((thread for thread in threading.enumerate() if thread.name == "kenroute-work"), None):
        working.join(timeout=1)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, shared_loop())


def spawn(work: Coroutine[Any, Any, None]) -> None:
    """Start work that reports its own outcome."""
    loop = shared_loop()
    running = loop.create_task(work) if running_loop() is loop else submit(work)
    _spawned.add(running)  # the loop holds its tasks only weakly
    running.add_done_callback(_spawned.discard)


def refuse_to_block() -> None:
    if running_loop() is shared_loop():
        raise InputError("this call would block every request; from async code, use the async form, such as `aask`")


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Wait on this thread. An interrupt, such as Ctrl-C, cancels the work and waits while it clears up."""
    refuse_to_block()
    running = threading.Lock()

    async def run() -> T:
        with running:
            return await work

    future = submit(run())
    try:
        return future.result()
    finally:
        future.cancel()
        with running:
            pass


async def gathered(work: Iterable[Awaitable[T]]) -> list[T]:
    """`asyncio.gather` as a coroutine, which another thread can make."""
    return await asyncio.gather(*work)


async def in_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Not a pool: these threads mostly wait for a model's shared batch, and a pool's size would cap that batch."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="kenroute-work", daemon=True).start()
    return await asyncio.wrap_future(future)


@asynccontextmanager
async def interruptible(call: Call) -> AsyncIterator[None]:
    """Stop the block, with Cancelled or DeadlineError, as soon as the call is no longer wanted."""
    call.check()
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None
    is_running = True

    def look() -> None:
        nonlocal timer
        if not is_running or scope.expired():
            return
        left = call.remaining()
        if call.cancel.is_set() or left <= 0:
            scope.reschedule(0)
        elif left < math.inf:
            timer = loop.call_later(max(left, 0.01), look)  # the call's clock may have slowed by then

    try:
        async with asyncio.timeout(None) as scope:
            with call.cancel.calling(lambda: loop.call_soon_threadsafe(look)):
                look()
                yield
    except TimeoutError:
        call.check()
        raise
    finally:
        is_running = False
        if timer:
            timer.cancel()
