"""Putting many rows' requests to a model in one batch, each row paying for its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kenroute.errors import KenrouteError
from kenroute.measures.case import Case, Spend
from kenroute.models.encoders.encoder import TokenRow
from kenroute.models.encoders.nli import Nli
from kenroute.signals.encoders import Inquiry, Judge, Precision, unmarked

T = TypeVar("T")
Serve = Callable[[list[Any]], Sequence[Any]]  # one reply or error for each request
_SLICE = 128  # pairs in one request, so that a deadline or a spend cap is noticed between them
_QUESTION_TOKENS = 96


class PaidPairs(NamedTuple):
    """A `Judge` request, tokenised and paid for."""

    rows: list[TokenRow]
    precision: Precision


class Metered:
    """One row's use of the NLI model."""

    def __init__(self, nli: Nli, case: Case) -> None:
        self.nli, self.case = nli, case
        self.tflop = 0.0

    @property
    def question(self) -> str:
        """What stands before an answer so that it can be judged: the question, or the end of a long one."""
        return unmarked(self.nli.tail(self.case.query.question, min(_QUESTION_TOKENS, self.nli.room // 5)))

    def run(self, task: Inquiry[T], handlers: Mapping[type, Callable[[Any], Inquiry]]) -> Inquiry[T]:
        """Meets each of the task's requests by the handler of its type, or else passes it on."""
        reply = None
        while True:
            self.case.call.check()
            try:
                request = task.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = yield from handlers.get(type(request), asked)(request)

    def pay(self, tflop: float) -> None:
        self.case.reserve(Spend(tflop=tflop))
        self.tflop += tflop

    def judge(self, request: Judge) -> Inquiry[np.ndarray]:
        found = []
        for start in range(0, len(request.pairs), _SLICE):
            self.case.call.check()
            rows = [self.nli.row(pair) for pair in request.pairs[start : start + _SLICE]]
            self.pay(self.nli.tflop(sum(len(row.ids) for row in rows)))
            found.append((yield PaidPairs(rows, request.precision)))
        return np.concatenate(found)


def asked(request: object) -> Inquiry:
    return (yield request)


def serve(nli: Nli, requests: Sequence[PaidPairs]) -> list[np.ndarray]:
    judged = {}
    for precision in {request.precision for request in requests}:
        rows = [row for request in requests if request.precision == precision for row in request.rows]
        judged[precision] = iter(nli.judge(rows, precision))
    return [np.array([next(judged[request.precision]) for _ in request.rows]) for request in requests]


def in_lockstep(tasks: Sequence[Inquiry[T]], servers: Mapping[type, Serve]) -> list[T | KenrouteError]:
    """Earlier `servers` go first, so that rows gather at the last. A row that fails spares the others."""
    outcomes: dict[int, T | KenrouteError] = {}
    waiting: dict[int, Any] = {}

    def advance(number: int, reply: Any) -> None:
        waiting.pop(number, None)
        try:
            task = tasks[number]
            waiting[number] = task.throw(reply) if isinstance(reply, KenrouteError) else task.send(reply)
        except StopIteration as stop:
            outcomes[number] = stop.value
        except KenrouteError as error:
            outcomes[number] = error

    for number in range(len(tasks)):
        advance(number, None)
    while waiting:
        kind = next(kind for kind in servers if any(isinstance(request, kind) for request in waiting.values()))
        numbers = [number for number, request in waiting.items() if isinstance(request, kind)]
        for number, reply in zip(numbers, servers[kind]([waiting[number] for number in numbers]), strict=True):
            advance(number, reply)
    return [outcomes[number] for number in range(len(tasks))]
