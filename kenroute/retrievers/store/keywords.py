"""BM25 over the passages, their headings and their files' names, with bm25s."""

import logging
from collections.abc import Iterable
from pathlib import Path

import bm25s
import numpy as np

from kenroute.records import Passage
from kenroute.retrievers.terms import search_terms

FOLDER = "keywords"
logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets DEBUG on import, which would reach the caller's log


def passage_terms(passage: Passage) -> list[str]:
    name = passage.source.rpartition(".")[0] or passage.source
    place = [name.replace("/", " "), passage.sheet]
    if passage.slide:
        place.append(f"slide {passage.slide}")
    if passage.page:
        place.append(f"page-{passage.page}")
    if not passage.id.startswith(("line ", "row ", "item ")):  # those are ours
        place.append(passage.id)
    return search_terms(" ".join([*place, passage.title, passage.text]))


class KeywordSearch:
    """Searching changes nothing, so threads may share it."""

    def __init__(self, model: bm25s.BM25) -> None:
        self._model = model
        self._rows, self._starts = model.scores["indices"], model.scores["indptr"]
        self.count: int = model.scores["num_docs"]
        if not len(model.scores["data"]) == len(self._rows) == self._starts[-1]:
            raise ValueError("its keyword arrays differ in size")

    @classmethod
    def build(cls, passages: Iterable[Passage]) -> "KeywordSearch":
        vocabulary = {"": 0}  # for a passage with no term, which bm25s cannot take
        ids = [[vocabulary.setdefault(t, len(vocabulary)) for t in passage_terms(p)] or [0] for p in passages]
        model = bm25s.BM25(k1=1.2, b=0.5)
        model.index((ids, vocabulary), show_progress=False)
        return cls(model)

    @classmethod
    def open(cls, folder: Path) -> "KeywordSearch":
        return cls(bm25s.BM25.load(folder / FOLDER, show_progress=False))

    def save(self, folder: Path) -> None:
        self._model.save(folder / FOLDER, show_progress=False)

    def scores(self, words: Iterable[str]) -> np.ndarray:
        """Every passage's BM25 score. A word counts once, however often a pasted log repeats it."""
        known = sorted(self._model.get_tokens_ids(set(words)))
        return np.asarray(self._model.get_scores_from_ids(known))

    def holding(self, term: str) -> np.ndarray:
        """The rows that have the term."""
        number = self._model.vocab_dict.get(term)
        return np.asarray([] if number is None else self._rows[self._starts[number] : self._starts[number + 1]], int)
