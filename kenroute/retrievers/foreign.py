"""Passages that came from elsewhere, scored by our embedder so that `retrieval_score` keeps one scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.models.encoders.embedder import MAX_UNKNOWN, load_embedder
from kenroute.queries import parse_documents
from kenroute.records import Passage
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.views import views_of


def score_passages(texts: Sequence[str], passages: Sequence[Passage]) -> Hits:
    """Every passage, in order, with its best cosine with any of `texts`, which are phrasings of one query."""
    if not passages:
        return Hits(())
    embedder = load_embedder()
    phrasings = [views_of(text, embedder) for text in texts]
    queries = list(dict.fromkeys(text for views in phrasings for text in views.texts))
    warnings = [warning for views in phrasings for warning in views.warnings]
    windows: list[list[str]] = []
    for passage in passages:
        pieces = embedder.split(passage.text, embedder.room) if queries else []
        shares = embedder.unknown_share(pieces)
        windows.append([piece for piece, share in zip(pieces, shares, strict=True) if share <= MAX_UNKNOWN])
        if len(windows[-1]) < len(pieces):
            warnings.append(embedder.unreadable("a passage"))
    read = [piece for pieces in windows for piece in pieces]
    cosines = np.clip(embedder.embed(read) @ embedder.embed(queries, "query").T, -1, 1)  # [windows, queries]
    each = np.split(cosines, np.cumsum([len(pieces) for pieces in windows])[:-1])
    return Hits(
        tuple(replace(p, score=float(c.max()) if c.size else 0.0) for p, c in zip(passages, each, strict=True)),
        embedder.tflop(queries, "query") + embedder.tflop(read, "passage"),
        tuple(dict.fromkeys(warnings)),
    )


class ForeignRetriever:
    """Any LangChain retriever, or a runnable from a string to documents. Its own order is kept."""

    def __init__(self, retriever: Any) -> None:
        if not callable(getattr(retriever, "invoke", None)):
            raise InputError(
                f"a retriever must be a LangChain retriever, not {type(retriever).__name__}; "
                "for a vector store, pass store.as_retriever()"
            )
        self._retriever = retriever

    def load(self) -> None:
        load_embedder().load()

    def search(self, texts: Sequence[str], top_k: int) -> list[Hits]:
        return [score_passages([text], self._retrieve(text)[:top_k]) for text in texts]

    def _retrieve(self, text: str) -> tuple[Passage, ...]:
        try:
            return parse_documents(self._retriever.invoke(text))
        except Exception as error:  # the caller's code may raise anything
            passing = isinstance(error, ConnectionError | TimeoutError)
            raise KenrouteError(
                f"the retriever {type(self._retriever).__name__} failed: {type(error).__name__}: {error}",
                retryable=bool(getattr(error, "retryable", getattr(error, "is_retryable", passing))),
            ) from error
