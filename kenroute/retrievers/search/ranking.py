"""One order for the passages that vectors and keywords find."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from kenroute.records import Passage
from kenroute.retrievers.documents.sections import CELL
from kenroute.retrievers.store.keywords import KeywordSearch, passage_terms
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.retrievers.store.vectors import VectorSearch
from kenroute.retrievers.terms import Code, codes, mentions, terms

_CANDIDATES = (40, 400, 4000)  # from each kind of search; more only while repeats crowd out the rest
_KEYWORDS = 0.6  # what the best keyword match is worth, beside 1 for the same vector and 0 for an unrelated one
_CODES = 0.3  # what holding every code in the question is worth, and again for being its entry
_CHECKED = 500  # the most passages that are read to look for one code
_CONTEXT = 0.3  # the weight of an earlier turn's words, beside the question's own
_ALIKE = 0.8  # the share of their terms from which two passages say the same


@dataclass(frozen=True)
class Hit:
    row: int
    passage: Passage  # with its cosine
    worth: float  # the fused score, which gives the rank
    exact: bool = False  # it holds a code that the question names


@dataclass(frozen=True)
class Holders:
    """The rows that have a code."""

    rows: np.ndarray
    entries: np.ndarray  # those that it heads or opens, which define it where the others only refer to it


@dataclass(frozen=True)
class Ranker:
    passages: StoredPassages
    vectors: VectorSearch
    keywords: KeywordSearch
    unrelated: float  # the best cosine that an unrelated question typically gets

    def holders(self, question: str) -> dict[Code, Holders]:
        """Of each code that the question names."""
        return {code: self._holding(code, question) for code in codes(question)[:50]}

    def rank(
        self, question: str, queries: np.ndarray, top_k: int, holders: Iterable[Holders] = (), context: str = ""
    ) -> list[Hit]:
        """The best passages for a question, whose views have the vectors `queries`."""
        asked = set(terms(question))
        matches = self.keywords.scores(asked)
        if context:
            matches = matches + _CONTEXT * self.keywords.scores(set(terms(context)) - asked)
        exact = self._exactness([each for each in holders if len(each.rows)])
        bonus = _KEYWORDS * matches / (matches.max() or 1) + _CODES * exact
        for spare in _CANDIDATES:
            wanted = top_k + spare
            nearest = {row for found in self.vectors.search(queries, wanted) for row in found}
            matching = np.argpartition(-bonus, min(wanted, len(bonus) - 1))[:wanted]
            rows = np.array(sorted(nearest | set(matching[bonus[matching] > 0].tolist())))
            cosines = self.vectors.cosines(rows, queries)
            worth = (cosines - self.unrelated) / max(1 - self.unrelated, 0.01) + bonus[rows]
            hits = (
                Hit(
                    int(rows[i]),
                    replace(self.passages[rows[i]], score=float(cosines[i])),
                    float(worth[i]),
                    exact[rows[i]] > 0,
                )
                for i in np.argsort(-worth, kind="stable")
            )
            fresh, repeats = _without_repeats(hits, asked, top_k)
            if len(fresh) == top_k or wanted >= len(self.passages):
                break
        return (fresh + repeats)[:top_k]

    def _exactness(self, holders: Sequence[Holders]) -> np.ndarray:
        """For each passage, the share of the question's codes that it has, counting a rare code for more."""
        found = np.zeros(len(self.passages), np.float32)
        rarities = [np.log1p(len(found) / len(each.rows)) for each in holders]
        for each, rarity in zip(holders, rarities, strict=True):
            found[each.rows] += rarity / sum(rarities)
            found[each.entries] += rarity / sum(rarities)
        return found

    def _holding(self, code: Code, question: str) -> Holders:
        rows = self.keywords.holding(code.term)
        if not len(rows):  # it may be spaced in another way, or be part of a longer one
            parts = [self.keywords.holding(term) for term in terms(code.text) if term != code.term]
            near = reduce(np.intersect1d, parts)[:_CHECKED] if parts else ()
            rows = np.array([row for row in near if mentions(self.passages[row].shown, code)], np.int64)
        if code.label and len(code.term) < 4:
            rows = self._beside(rows, code, question)
        entries = [row for row in rows[:_CHECKED] if _opens(self.passages[row], code)]
        return Holders(rows, np.array(entries, np.int64))

    def _beside(self, rows: np.ndarray, code: Code, question: str) -> np.ndarray:
        """A short number is this code only beside its label, or, where documents use no such label, another word."""
        labelled = self.keywords.scores(terms(code.label)) > 0
        if labelled.any():
            return np.array([row for row in rows if labelled[row] or _opens(self.passages[row], code)], np.int64)
        return rows[self.keywords.scores(set(terms(question)) - set(terms(code.text)))[rows] > 0]


def _opens(passage: Passage, code: Code) -> bool:
    """Whether the code is in the passage's innermost heading, or is the first word of one of its paragraphs."""
    starts = re.findall(r"(?:\A|\n\n)[-*• ]*(\S+)", passage.text)
    if code.label:  # "4." and "4.2" number an item or a section
        return any(start.strip("():") == code.text for start in starts)
    return any(mentions(text, code) for text in (passage.title.rpartition(" > ")[2], *starts))


def _without_repeats(hits: Iterable[Hit], asked: set[str], top_k: int) -> tuple[list[Hit], list[Hit]]:
    """The first `top_k` hits that each add something, and the near copies that were passed over on the way.

    A copy adds something if it has a word of the question that the earlier one lacks, such as its file's name.
    The rows of a table are alike by nature, and are all kept.
    """
    fresh: list[Hit] = []
    repeats: dict[str, Hit] = {}
    seen: list[tuple[str, set[str], set[str]]] = []
    for hit in hits:
        text, matched = hit.passage.text, asked.intersection(passage_terms(hit.passage))
        words = set(terms(text))
        earlier = [(other, its_words) for other, its_words, its_matches in seen[-50:] if matched <= its_matches]
        if any(text == other for other, _ in earlier):
            continue
        if CELL not in text and any(len(words & others) > _ALIKE * len(words | others) for _, others in earlier):
            repeats.setdefault(text, hit)
            continue
        fresh.append(hit)
        seen.append((text, words, matched))
        if len(fresh) == top_k:
            break
    return fresh, list(repeats.values())
