"""The rows of one batch run as separate tasks. Where several need the same blocking work, it is done once for all."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from kenroute.concurrency import in_thread
from kenroute.measures.case import Case

T = TypeVar("T")


class Batch:
    def __init__(self) -> None:
        self._forming: dict[Hashable, tuple[list[Case], asyncio.Task[Sequence[Any]]]] = {}

    async def together(self, name: Hashable, work: Callable[[Sequence[Case]], Sequence[T]], case: Case) -> T:
        """This case's entry of `work(cases)`, for the cases that ask under `name` in one turn of the event loop."""
        if name not in self._forming:
            self._forming[name] = [], asyncio.create_task(self._run(name, work))
        cases, task = self._forming[name]
        index = len(cases)
        cases.append(case)
        await asyncio.sleep(0)  # the group is now complete
        with case.call.clock.slowed(1 / len(cases)):  # each row is charged its share of the time
            return (await asyncio.shield(task))[index]

    async def _run(self, name: Hashable, work: Callable[[Sequence[Case]], Sequence[T]]) -> Sequence[T]:
        cases, _ = self._forming.pop(name)
        return await in_thread(work, cases)
