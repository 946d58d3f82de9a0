"""Putting many rows' pairs to the NLI model at once, each row paying for its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kenroute.measures.case import Case, Spend
from kenroute.models.encoders.encoder import Row
from kenroute.models.encoders.nli import Nli
from kenroute.signals.methods.support import Judge, Precision, unmarked
from kenroute.signals.studied.steering import Asking

T = TypeVar("T")
_SLICE = 128  # pairs in one request, so that a deadline or a spend cap is noticed between them
_QUESTION_TOKENS = 96


@dataclass(frozen=True)
class Rows:
    """A `Judge` request, tokenised and paid for."""

    rows: list[Row]
    precision: Precision


class Metered:
    """One row's use of the NLI model."""

    def __init__(self, nli: Nli, case: Case) -> None:
        self._nli, self._case = nli, case
        self.tflop = 0.0

    @property
    def question(self) -> str:
        """What stands before an answer so that it can be judged: the question, or the end of a long one."""
        return unmarked(self._nli.tail(self._case.query.question, min(_QUESTION_TOKENS, self._nli.room // 5)))

    def run(self, task: Asking[T]) -> Asking[T]:
        """Passes the task's requests on, with `Rows` in place of `Judge`."""
        reply: Any = None
        while True:
            self._case.call.check()
            try:
                request = task.send(reply)
            except StopIteration as stop:
                return stop.value
            reply = (yield from self.judge(request)) if isinstance(request, Judge) else (yield request)

    def pay(self, tflop: float) -> None:
        self._case.reserve(Spend(tflop=tflop))
        self.tflop += tflop

    def judge(self, request: Judge) -> Asking[np.ndarray]:
        found = []
        for start in range(0, len(request.pairs), _SLICE):
            self._case.call.check()
            rows = [self._nli.row(pair) for pair in request.pairs[start : start + _SLICE]]
            self.pay(self._nli.tflop(sum(len(row.ids) for row in rows)))
            found.append((yield Rows(rows, request.precision)))
        return np.concatenate(found)


def serve(nli: Nli, requests: Sequence[Rows]) -> list[np.ndarray]:
    found: dict[int, np.ndarray] = {}
    for precision in dict.fromkeys(request.precision for request in requests):
        alike = {number: one.rows for number, one in enumerate(requests) if one.precision == precision}
        judged = nli.judge([row for rows in alike.values() for row in rows], precision)
        found.update(zip(alike, np.split(judged, np.cumsum([len(rows) for rows in alike.values()])[:-1]), strict=True))
    return [found[number] for number in range(len(requests))]
