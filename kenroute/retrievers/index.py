"""Searching an index on disk."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from kenroute.errors import InputError
from kenroute.models.encoders.embedder import Embedder, load_embedder
from kenroute.records import Passage
from kenroute.retrievers.manifest import IndexInfo, damaged, describe_index
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.retrievers.views import Views, views_of

__all__ = ["IndexInfo", "IndexRetriever", "describe_index"]
_SPARE = 10  # candidates beyond top_k, to stand in for repeated passages


class IndexRetriever:
    """Opens the index on first use, and goes on reading that version if the index is later rebuilt."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._embedder: Embedder | None = None
        self._lock = threading.Lock()

    def load(self) -> None:
        self._ready()

    def search(self, texts: Sequence[str], top_k: int) -> list[Hits]:
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; give 1 or more")
        embedder = self._ready()
        queries = [views_of(text, embedder) for text in texts]
        vectors = embedder.embed([text for views in queries for text in views.texts], "query")
        found = iter(self._vectors.search(vectors, top_k + _SPARE))
        return [
            Hits(
                self._best(text, views, list(islice(found, len(views.texts))), top_k),
                embedder.tflop(views.texts, "query"),
                views.warnings,
            )
            for text, views in zip(texts, queries, strict=True)
        ]

    def _best(self, query: str, views: Views, found: list[dict[int, float]], top_k: int) -> tuple[Passage, ...]:
        scores: dict[int, float] = {}
        for hits in found:
            scores |= {row: score for row, score in hits.items() if score > scores.get(row, -2)}
        rows = sorted(scores, key=lambda row: (-scores[row], row))[: top_k + _SPARE]
        if views.question is not None:  # the question's own best passage is not crowded out by its context's
            rows = [*islice(found[views.question], 1), *rows]
        try:
            passages = [replace(self._passages[row], score=scores[row]) for row in rows]
        except (ValueError, TypeError) as error:
            raise damaged(self.path, str(error)) from None
        # A stored vector includes the headings. The passage's own text has a cosine of 1 with itself.
        words = query.split()
        same = [replace(passage, score=1.0) for passage in passages if passage.text.split() == words]
        distinct: dict[tuple[str, str], Passage] = {}
        for passage in same + passages:
            distinct.setdefault((passage.title, passage.text), passage)
        return tuple(sorted(islice(distinct.values(), top_k), key=lambda passage: -passage.score))

    def _ready(self) -> Embedder:
        with self._lock:
            if self._embedder is None:
                info = self._open()
                embedder = load_embedder(info.embedder, info.revision)
                if embedder.dimension != info.dimension:
                    raise InputError(f"{info.embedder} has changed since {self.path} was built; index again")
                embedder.load()
                self._embedder = embedder
            return self._embedder

    def _open(self) -> IndexInfo:
        from kenroute.retrievers.store.vectors import VectorSearch

        while True:
            info = describe_index(self.path)
            try:
                self._passages = StoredPassages(self.path / info.data)
                self._vectors = VectorSearch(self.path / info.data, info.probes)
                if self._vectors.shape != (info.passages, info.dimension) or len(self._passages) != info.passages:
                    raise ValueError("its arrays differ in size")
                return info
            except (OSError, ValueError, EOFError, IndexError) as error:
                if describe_index(self.path).data == info.data:  # else a writer replaced it while it was being opened
                    raise damaged(self.path, str(error)) from None
