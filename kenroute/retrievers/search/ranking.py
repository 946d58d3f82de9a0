"""One order for the passages that vectors and keywords find."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from kenroute.records import Passage
from kenroute.retrievers.documents.sections import CELL
from kenroute.retrievers.store.keywords import passage_terms
from kenroute.retrievers.store.opened import OpenIndex
from kenroute.retrievers.terms import Code, codes, mentions, search_terms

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


Holders = dict[Code, list[int]]  # the rows that have each code


def holders_of(index: OpenIndex, question: str) -> Holders:
    return {code: _holding(index, code, question) for code in codes(question)[:50]}


def rank(
    index: OpenIndex, question: str, queries: np.ndarray, top_k: int, holders: Holders, context: str = ""
) -> list[Hit]:
    """The best passages for a question, whose views have the vectors `queries`."""
    asked = set(search_terms(question))
    matches = index.keywords.scores(asked)
    if context:
        matches = matches + _CONTEXT * index.keywords.scores(set(search_terms(context)) - asked)
    exact = _exactness(index, holders)
    bonus = _KEYWORDS * matches / (matches.max() or 1) + _CODES * exact
    for spare in _CANDIDATES:
        wanted = top_k + spare
        nearest = index.vectors.search(queries, wanted)
        matching = np.argpartition(-bonus, min(wanted, len(bonus) - 1))[:wanted]
        rows = sorted(set(matching[bonus[matching] > 0].tolist()).union(*nearest))
        cosines = index.vectors.cosines(rows, queries)
        worths = (cosines - index.unrelated) / max(1 - index.unrelated, 0.01) + bonus[rows]
        ranked = sorted(zip(rows, cosines.tolist(), worths.tolist(), strict=True), key=lambda found: -found[2])
        hits = (
            Hit(row, replace(index.passages[row], score=cosine), worth, exact[row] > 0) for row, cosine, worth in ranked
        )
        fresh, repeats = _without_repeats(hits, asked, top_k)
        if len(fresh) == top_k or wanted >= len(bonus):
            break
    return (fresh + repeats)[:top_k]


def _exactness(index: OpenIndex, holders: Holders) -> np.ndarray:
    """For each passage, the share of the question's codes that it has, counting a rare code for more.

    A code counts twice in its entry, which defines it where other passages only refer to it.
    """
    found = np.zeros(len(index.passages), np.float32)
    rarities = {code: np.log1p(len(found) / len(rows)) for code, rows in holders.items() if rows}
    for code, rarity in rarities.items():
        share = rarity / sum(rarities.values())
        entries = [row for row in holders[code][:_CHECKED] if _opens(index.passages[row], code)]
        found[holders[code]] += share
        found[entries] += share
    return found


def _holding(index: OpenIndex, code: Code, question: str) -> list[int]:
    keywords = index.keywords
    rows: list[int] = keywords.holding(code.term).tolist()
    if not rows:  # it may be spaced in another way, or be part of a longer one
        parts = [keywords.holding(term) for term in search_terms(code.text) if term != code.term]
        near = reduce(np.intersect1d, parts)[:_CHECKED] if parts else ()
        rows = [row for row in near if mentions(index.passages[row].shown, code)]
    if not code.label or len(code.term) >= 4:
        return rows
    # A short number is this code only beside its label, or, where documents use no such label, another word.
    labelled = keywords.scores(search_terms(code.label))
    if labelled.any():
        return [row for row in rows if labelled[row] or _opens(index.passages[row], code)]
    beside = keywords.scores(set(search_terms(question)) - set(search_terms(code.text)))
    return [row for row in rows if beside[row]]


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
        words = set(search_terms(text))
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
