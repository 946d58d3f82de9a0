"""When a model may be called: its slots, its rate limit, and its rest after failures."""

import asyncio
import heapq
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from kenroute.calls import Call
from kenroute.errors import RemoteError
from kenroute.models.backend import Prompt
from kenroute.models.remote.failures import RateLimited, StatusError, TimedOut, Unreachable

STRIKES = 3  # requests in a row that fail after all their retries; fewer would trip on a merely flaky model
# In seconds, for a caller who waits and for a row of a batch. Past these, the request takes its next route.
LONGEST_WAIT = {False: 30, True: 120}  # one pause
_PATIENCE = {False: 10, True: 90}  # refusals with no success between them
MOST_LIMITS = 30  # rate limits that one request waits out
_REMEMBERED_PROMPTS = 1000
_OUTAGES = (502, 503, 529)  # statuses that speak of the server, where a 500 may be one prompt's crash


def backoff(failures: int) -> float:
    return min(0.25 * 2 ** min(failures, 5), 8) * random.uniform(0.5, 1)


class Pace:
    """Slots in order of arrival. A rate limit pauses everyone and halves the slots; each later success adds one."""

    def __init__(self, concurrency: int, cooldown: float, retries: int) -> None:
        self.retries = retries
        self._cooldown = cooldown
        self._most = self._slots = concurrency
        self._active = 0
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self.tickets = itertools.count()
        self._has_succeeded = False
        self._rounds = 0  # of refusals since the last success; calls that were in flight together make one
        self._first = self._latest = self._until = -math.inf  # the first and latest round, and the pause's end
        self._was_asked = False  # whether the server named the pause

    @asynccontextmanager
    async def turn(self, call: Call, ticket: int) -> AsyncIterator[None]:
        """Raises RateLimited if the pause is more than this call can wait for."""
        self._pause(call)
        with call.queued():
            await self._acquire(ticket)
        try:
            while pause := self._pause(call):
                with call.queued():
                    await asyncio.sleep(pause)
            yield
        finally:
            self._release()

    def hold(self, task: asyncio.Task) -> None:
        """A call that outlasts its turn keeps a slot."""
        self._active += 1
        task.add_done_callback(lambda _: self._release())

    def succeeded(self, sent: float) -> None:
        """A call that went out beside a refused one does not show that there is room again."""
        self._has_succeeded = True
        self._rounds = 0
        if sent >= self._latest:
            self._slots = min(self._slots + 1, self._most)

    def limited(self, error: RateLimited, sent: float) -> None:
        """`sent` is when the refused call went out."""
        now = time.monotonic()
        if sent >= self._latest:
            if not self._rounds or now > self._until + _PATIENCE[True]:
                self._rounds = 0
                self._first = now
            self._until = now + (error.retry_after or backoff(self._rounds))
            self._rounds += 1
            self._latest = now
            self._slots = max(min(self._slots, self._active) // 2, 1)
        self._until = max(self._until, now + (error.retry_after or 0))
        self._was_asked = bool(error.retry_after)

    def can_wait(self, call: Call) -> bool:
        """`retries: 0` asks for the next route at once, but a batch still waits for a model that has answered."""
        left = self._until - time.monotonic()
        is_stuck = self._rounds > self.retries and self._until - self._first > _PATIENCE[call.in_batch]
        is_late = left > LONGEST_WAIT[call.in_batch] or (not call.in_batch and left > call.remaining())
        return bool(self.retries or (call.in_batch and self._has_succeeded)) and not (is_stuck or is_late)

    def _pause(self, call: Call) -> float:
        now = time.monotonic()
        left = max(self._until - now, 0.0)
        if not left or self.can_wait(call):
            return left
        # Even after "come back tomorrow", a call now and then finds out whether that still holds.
        if now >= self._latest + self._cooldown or not (self.retries or self._was_asked):
            return 0.0
        state = f"the model is cooling down for {math.ceil(left)} s more after a rate limit"
        raise RateLimited(f"{state}; try later", retryable=True, retry_after=left)

    async def _acquire(self, ticket: int) -> None:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (ticket, granted))
        self._admit()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self._release()
            raise

    def _release(self) -> None:
        self._active -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._active < self._slots:
            _, granted = heapq.heappop(self._waiting)
            if not granted.cancelled():
                self._active += 1
                granted.set_result(None)


class CoolDown:
    """Fails fast while a model looks dead. After the pause, one more failure starts the next and one success ends it.

    It takes outages on different prompts to look dead. A prompt that keeps failing cools down alone. What the
    server said is not kept, since it may quote another caller.
    """

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        # These three hold what has happened since the last success.
        self._failures: Counter[int] = Counter()  # by prompt
        self._outages: set[Hashable] = set()  # the prompts that met one
        self._pauses: dict[int | None, tuple[float, str]] = {}  # its end and its cause, by prompt; under None, for all
        self._answered_at: float | None = None

    def check(self, prompt: Prompt) -> None:
        if not self._pauses:
            return
        for whom, words in ((None, ""), (_identity(prompt), " for this prompt")):
            until, cause = self._pauses.get(whom, (0.0, ""))
            if (left := until - time.monotonic()) > 0:
                state = f"{self._name} is cooling down{words} for {math.ceil(left)} s more"
                raise RemoteError(f"{state}, since it {cause}", retryable=True, retry_after=left)

    def succeeded(self) -> None:
        self._answered_at = time.monotonic()
        self._failures.clear()
        self._outages.clear()
        self._pauses.clear()

    def failed(self, prompt: Prompt, error: RemoteError, *, was_sent: bool = True, asked_to_wait: float = 0) -> None:
        which, cause, now = _identity(prompt), _cause(error), time.monotonic()
        if which in self._failures or len(self._failures) < _REMEMBERED_PROMPTS:
            self._failures[which] += 1
        if self._failures[which] >= STRIKES:
            self._pauses[which] = now + self._seconds, cause
        if was_sent and not self._is_outage(error):
            return
        if len(self._outages) < STRIKES:
            self._outages.add(which if was_sent else object())  # a refused connection is no prompt's fault
        pause = self._seconds if len(self._outages) == STRIKES else min(asked_to_wait, self._seconds)
        if pause:
            self._pauses[None] = max(self._pauses.get(None, (0.0, "")), (now + pause, cause))

    def _is_outage(self, error: RemoteError) -> bool:
        """Whether the failure says more about the model than about the prompt."""
        if isinstance(error, StatusError) and error.quotes_request:
            return False
        if self._answered_at is None:
            return True
        if isinstance(error, TimedOut):  # a long answer is silent too
            return time.monotonic() - self._answered_at > self._seconds
        return isinstance(error, StatusError) and error.status in _OUTAGES


def _identity(prompt: Prompt) -> int:
    return hash(repr((prompt.messages, prompt.settings)))


def _cause(error: RemoteError) -> str:
    if isinstance(error, StatusError):
        return f"answered HTTP {error.status}"
    if isinstance(error, Unreachable):
        return "could not be reached, or dropped the connection"
    return "fell silent" if isinstance(error, TimedOut) else "sent broken replies"
