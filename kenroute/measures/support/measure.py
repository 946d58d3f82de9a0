"""The measure behind `passage_support`: it meets the check's requests from the NLI model and the relevance model."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.metering import Metered, PaidPairs, in_lockstep, serve
from kenroute.measures.support.checking import Rank, check
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Generation
from kenroute.models.encoders.headed import Reranker
from kenroute.models.encoders.nli import serving_nli
from kenroute.models.loading.cache import shared
from kenroute.records import is_json
from kenroute.retrievers.search.conversation import leans_back
from kenroute.signals.encoders import Inquiry, Judge, RankerSpec
from kenroute.signals.evidence import Support


def support(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    """A tool call or JSON states nothing that can be checked, and loads no model."""
    stating = [case for case in cases if _is_prose(case.answered[route].generation)]
    found = dict(zip(stating, _checked(bench, route, stating) if stating else (), strict=True))
    return [found.get(case, Measured(Support(()))) for case in cases]


def _is_prose(answer: Generation) -> bool:
    return bool(answer.text.strip()) and not (answer.tool_calls or is_json(answer.text))


def _checked(bench: Workbench, route: str, cases: Sequence[Case]) -> list[Measured]:
    options = bench.policy.options("passage_support")
    nli = shared(serving_nli, options.nli)

    def task(meter: Metered) -> Inquiry:
        answered = meter.case.answered[route]
        checking = check(meter.case.query.question, answered.generation.text, answered.passages, options.sentences)
        return meter.run(checking, {Judge: partial(_judged, meter), Rank: partial(_ranked, meter, options.relevance)})

    meters = [Metered(nli, case) for case in cases]
    tasks = [task(meter) for meter in meters]
    found = in_lockstep(tasks, {PaidPairs: partial(serve, nli)})
    return [Measured(f, {f"support:{route}": Spend(tflop=m.tflop)}) for f, m in zip(found, meters, strict=True)]


def _judged(meter: Metered, request: Judge) -> Inquiry[np.ndarray]:
    """[pairs, 2]: entailment and contradiction. Of text too long for the model, every piece of a claim needs support
    from some piece of its premise.
    """
    nli = meter.nli
    cut = [(nli.split(premise, nli.room * 5 // 8), nli.split(claim, nli.room // 4)) for premise, claim in request.pairs]
    pairs = tuple((premise, claim) for premises, claims in cut for claim in claims for premise in premises)
    judged = yield from meter.judge(Judge(pairs, request.precision))
    against = judged[:, nli.labels.index("contradiction")] if "contradiction" in nli.labels else np.zeros(len(judged))
    rows = zip(judged[:, 0], against, strict=True)
    return np.array([min(max(islice(rows, len(premises))) for _ in claims) for premises, claims in cut])


def _ranked(meter: Metered, spec: RankerSpec | None, request: Rank) -> Inquiry[float]:
    yield from ()  # the reranker runs here and now
    if spec is None:
        return 1.0
    ranker, query = shared(Reranker, spec), meter.case.query
    # A follow-up may make sense only after the question before it.
    earlier = [turn.text for turn in query.history if turn.role == "user"] if leans_back(request.question) else []
    questions = dict.fromkeys([request.question, " ".join([*earlier[-1:], query.question])])
    rows = [row for question in questions for text in request.texts for row in ranker.rows(question, text)]
    meter.pay(ranker.tflop(sum(len(row.ids) for row in rows)))
    return float(ranker.relevance(rows).max())
