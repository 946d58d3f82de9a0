"""One question's way through an open index: its views, its earlier turns, its codes, and what is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kenroute.models.encoders.embedder import Embedder
from kenroute.records import Passage
from kenroute.retrievers import coverage
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import has_all_words, is_follow_up, leans_back, share_held
from kenroute.retrievers.search.growing import grow
from kenroute.retrievers.search.ranking import Hit, Ranker
from kenroute.retrievers.search.views import Views, views_of

_TIE = 0.1  # of the way from an unrelated cosine to 1


@dataclass(frozen=True)
class Searcher:
    ranker: Ranker
    embedder: Embedder
    overlaps: bool  # whether a passage repeats the end of the one before it

    def search(self, texts: Sequence[str], contexts: Sequence[str], top_k: int, read_tokens: int | None) -> list[Hits]:
        views = [views_of(text, self.embedder) for text in texts]
        vectors = self.embedder.embed([text for each in views for text in each.texts], "query")
        queries = np.split(vectors, np.cumsum([len(each.texts) for each in views], dtype=int))
        return [self._one(texts[i], contexts[i], views[i], queries[i], top_k, read_tokens) for i in range(len(texts))]

    def _one(
        self, question: str, context: str, views: Views, queries: np.ndarray, top_k: int, read_tokens: int | None
    ) -> Hits:
        if not views.texts:
            return Hits((), warnings=views.warnings)
        ranker, embedded = self.ranker, views.texts
        holders = ranker.holders(question)
        hits = ranker.rank(question, queries, top_k, holders.values())
        if views.question is not None:  # the question's own best passage is not crowded out by its context's
            asked = views.texts[views.question]
            [best] = ranker.rank(asked, queries[[views.question]], 1, ranker.holders(asked).values())
            hits = _first(best, hits)
        elif context and (both := views_of(f"{context} {question}", self.embedder).texts[:1]):
            embedded += both
            together = self.embedder.embed(both, "query")
            if found := self._follow_up(question, context, queries, together, hits):
                hits, queries = found, together
        hits = _own_text_first(hits, question)

        held = {code: len(each.rows) > 0 for code, each in holders.items()}
        margin, warnings = coverage.with_codes(self._margin(question, hits), question, held, hits[0].exact)
        passages = _of(hits)
        if read_tokens:
            passages = grow(
                hits,
                ranker.passages,
                read_tokens,
                count=lambda text: self.embedder.count([text])[0],
                cosine=lambda row: float(ranker.vectors.cosines(np.array([row]), queries)[0]),
                relevant=coverage.threshold(ranker.unrelated),
                overlaps=self.overlaps,
            )
        return Hits(passages, self.embedder.tflop_of(embedded, "query"), views.warnings + warnings, margin)

    def _margin(self, question: str, hits: list[Hit]) -> float:
        margin = max(hit.passage.score for hit in hits) - coverage.threshold(self.ranker.unrelated)
        return max(margin, 0.0) if has_all_words(question, hits[0].passage) else margin

    def _follow_up(
        self, question: str, context: str, alone: np.ndarray, together: np.ndarray, own: list[Hit]
    ) -> list[Hit]:
        """The hits of the question with its earlier turns, or none if its `own` hits are the ones to read."""
        ranker, threshold = self.ranker, coverage.threshold(self.ranker.unrelated)
        holders = ranker.holders(question) or ranker.holders(context)
        found = ranker.rank(question, together, max(len(own), 3), holders.values(), context)
        if not leans_back(question):  # the earlier turns pull their own passage up, whatever is now asked
            found = _first(max(found, key=lambda hit: share_held(question, [hit.passage])), found)
        cosine = ranker.vectors.cosines(np.array([found[0].row]), alone)[0]
        if not is_follow_up(question, _of(found), related=cosine >= (ranker.unrelated + threshold) / 2):
            return []
        if self._margin(question, own) < 0:
            return found[: len(own)]
        # The question can stand alone. The earlier turns then only choose among passages that fit it about as well,
        # such as the leases that each answer "What is the deposit?".
        fits = share_held(question, _of(found[:1])) >= share_held(question, _of(own[:1]))
        if fits and (leans_back(question) or cosine >= own[0].passage.score - _TIE * (1 - ranker.unrelated)):
            return found[: len(own)]
        return []


def _of(hits: Sequence[Hit]) -> tuple[Passage, ...]:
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
