"""Merges the jobs of all callers into shared forward calls. Jobs join in the order of arrival, at any step."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Generic, TypeVar, cast

from kenroute.calls import Call
from kenroute.errors import Cancelled, KenrouteError, ModelError
from kenroute.models.engine.runner import Chunk, Runner
from kenroute.models.loading import compute

T = TypeVar("T")
Steps = Generator[list[Chunk], None, T]  # yields the chunks of its next forward call, and reads them on resuming
MAX_JOBS = 64
MAX_FREE_ROWS = 8
LONG_TOKENS = 512
_LONG_SHARE = 0.2  # of the time, for long prompts while other jobs want it
_LINGER = 0.03  # seconds after a job, in which its request is likely to come back with the next


class Job(Generic[T]):
    def __init__(self, steps: Steps[T], call: Call, size: int) -> None:
        self.steps, self.call = steps, call
        self.size = size  # the most bytes that it may hold
        self.chunks: list[Chunk] = []
        self.outcome: Future[T] = Future()
        self.outcome.set_running_or_notify_cancel()  # only the scheduler ends it
        self.queued = ExitStack()
        self.abandoned = False
        self.tokens_read = 0

    @property
    def tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def is_decoding(self) -> bool:
        return self.tokens <= MAX_FREE_ROWS

    @property
    def is_long(self) -> bool:
        """It has read much of its prompt, and needs more."""
        return not self.is_decoding and self.tokens_read >= LONG_TOKENS


class Scheduler:
    def __init__(self, name: str, runner: Runner) -> None:
        self._name, self._runner = name, runner
        self._waiting: deque[Job[Any]] = deque()
        self._active: list[Job[Any]] = []
        self._lock = threading.Lock()
        self._running = False
        self._long_turn = self._last_end = 0.0  # on the time.monotonic clock

    def submit(self, jobs: Sequence[Job[Any]]) -> None:
        self._enqueue(jobs)
        self._start()

    def run(self, jobs: Sequence[Job[T]]) -> list[T | KenrouteError]:
        """Run jobs to their ends, in batches shared with every other caller. An error keeps its place."""
        self.submit(jobs)
        try:
            return [cast(KenrouteError, job.outcome.exception()) or job.outcome.result() for job in jobs]
        finally:  # after an interrupt, nobody wants the rest
            for job in jobs:
                job.abandoned = True

    async def arun(self, job: Job[T], *, first: bool = False) -> T:
        """`first` is for a row that has had its turn in the queue."""
        self._enqueue([job], first=first)
        asyncio.get_running_loop().call_soon(self._start)  # after the other rows of its batch have joined
        try:
            return await asyncio.wrap_future(job.outcome)
        finally:
            job.abandoned = True

    def spare_rows(self) -> int:
        """The tokens that each decoding row can add to a call at little cost. In a job."""
        return self._runner.free_rows // len(self._active) - 1

    def _enqueue(self, jobs: Sequence[Job[Any]], *, first: bool = False) -> None:
        with self._lock:
            for job in jobs:
                job.queued.enter_context(job.call.queued())
                self._waiting.insert(0 if first else len(self._waiting), job)

    def _start(self) -> None:
        with self._lock:
            if not self._running:
                self._running = True
                compute.submit(self._tick, self._runner.lane)

    def _tick(self) -> None:
        """One forward call. It queues itself again, so that other models on the device get their turn."""
        self._drop_unwanted()
        while job := self._admit():
            self._advance(job)
        batch, began = self._choose(), time.monotonic()
        try:
            if batch:
                self._runner.run([chunk for job in batch for chunk in job.chunks])
        except Exception as error:
            for job in batch:
                self._end(job, self._failure(error))
        else:
            if any(job.is_long for job in batch):
                self._long_turn = began + (time.monotonic() - began) / _LONG_SHARE
            for job in batch:
                job.tokens_read += job.tokens
                self._advance(job)
        with self._lock:
            self._running = more = bool(self._active or self._waiting)
        if more:
            compute.submit(self._tick, self._runner.lane)
        else:
            self._runner.rest()

    def _drop_unwanted(self) -> None:
        with self._lock:
            jobs = [*self._active, *self._waiting]
        for job in jobs:
            try:
                job.call.check()
                if job.abandoned:
                    raise Cancelled("the request was interrupted")
            except KenrouteError as error:
                self._end(job, error.with_traceback(None))

    def _admit(self) -> Job[Any] | None:
        with self._lock:
            if not self._waiting or len(self._active) >= MAX_JOBS:
                return None
            if self._active and sum(job.size for job in self._active) + self._waiting[0].size > self._runner.memory:
                return None
            job = self._waiting.popleft()
            self._active.append(job)
            job.queued.close()
            return job

    def _choose(self) -> list[Job[Any]]:
        """The oldest job, every decoding row, and then the shortest prompts while the token budget lasts."""
        ready, now = self._active, time.monotonic()
        if now < self._long_turn and any(job.is_long for job in ready):
            if others := [job for job in ready if not job.is_long]:
                ready = others
            elif now < self._last_end + _LINGER:
                time.sleep(_LINGER / 10)
                return []
        batch: list[Job[Any]] = []
        tokens = 0
        for job in ready[:1] + sorted(ready[1:], key=lambda job: job.tokens):
            if job.is_decoding or tokens < self._runner.step_tokens or len(batch) == 1:
                batch.append(job)
                tokens += job.tokens
        return batch

    def _advance(self, job: Job[Any]) -> None:
        try:
            job.chunks = next(job.steps)
        except StopIteration as stop:
            self._end(job, stop.value)
        except Exception as error:
            self._end(job, self._failure(error))

    def _end(self, job: Job[Any], outcome: Any) -> None:
        with self._lock:
            (self._active if job in self._active else self._waiting).remove(job)
            job.queued.close()
        if job.tokens_read < LONG_TOKENS:
            self._last_end = time.monotonic()
        job.chunks = []
        job.steps.close()
        if isinstance(outcome, KenrouteError):
            job.outcome.set_exception(outcome)
        else:
            job.outcome.set_result(outcome)

    def _failure(self, error: Exception) -> KenrouteError:
        if isinstance(error, KenrouteError):
            return error
        failure = ModelError(
            f"model '{self._name}' failed to run: {error!r}. If memory ran out, shorten the query or lower max_tokens",
            retryable=isinstance(error, MemoryError),
        )
        failure.__cause__ = error
        return failure
