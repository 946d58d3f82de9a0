"""Searching an index on disk."""

import threading
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from kenroute.errors import InputError
from kenroute.retrievers.manifest import DAMAGE, damaged, describe_index
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.searcher import search
from kenroute.retrievers.search.views import views_of
from kenroute.retrievers.store.opened import OpenIndex


class IndexRetriever:
    """Opens the index on first use, and goes on reading that version if the index is later rebuilt."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path)
        self._index: OpenIndex | None = None
        self._lock = threading.Lock()

    def load(self) -> OpenIndex:
        with self._lock:
            while self._index is None:
                info = describe_index(self.path)
                try:
                    self._index = OpenIndex(self.path, info)
                except InputError:
                    raise
                except DAMAGE as error:
                    if describe_index(self.path).data == info.data:  # else a writer replaced it meanwhile
                        raise damaged(self.path, str(error)) from None
            return self._index

    def search(
        self, texts: Sequence[str], top_k: int, *, read_tokens: int | None = None, contexts: Sequence[str] = ()
    ) -> list[Hits]:
        """The best passages for each text, by its meaning and its words. `contexts` holds each one's earlier turns."""
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; give 1 or more")
        index = self.load()
        all_views = [views_of(text, index.embedder) for text in texts]
        vectors = index.embedder.embed([text for views in all_views for text in views.texts], "query")
        found = []
        try:
            for question, views, context in zip_longest(texts, all_views, contexts):
                queries, vectors = np.split(vectors, [len(views.texts)])
                found.append(search(index, question, context, views, queries, int(top_k), read_tokens))
        except (ValueError, TypeError, IndexError) as error:
            raise damaged(self.path, str(error)) from None
        return found
