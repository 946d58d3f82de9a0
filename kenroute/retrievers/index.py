"""Searching an index on disk."""

import threading
from collections.abc import Sequence
from pathlib import Path

from kenroute.errors import InputError
from kenroute.retrievers.manifest import DAMAGE, damaged, describe_index
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.searcher import search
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
        try:
            return search(index, texts, contexts or [""] * len(texts), int(top_k), read_tokens)
        except (ValueError, TypeError, IndexError) as error:
            raise damaged(self.path, str(error)) from None
