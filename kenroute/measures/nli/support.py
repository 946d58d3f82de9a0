"""Putting many rows' pairs to the NLI model at once, each row paying for its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from kenroute.errors import KenrouteError
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.nli.lockstep import in_lockstep
from kenroute.measures.workbench import Workbench
from kenroute.models.encoders.nli import Nli, Row, serving_nli
from kenroute.models.runtime.cache import shared
from kenroute.retrievers.documents.sentences import sentences
from kenroute.signals.evidence import Support
from kenroute.signals.methods.support import Judge, SupportOptions, unmarked
from kenroute.signals.studied.steering import Asking

T = TypeVar("T")
_SLICE = 32  # pairs in one request, so that a deadline or a spend cap is noticed between them
_SHORTEST_CLAIM = 5  # words; a shorter answer means nothing without its question
_QUESTION_TOKENS = 96


@dataclass(frozen=True)
class Rows:
    """A `Judge` request, tokenised and paid for."""

    rows: list[Row]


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

    def judge(self, request: Judge) -> Asking[np.ndarray]:
        found = []
        for start in range(0, len(request.pairs), _SLICE):
            self._case.call.check()
            rows = [self._nli.row(pair) for pair in request.pairs[start : start + _SLICE]]
            self._case.reserve(spend := Spend(tflop=self._nli.tflop(sum(len(row.ids) for row in rows))))
            self.tflop += spend.tflop
            found.append((yield Rows(rows)))
        return np.concatenate(found)


def serve(nli: Nli, requests: Sequence[Rows]) -> list[np.ndarray]:
    judged = nli.judge([row for request in requests for row in request.rows])
    return np.split(judged, np.cumsum([len(request.rows) for request in requests])[:-1])


def support(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    options = bench.policy.options("passage_support")
    nli = shared(serving_nli, options.nli)
    meters = [Metered(nli, case) for case in cases]
    tasks = [_support(nli, options, case, route, meter) for case, meter in zip(cases, meters, strict=True)]
    found: list[Support | KenrouteError] = in_lockstep(tasks, {Rows: lambda requests: serve(nli, requests)})
    return [Measured(f, {f"support:{route}": Spend(tflop=m.tflop)}) for f, m in zip(found, meters, strict=True)]


def _support(nli: Nli, options: SupportOptions, case: Case, route: str, meter: Metered) -> Asking[Support]:
    attempt = case.answered[route]
    claims = [
        piece for one in sentences(unmarked(attempt.generation.text)) for piece in nli.split(one.strip(), nli.room // 4)
    ]
    claims = [claim for claim in claims if any(map(str.isalnum, claim))]
    if len(claims) == 1 and len(claims[0].split()) < _SHORTEST_CLAIM:
        claims = [f"{meter.question} {claims[0]}"]
    premises: list[str] = []
    for passage in attempt.passages:
        title, parts = unmarked(nli.tail(passage.title, nli.room // 16)), sentences(unmarked(passage.text))
        for start in range(max(1, len(parts) - options.sentences + 1)):
            stretch = "".join(parts[start : start + options.sentences]).strip()
            premises += [f"{title}: {piece}" if title else piece for piece in nli.split(stretch, nli.room // 2)]
    if not claims or not premises:
        return Support(np.zeros((0, 0)))
    judged = yield from meter.judge(Judge(tuple((premise, claim) for claim in claims for premise in premises)))
    return Support(judged[:, 0].reshape(len(claims), len(premises)))
