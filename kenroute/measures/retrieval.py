"""Finding a query's passages, once per retriever."""

from collections.abc import Sequence

from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.queries import Query
from kenroute.records import Passage
from kenroute.retrievers.retriever import Hits
from kenroute.signals.evidence import Retrieved

_CONTEXT_CHARACTERS = 300  # of each earlier turn: enough to name its subject


def retrieved(bench: Workbench, retriever: str | None, cases: Sequence[Case]) -> list[Measured]:
    assert retriever is not None
    todo = [case for case in cases if (Retrieved, retriever) not in case.measured]
    for case, hits in zip(todo, _search(bench, retriever, todo), strict=True):
        case.measured[Retrieved, retriever] = (
            Measured(hits)
            if isinstance(hits, KenrouteError)
            else Measured(
                Retrieved(case.query.question, hits.passages),
                {f"retrieval:{retriever}": Spend(tflop=hits.tflop)},
                hits.warnings,
            )
        )
    return [case.measured[Retrieved, retriever] for case in cases]


def nothing_to_search(retriever: str) -> Unsupported:
    return Unsupported(f"no documents were given (--docs), and retriever '{retriever}' has no index")


def phrasings(query: Query) -> list[str]:
    """The question alone, which suits a new subject, and after the last exchange, which suits a follow-up."""
    context = [message.text[:_CONTEXT_CHARACTERS] for message in query.history[-2:]]
    return [query.question, " ".join([*context, query.question])] if context else [query.question]


def _search(bench: Workbench, name: str, cases: Sequence[Case]) -> list[Hits | KenrouteError]:
    if not cases:
        return []
    top_k = bench.policy.retrievers[name].top_k
    try:
        texts = [text for case in cases if case.query.documents is None for text in phrasings(case.query)]
        if texts and not bench.has_retriever(name):
            raise nothing_to_search(name)
        hits = iter(bench.retriever(name).search(texts, top_k) if texts else ())
        return [
            _best([next(hits) for _ in phrasings(case.query)], top_k)
            if case.query.documents is None
            else _scored(case.query)
            for case in cases
        ]
    except KenrouteError as error:
        if len(cases) == 1:
            return [error]
        return [_search(bench, name, [case])[0] for case in cases]  # so that one row's failure spares the others


def _scored(query: Query) -> Hits:
    from kenroute.retrievers.foreign import score_passages

    return score_passages(phrasings(query), query.documents) if query.documents else Hits(())


def _best(searches: Sequence[Hits], top_k: int) -> Hits:
    if len(searches) == 1:
        return searches[0]
    best: dict[str, Passage] = {}
    for passage in sorted((p for hits in searches for p in hits.passages), key=lambda p: -p.score):
        best.setdefault(passage.text, passage)
    warnings = tuple(dict.fromkeys(warning for hits in searches for warning in hits.warnings))
    return Hits(tuple(best.values())[:top_k], sum(hits.tflop for hits in searches), warnings)
