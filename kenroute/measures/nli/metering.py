"""Putting many rows' pairs to the NLI model at once, each row paying for its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kenroute.measures.case import Case, Spend
from kenroute.models.encoders.encoder import TokenRow
from kenroute.models.encoders.nli import Nli
from kenroute.signals.encoders import Inquiry, Judge, Precision, unmarked

T = TypeVar("T")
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
