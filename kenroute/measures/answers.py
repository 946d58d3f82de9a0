"""Asking a route's model, with the passages that fit."""

from collections.abc import Sequence
from dataclasses import replace

from kenroute.errors import KenrouteError, TooLong, Unsupported
from kenroute.measures.case import Case, Measured
from kenroute.measures.retrieval import nothing_to_search, retrieved
from kenroute.measures.workbench import Workbench
from kenroute.models.backend import Prompt
from kenroute.policies import prompts
from kenroute.policies.schema import Route
from kenroute.records import Passage
from kenroute.signals.evidence import Retrieved
from kenroute.storage import digest

_SHORTEST_PASSAGE = 200  # characters


def prompt_for(bench: Workbench, route: Route, case: Case, passages: Sequence[Passage] = ()) -> Prompt:
    spec, query = bench.policy.generation_of(route), case.query
    return Prompt(
        messages=prompts.answer_messages(spec, query, passages, verbatim=not bench.policy.in_process(route.model)),
        settings=prompts.answer_settings(spec, query.settings),
        call=case.call,
        seed=int(digest([query.question, len(query.messages), route.name, query.settings.seed]), 16),
        fixed=prompts.fixed_messages(spec, grounded=bool(passages)),
        resume=case.resume,
        defaults=prompts.unchosen(spec, query.settings),
    )


def refusal(bench: Workbench, route: Route, case: Case) -> Unsupported | None:
    if route.retriever and case.query.documents is None and not bench.has_retriever(route.retriever):
        return nothing_to_search(route.retriever)
    return bench.backend(route.model).refusal(prompt_for(bench, route, case))


def passages_for(bench: Workbench, route: Route, cases: Sequence[Case]) -> list[Measured]:
    """Each case's `Retrieved`, cut down to what the route's model can read, with a warning where it was."""
    if route.retriever is None:
        return [Measured(Retrieved(case.query.question, ())) for case in cases]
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
