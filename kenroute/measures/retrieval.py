"""Finding a query's passages, once per retriever."""

from collections.abc import Sequence

from kenroute.errors import KenrouteError, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Query
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import context_of
from kenroute.signals.evidence import Retrieved


def retrieved(bench: Workbench, retriever: str | None, cases: Sequence[Case]) -> list[Measured]:
    assert retriever is not None
    todo = [case for case in cases if (Retrieved, retriever) not in case.measured]
    for case, hits in zip(todo, _search(bench, retriever, todo), strict=True):
        if isinstance(hits, KenrouteError):
            found = Measured(hits)
        else:
            evidence = Retrieved(case.query.question, hits.passages, hits.coverage)
            found = Measured(evidence, {f"retrieval:{retriever}": Spend(tflop=hits.tflop)}, hits.warnings)
        case.measured[Retrieved, retriever] = found
    return [case.measured[Retrieved, retriever] for case in cases]


def nothing_to_search(retriever: str) -> Unsupported:
    return Unsupported(f"no documents were given (--docs), and retriever '{retriever}' has no index")


def _search(bench: Workbench, name: str, cases: Sequence[Case]) -> list[Hits | KenrouteError]:
    try:
        hits = iter(_from_retriever(bench, name, [case.query for case in cases if case.query.documents is None]))
        return [next(hits) if case.query.documents is None else _scored(case.query) for case in cases]
    except KenrouteError as error:
        if len(cases) == 1:
            return [error]
        return [_search(bench, name, [case])[0] for case in cases]  # so that one row's failure spares the others


def _from_retriever(bench: Workbench, name: str, queries: Sequence[Query]) -> list[Hits]:
    if not queries:
        return []
    if not bench.has_retriever(name):
        raise nothing_to_search(name)
    spec = bench.policy.retrievers[name]
    questions, contexts = [query.question for query in queries], [context_of(query.history) for query in queries]
    return bench.retriever(name).search(questions, spec.top_k, read_tokens=spec.read_tokens, contexts=contexts)


def _scored(query: Query) -> Hits:
    from kenroute.retrievers.foreign import score_passages

    return score_passages(query.question, query.documents or (), context_of(query.history))
