"""Searching an index on disk."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kenroute.errors import InputError
from kenroute.models.encoders.embedder import load_embedder
from kenroute.retrievers import coverage
from kenroute.retrievers.manifest import damaged, describe_index
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.store.passages import StoredPassages

if TYPE_CHECKING:
    from kenroute.retrievers.search.searcher import Searcher


class IndexRetriever:
    """Opens the index on first use, and goes on reading that version if the index is later rebuilt."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._searcher: Searcher | None = None
        self._lock = threading.Lock()

    def load(self) -> None:
        self._ready()

    def search(
        self, texts: Sequence[str], top_k: int, *, read_tokens: int | None = None, contexts: Sequence[str] = ()
    ) -> list[Hits]:
        """The best passages for each text, by its meaning and its words. `contexts` holds each one's earlier turns."""
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; give 1 or more")
        searcher = self._ready()
        try:
            return searcher.search(texts, contexts or [""] * len(texts), int(top_k), read_tokens)
        except (ValueError, TypeError, IndexError) as error:
            raise damaged(self.path, str(error)) from None

    def _ready(self) -> "Searcher":
        with self._lock:
            if self._searcher is None:
                self._searcher = self._open()
            return self._searcher

    def _open(self) -> "Searcher":
        from kenroute.retrievers.search.ranking import Ranker
        from kenroute.retrievers.search.searcher import Searcher
        from kenroute.retrievers.store.keywords import KeywordSearch
        from kenroute.retrievers.store.vectors import VectorSearch

        while True:
            info = describe_index(self.path)
            folder = self.path / info.data
            try:
                passages, vectors = StoredPassages(folder), VectorSearch(folder, info.probes)
                # Version 1 stored no keywords. They are made in memory, since the index may be read-only.
                keywords = KeywordSearch.build(passages) if info.version == 1 else KeywordSearch.open(folder)
                counts = {info.passages, len(passages), keywords.count}
                if len(counts) > 1 or vectors.shape != (info.passages, info.dimension):
                    raise ValueError("its arrays differ in size")
                break
            except (OSError, ValueError, TypeError, EOFError, LookupError) as error:
                if describe_index(self.path).data == info.data:  # else a writer replaced it while it was being opened
                    raise damaged(self.path, str(error)) from None
        embedder = load_embedder(info.embedder, info.revision, info.query_prefix, info.passage_prefix)
        if embedder.dimension != info.dimension:
            raise InputError(f"{info.embedder} has changed since {self.path} was built; index again")
        embedder.load()
        unrelated = info.unrelated_cosine
        if unrelated is None:
            unrelated = coverage.unrelated_cosine(embedder, vectors.search)
        return Searcher(Ranker(passages, vectors, keywords, unrelated), embedder, info.overlap_tokens > 0)
