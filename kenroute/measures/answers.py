"""A route's prompt, with the passages that are found for it and that fit."""

from collections.abc import Sequence
from dataclasses import replace

from kenroute.errors import KenrouteError, NotCarried, TooLong, Unsupported
from kenroute.measures.case import Case, Measured, Spend
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Query
from kenroute.models.backend import Prompt
from kenroute.policies import prompts
from kenroute.policies.schema import Route
from kenroute.records import Passage
from kenroute.retrievers.pasted import pasted_passages
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import context_of
from kenroute.signals.evidence import Retrieved
from kenroute.storage import digest

_SHORTEST_PASSAGE = 200  # characters


def prompt_for(bench: Workbench, route: Route, case: Case, passages: Sequence[Passage] = ()) -> Prompt:
    spec, query = bench.policy.generation_of(route), case.query
    passages = passages if route.retriever else ()  # any others are in the prompt already
    return Prompt(
        messages=prompts.answer_messages(spec, query, passages, verbatim=not bench.policy.in_process(route.model)),
        settings=prompts.answer_settings(spec, query.settings),
        call=case.call,
        seed=int(digest([query.question, len(query.messages), route.name, query.settings.seed]), 16),
        fixed=prompts.fixed_messages(spec, grounded=bool(passages)),
        resume=case.resume,
        native=query.native,
        defaults=prompts.unchosen(spec, query.settings),
    )


def refusal(bench: Workbench, route: Route, case: Case) -> Unsupported | None:
    if route.retriever and case.query.documents is None and not bench.has_retriever(route.retriever):
        return nothing_to_search(route.retriever)
    backend, prompt = bench.backend(route.model), prompt_for(bench, route, case)
    native = prompt.native
    if native and native.gaps.uncarried and (route.retriever or not backend.passes_through(prompt)):
        return NotCarried(
            f"{native.gaps.uncarried[0]} reaches only a model with `api: {native.api}` and no added prompt"
        )
    return backend.refusal(prompt)


def passages_for(bench: Workbench, route: Route, cases: Sequence[Case]) -> list[Measured]:
    """Each case's `Retrieved`, cut down to what the route's model can read, with a warning where it was."""
    if route.retriever is None:
        reads = "passage_support" in route.signal_names
        return [Measured(Retrieved(c.query.question, pasted_passages(c.query) if reads else ())) for c in cases]
    return [_fitted(bench, route, c, m) for c, m in zip(cases, retrieved(bench, route.retriever, cases), strict=True)]


def _fitted(bench: Workbench, route: Route, case: Case, found: Measured) -> Measured:
    if isinstance(found.evidence, KenrouteError):
        return found
    assert isinstance(found.evidence, Retrieved)
    kept = list(given := found.evidence.passages)
    if not kept:
        return replace(found, evidence=Unsupported(" ".join(["no passage was found.", *found.warnings])))
    backend = bench.backend(route.model)
    while isinstance(error := backend.refusal(prompt_for(bench, route, case, kept)), TooLong):
        if len(kept) > 1:
            # A retriever's order is its rank. Documents that came with the query are in no order.
            worst = kept[::-1] if case.query.documents is None else sorted(kept, key=lambda p: p.score)
            for passage in worst[: 1 + len(kept) // 8]:
                kept.remove(passage)
        elif len(kept[0].text) > _SHORTEST_PASSAGE:
            kept = [replace(kept[0], text=kept[0].text[: len(kept[0].text) * 3 // 4])]
        else:
            return replace(found, evidence=error)
    if tuple(kept) == given:
        return found
    share = sum(len(p.text) for p in kept) / sum(len(p.text) for p in given)
    warning = (
        f"the passages do not fit {backend.name}: it read {len(kept)} of {len(given)}, {share:.0%} of their text. "
        "Index long documents, so that they are chunked"
    )
    return Measured(replace(found.evidence, passages=tuple(kept)), found.work, (*found.warnings, warning))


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
