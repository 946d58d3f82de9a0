"""One question's way through an open index: its views, its earlier turns, its codes, and what is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kenroute.models.encoders.embedder import Embedder
from kenroute.retrievers import coverage
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import is_follow_up, leans_back
from kenroute.retrievers.search.growing import grow
from kenroute.retrievers.search.ranking import Hit, Ranker
from kenroute.retrievers.search.views import Views, views_of

_TIE = 0.05  # of the fused score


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
        elif context and leans_back(question):
            both = views_of(f"{context} {question}", self.embedder).texts[:1]
            embedded += both
            if both:
                together = self.embedder.embed(both, "query")
                if found := self._follow_up(question, context, queries, together, top_k):
                    hits, queries = found, together
        elif context and not holders:
            hits = self._break_tie(question, context, queries, hits)
        hits = _own_text_first(hits, question)

        held = {code: len(rows) > 0 for code, rows in holders.items()}
        above = max(hit.passage.score for hit in hits) - coverage.threshold(ranker.unrelated)
        margin, warnings = coverage.with_codes(above, question, held, hits[0].exact)
        passages = tuple(hit.passage for hit in hits)
        if read_tokens:
            passages = grow(
                hits,
                ranker.passages,
                read_tokens,
                count=lambda text: self.embedder.count([text])[0],
                cosine=lambda row: float(ranker.vectors.cosines(np.array([row]), queries)[0]),
                overlaps=self.overlaps,
            )
        return Hits(passages, self.embedder.tflop(embedded, "query"), views.warnings + warnings, margin)

    def _follow_up(self, question: str, context: str, alone: np.ndarray, together: np.ndarray, top_k: int) -> list[Hit]:
        """The hits of the question with its earlier turns, or none if it has nothing to do with them."""
        ranker = self.ranker
        holders = ranker.holders(question) or ranker.holders(context)
        found = ranker.rank(question, together, max(top_k, 3), holders.values(), context)
        cosine = ranker.vectors.cosines(np.array([found[0].row]), alone)[0]
        related = cosine >= (ranker.unrelated + coverage.threshold(ranker.unrelated)) / 2
        return found[:top_k] if is_follow_up(question, [hit.passage for hit in found], related) else []

    def _break_tie(self, question: str, context: str, queries: np.ndarray, hits: list[Hit]) -> list[Hit]:
        """Of several leases that answer "What is the deposit?" equally well, the one just named comes first."""
        ranker = self.ranker
        if hits[0].passage.score < coverage.threshold(ranker.unrelated):
            return hits
        tied = {hit.row for hit in ranker.rank(question, queries, len(hits) + 10) if hit.worth > hits[0].worth - _TIE}
        [best] = ranker.rank(question, queries, 1, context=context)
        return _first(best, hits) if best.row in tied else hits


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
