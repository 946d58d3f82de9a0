"""When a model may be called: its slots, its rate limit, and its rest after failures."""

import asyncio
import heapq
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

from kenroute.calls import Call
from kenroute.errors import TierError
from kenroute.models.remote.failures import RateLimited

STRIKES = 3  # requests in a row that fail after all their retries; fewer would trip on a merely flaky tier
# In seconds, for a caller who waits and for a row of a batch. Past these, the request takes its next route.
LONGEST_WAIT = {False: 30, True: 120}  # one pause
_PATIENCE = {False: 10, True: 90}  # refusals with no success between them
MOST_LIMITS = 30  # rate limits that one request waits out
_REMEMBERED_PROMPTS = 1000


def backoff(failures: int) -> float:
    return min(0.25 * 2 ** min(failures, 5), 8) * random.uniform(0.5, 1)


class Pace:
    """Slots in order of arrival. A rate limit pauses everyone and halves the slots; each success gives one back."""

    def __init__(self, concurrency: int, retries: int, cooldown: float) -> None:
        self._most, self._retries, self._cooldown = concurrency, retries, cooldown
        self._slots, self._active = concurrency, 0
        self._waiting: list[tuple[int, asyncio.Future[None]]] = []
        self.tickets = itertools.count()
        self._has_succeeded = False
        self._rounds = 0  # of refusals since the last success; calls that were in flight together make one
        self._first = self._latest = self._until = -math.inf  # the first and latest round, and the pause's end
        self._cause, self._was_asked = "", False  # whether the server named the pause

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

    def succeeded(self) -> None:
        self._has_succeeded, self._rounds = True, 0
        self._slots = min(self._slots + 1, self._most)

    def limited(self, error: RateLimited, sent: float) -> None:
        """`sent` is when the refused call went out."""
        now = time.monotonic()
        if sent >= self._latest:
            if not self._rounds or now > self._until + _PATIENCE[True]:
                self._rounds, self._first = 0, now
            self._until = now + (error.retry_after or backoff(self._rounds))
            self._rounds, self._latest = self._rounds + 1, now
            self._slots = max(min(self._slots, self._active) // 2, 1)
        self._until, self._cause = max(self._until, now + (error.retry_after or 0)), str(error)
        self._was_asked = bool(error.retry_after)

    def can_wait(self, call: Call) -> bool:
        """`retries: 0` asks for the next route at once, but a batch still waits for a model that has answered."""
        left = self._until - time.monotonic()
        is_stuck = self._rounds > self._retries and self._until - self._first > _PATIENCE[call.in_batch]
        is_late = left > LONGEST_WAIT[call.in_batch] or (not call.in_batch and left > call.remaining())
        return bool(self._retries or (call.in_batch and self._has_succeeded)) and not (is_stuck or is_late)

    def _pause(self, call: Call) -> float:
        now = time.monotonic()
        left = max(self._until - now, 0.0)
        if not left or self.can_wait(call):
            return left
        # Even after "come back tomorrow", a call now and then finds out whether that still holds.
        if now >= self._latest + self._cooldown or not (self._retries or self._was_asked):
            return 0.0
        state = f"the model is cooling down for {math.ceil(left)} s more after a rate limit"
        raise RateLimited(f"{state}: {self._cause}", retryable=True, retry_after=left)

    async def _acquire(self, ticket: int) -> None:
        if self._active < self._slots and not self._waiting:
            self._active += 1
            return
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
    """Fails fast while a tier looks dead. After the pause, one more failure starts the next and one success ends it.

    It takes failures of different prompts to look dead. A prompt that keeps failing cools down alone.
    """

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, seconds
        self._failures: dict[Hashable, int] = {}  # by prompt, since the last success
        self._until: dict[Hashable, float] = {}  # by prompt; under None, for all
        self._cause = ""

    def check(self, prompt: Hashable) -> None:
        for whom, words in ((None, ""), (prompt, " for this prompt")):
            if (left := self._until.get(whom, 0) - time.monotonic()) > 0:
                state = f"{self._name} is cooling down{words} for {math.ceil(left)} s more"
                raise TierError(f"{state}. Its last failure: {self._cause}", retryable=True, retry_after=left)

    def succeeded(self) -> None:
        self._failures.clear()
        self._until.clear()

    def failed(self, prompt: Hashable, cause: str, asked_to_wait: float = 0) -> None:
        if len(self._failures) < _REMEMBERED_PROMPTS:
            self._failures[prompt] = self._failures.get(prompt, 0) + 1
        self._cause, now = cause, time.monotonic()
        if self._failures.get(prompt, 0) >= STRIKES:
            self._until[prompt] = now + self._seconds
        pause = self._seconds if len(self._failures) >= STRIKES else min(asked_to_wait, self._seconds)
        self._until[None] = max(self._until.get(None, 0), now + pause)
