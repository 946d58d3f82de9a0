"""One question's way through an open index: its views, its earlier turns, its codes, and what is read."""

from dataclasses import replace

import numpy as np

from kenroute.records import Passage
from kenroute.retrievers import coverage
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import has_all_words, is_follow_up, leans_back, share_held
from kenroute.retrievers.search.growing import grow
from kenroute.retrievers.search.ranking import Hit, holders_of, rank
from kenroute.retrievers.search.views import Views, views_of
from kenroute.retrievers.store.opened import OpenIndex

_TIE = 0.1  # of the way from an unrelated cosine to 1


def search(
    index: OpenIndex,
    question: str,
    context: str,
    views: Views,
    queries: np.ndarray,
    top_k: int,
    read_tokens: int | None,
) -> Hits:
    embedder, embedded = index.embedder, views.texts
    if not embedded:
        return Hits((), warnings=views.warnings)
    holders = holders_of(index, question)
    hits = rank(index, question, queries, top_k, holders)
    if views.question is not None:  # the question's own best passage is not crowded out by its context's
        asked = embedded[views.question]
        [best] = rank(index, asked, queries[[views.question]], 1, holders_of(index, asked))
        hits = _first(best, hits)
    elif context and (both := views_of(f"{context} {question}", embedder).texts[:1]):
        embedded += both
        together = embedder.embed(both, "query")
        found = rank(index, question, together, max(len(hits), 3), holders or holders_of(index, context), context)
        if not leans_back(question):  # the earlier turns pull their own passage up, whatever is now asked
            found = _first(max(found, key=lambda hit: share_held(question, [hit.passage])), found)
        if _follows_up(index, question, queries, found, hits):
            hits, queries = found[: len(hits)], together
    hits = _own_text_first(hits, question)
    margin, warnings = coverage.with_codes(_margin(index, question, hits), question, holders, hits[0].exact)
    passages = grow(index, hits, queries, read_tokens) if read_tokens else _of(hits)
    return Hits(passages, embedder.tflop_of(embedded, "query"), views.warnings + warnings, margin)


def _margin(index: OpenIndex, question: str, hits: list[Hit]) -> float:
    margin = max(hit.passage.score for hit in hits) - index.threshold
    return max(margin, 0.0) if has_all_words(question, hits[0].passage) else margin


def _follows_up(index: OpenIndex, question: str, alone: np.ndarray, found: list[Hit], own: list[Hit]) -> bool:
    """Whether to read what was `found` with the earlier turns, and not the question's `own` hits."""
    [cosine] = index.vectors.cosines([found[0].row], alone)
    if not is_follow_up(question, _of(found), related=cosine >= (index.unrelated + index.threshold) / 2):
        return False
    if _margin(index, question, own) < 0:
        return True
    # The question can stand alone. The earlier turns then only choose among passages that fit it about as well,
    # such as the leases that each answer "What is the deposit?".
    fits = share_held(question, _of(found[:1])) >= share_held(question, _of(own[:1]))
    return fits and (leans_back(question) or cosine >= own[0].passage.score - _TIE * (1 - index.unrelated))


def _of(hits: list[Hit]) -> tuple[Passage, ...]:
    return tuple(hit.passage for hit in hits)


def _first(best: Hit, hits: list[Hit]) -> list[Hit]:
    """As many hits as before, with `best` in front."""
    others = [hit for hit in hits if hit.row != best.row]
    return [replace(best, worth=hits[0].worth), *others][: len(hits)]


def _own_text_first(hits: list[Hit], question: str) -> list[Hit]:
    """A stored vector includes the headings. A passage's own text has a cosine of 1 with itself."""
    words = question.split()
    for hit in hits:
        if hit.passage.text.split() == words:
            return _first(replace(hit, passage=replace(hit.passage, score=1.0)), hits)
    return hits
