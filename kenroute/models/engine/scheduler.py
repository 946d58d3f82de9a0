"""Merges the jobs of all callers into shared forward calls. Jobs join and leave at any step."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from kenroute.errors import Cancelled, KenrouteError, ModelError
from kenroute.models.engine.runner import Piece, PlainRunner
from kenroute.models.runtime import compute
from kenroute.queries import Call

T = TypeVar("T")
Steps = Generator[list[Piece], None, T]  # yields the pieces of its next forward call, and reads them on resuming
STEP_TOKENS = 512  # bounds a call's activations, and how long decoding rows wait for a long prompt
MAX_JOBS = 64


@dataclass(eq=False)
class Job(Generic[T]):
    steps: Steps[T]
    call: Call
    size: int  # the most bytes that it may hold
    pieces: list[Piece] = field(default_factory=list)
    outcome: "Future[T | KenrouteError]" = field(default_factory=Future)
    abandoned: bool = False

    @property
    def tokens(self) -> int:
        return sum(len(piece.tokens) for piece in self.pieces)


class Scheduler:
    def __init__(self, name: str, runner: PlainRunner, device: str, memory: int) -> None:
        self._name, self._runner, self._device, self._memory = name, runner, device, memory
        self._waiting: deque[Job[Any]] = deque()
        self._active: list[Job[Any]] = []
        self._lock = threading.Lock()
        self._running = False

    def run(self, jobs: Sequence[Job[T]]) -> list[T | KenrouteError]:
        with self._lock:
            self._waiting.extend(jobs)
            if not self._running:
                compute.submit(self._tick, self._device)
                self._running = True
        try:
            return [job.outcome.result() for job in jobs]
        finally:  # after an interrupt, nobody wants the rest
            for job in jobs:
                job.abandoned = True

    def _tick(self) -> None:
        """One forward call. It queues itself again, so that other models on the device get their turn."""
        with torch.inference_mode():
            self._admit()
            batch = self._choose()
            try:
                if batch:
                    self._runner.run([piece for job in batch for piece in job.pieces])
            except Exception as error:
                for job in batch:
                    self._end(job, self._failure(error))
            else:
                for job in batch:
                    self._advance(job)
            with self._lock:
                self._running = more = bool(self._active or self._waiting)
            if more:
                compute.submit(self._tick, self._device)
            else:
                self._runner.rest()

    def _admit(self) -> None:
        with self._lock:
            unwanted = [(job, error) for job in (*self._active, *self._waiting) if (error := _unwanted(job))]
            for job, _ in unwanted:
                if job not in self._active:
                    self._waiting.remove(job)
        for job, error in unwanted:
            self._end(job, error)
        while self._waiting and len(self._active) < MAX_JOBS:
            if self._active and sum(job.size for job in self._active) + self._waiting[0].size > self._memory:
                break
            self._active.append(job := self._waiting.popleft())
            self._advance(job)

    def _choose(self) -> list[Job[Any]]:
        """The oldest job, every decoding row, and then the shortest prompts while the token budget lasts."""
        batch: list[Job[Any]] = []
        tokens = 0
        for job in self._active[:1] + sorted(self._active[1:], key=lambda job: job.tokens):
            if job.tokens == 1 or tokens < STEP_TOKENS or len(batch) == 1:
                batch.append(job)
                tokens += job.tokens
        return batch

    def _advance(self, job: Job[Any]) -> None:
        try:
            job.pieces = next(job.steps)
        except StopIteration as stop:
            self._end(job, stop.value)
        except Exception as error:
            self._end(job, error if isinstance(error, KenrouteError) else self._failure(error))

    def _end(self, job: Job[Any], outcome: Any) -> None:
        if job in self._active:
            self._active.remove(job)
        job.pieces = []
        job.steps.close()
        job.outcome.set_result(outcome)

    def _failure(self, error: Exception) -> ModelError:
        failure = ModelError(
            f"model '{self._name}' failed to run: {error!r}. If memory ran out, shorten the query or lower max_tokens",
            retryable=isinstance(error, MemoryError | torch.OutOfMemoryError),
        )
        failure.__cause__ = error
        return failure


def _unwanted(job: Job[Any]) -> KenrouteError | None:
    try:
        job.call.check()
    except KenrouteError as error:
        return error.with_traceback(None)
    return Cancelled("the request was interrupted") if job.abandoned else None
