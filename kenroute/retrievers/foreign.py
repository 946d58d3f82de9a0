"""Passages that came from elsewhere, scored by our embedder so that `retrieval_score` keeps one scale."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.messages.queries import parse_documents
from kenroute.models.encoders.embedder import MAX_UNKNOWN, load_embedder
from kenroute.records import Passage, distinct
from kenroute.retrievers import coverage
from kenroute.retrievers.retriever import Hits
from kenroute.retrievers.search.conversation import is_follow_up, leans_back
from kenroute.retrievers.search.views import views_of
from kenroute.retrievers.terms import codes, mentions


def score_passages(question: str, passages: Sequence[Passage], context: str = "") -> Hits:
    """Every passage, in order, with its best cosine with the question, and for a follow-up with its earlier turns."""
    if not passages:
        return Hits(())
    embedder = load_embedder()
    views = views_of(question, embedder)
    both = views_of(f"{context} {question}", embedder).texts[:1] if context and leans_back(question) else ()
    queries, warnings = [*views.texts, *both], list(views.warnings)
    windows, owners = [], []  # the pieces that are read, and the number of each one's passage
    for number, passage in enumerate(passages if queries else ()):
        pieces = embedder.split(passage.text, embedder.room)
        for piece, share in zip(pieces, embedder.unknown_share(pieces), strict=True):
            if share > MAX_UNKNOWN:
                warnings.append(embedder.unreadable("a passage"))
            else:
                windows.append(piece)
                owners.append(number)
    cosines = np.clip(embedder.embed(windows) @ embedder.embed(queries, "query").T, -1, 1)  # [windows, queries]
    alone = cosines[:, : len(views.texts)]
    if not (both and is_follow_up(question, passages, related=alone.max(initial=-1) >= coverage.GIVEN_DOCUMENTS)):
        cosines = alone
    scored = []
    for number, passage in enumerate(passages):
        own = cosines[np.equal(owners, number)]
        scored.append(replace(passage, score=max(own.ravel().tolist(), default=0.0)))
    held = {code: any(mentions(f"{p.id} {p.shown}", code) for p in passages) for code in codes(question)}
    above = max(passage.score for passage in scored) - coverage.GIVEN_DOCUMENTS
    margin, absent = coverage.with_codes(above, question, held, exact=any(held.values()))
    tflop = embedder.tflop_of(queries, "query") + embedder.tflop_of(windows, "passage")
    return Hits(tuple(scored), tflop, distinct([*warnings, *absent]), margin)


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

    def search(
        self, texts: Sequence[str], top_k: int, *, read_tokens: int | None = None, contexts: Sequence[str] = ()
    ) -> list[Hits]:
        """One call for each text. `read_tokens` does not apply, since the text around a document is not at hand."""
        found = []
        for text, context in zip(texts, contexts or [""] * len(texts), strict=True):
            asked = f"{context} {text}" if context and leans_back(text) else text
            found.append(score_passages(text, self._retrieve(asked)[:top_k], context))
        return found

    def _retrieve(self, text: str) -> tuple[Passage, ...]:
        try:
            return parse_documents(self._retriever.invoke(text))
        except Exception as error:  # the caller's code may raise anything
            passing = isinstance(error, ConnectionError | TimeoutError)
            raise KenrouteError(
                f"the retriever {type(self._retriever).__name__} failed: {type(error).__name__}: {error}",
                retryable=bool(getattr(error, "retryable", getattr(error, "is_retryable", passing))),
            ) from error
