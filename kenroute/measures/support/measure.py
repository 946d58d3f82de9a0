"""The measure behind `passage_support`: it meets the check's requests from the NLI model and the relevance model."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.nli.lockstep import in_lockstep
from kenroute.measures.nli.metering import Metered, Rows, serve
from kenroute.measures.support.checking import Rank, check
from kenroute.measures.workbench import Workbench
from kenroute.models.encoders.nli import Nli, serving_nli
from kenroute.models.encoders.ranker import Ranker
from kenroute.models.loading.cache import shared
from kenroute.retrievers.search.conversation import leans_back
from kenroute.signals.evidence import Support
from kenroute.signals.methods.support import Judge, SupportOptions
from kenroute.signals.studied.steering import Asking


def support(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    options = bench.policy.options("passage_support")
    nli = shared(serving_nli, options.nli)
    meters = [Metered(nli, case) for case in cases]
    tasks = [_support(nli, options, case, route, meter) for case, meter in zip(cases, meters, strict=True)]
    found = in_lockstep(tasks, {Rows: partial(serve, nli)})
    return [Measured(f, {f"support:{route}": Spend(tflop=m.tflop)}) for f, m in zip(found, meters, strict=True)]


def _support(nli: Nli, options: SupportOptions, case: Case, route: str, meter: Metered) -> Asking[Support]:
    answered = case.answered[route]
    task = check(case.query.question, answered.generation.text, answered.passages, options.sentences)
    reply: Any = None
    while True:
        try:
            request = task.send(reply)
        except StopIteration as stop:
            return stop.value
        if isinstance(request, Judge):
            reply = yield from _judged(nli, request, meter)
        else:
            reply = _ranked(shared(Ranker, options.relevance), request, case, meter) if options.relevance else 1.0


def _judged(nli: Nli, request: Judge, meter: Metered) -> Asking[np.ndarray]:
    """[pairs, 2]: entailment and contradiction. Of text too long for the model, every piece of a claim needs support
    from some piece of its premise.
    """
    cut = [(nli.split(premise, nli.room * 5 // 8), nli.split(claim, nli.room // 4)) for premise, claim in request.pairs]
    pairs = tuple((premise, claim) for premises, claims in cut for claim in claims for premise in premises)
    judged = yield from meter.judge(Judge(pairs, "rough"))
    against = judged[:, nli.labels.index("contradiction")] if "contradiction" in nli.labels else np.zeros(len(judged))
    rows = zip(judged[:, 0], against, strict=True)
    return np.array([min(max(islice(rows, len(premises))) for _ in claims) for premises, claims in cut])


def _ranked(ranker: Ranker, request: Rank, case: Case, meter: Metered) -> float:
    """A follow-up may make sense only after the question before it."""
    earlier = [turn.text for turn in case.query.history if turn.role == "user"] if leans_back(request.question) else []
    questions = dict.fromkeys([request.question, " ".join([*earlier[-1:], case.query.question])])
    rows = [row for question in questions for text in request.texts for row in ranker.rows(question, text)]
    meter.pay(ranker.tflop(sum(len(row.ids) for row in rows)))
    return float(ranker.relevance(rows).max())
