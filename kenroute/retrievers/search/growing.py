"""Search small, read big: the hits grow into the text around them, within a budget of tokens."""

import heapq
from dataclasses import replace
from functools import cache

import numpy as np

from kenroute.records import Passage
from kenroute.retrievers.documents.sentences import sentences
from kenroute.retrievers.search.ranking import Hit
from kenroute.retrievers.store.opened import OpenIndex

# What a step away from a hit costs, in the units of its fused score. The best hit grows until it is worth no more
# than the next one.
_FORWARD = 0.02  # for 64 tokens. A question tends to match the text before its answer
_BACKWARD = 0.04
_NEW_SECTION = 0.25
_ENTRY = 120  # characters. A section this short is an entry of a list, which is read as one text
_REACH = 0.6  # behind the best hit, past which text is not worth reading even if the budget has room


def grow(index: OpenIndex, hits: list[Hit], queries: np.ndarray, budget: int) -> tuple[Passage, ...]:
    """Stretches of neighbouring passages, in the order of their hits. The best hit is read whatever its size.

    A stretch goes past a heading only if the passage there covers the question too.
    """
    passage = cache(index.passages.__getitem__)
    scores = {hit.row: hit.passage.score for hit in hits}
    taken: dict[int, int] = {}  # by row: the rank of the hit that it grew from
    frontier = sorted((-hit.worth, rank, hit.row, 0) for rank, hit in enumerate(hits))  # and the direction of growth
    while frontier:
        loss, rank, row, direction = heapq.heappop(frontier)
        if row not in taken:
            [tokens] = index.embedder.count([passage(row).text])
            if taken and tokens > budget:
                continue
            taken[row] = rank
            budget -= tokens
        elif direction:
            continue
        for step in (direction,) if direction else (1, -1):
            beyond = row + step
            # Beside the entry that was named, the others only mislead.
            if not 0 <= beyond < len(index.passages) or (hits[rank].exact and _is_entry(passage(beyond))):
                continue
            cosine = index.vectors.cosines([beyond], queries).item()
            scores.setdefault(beyond, cosine)
            further = loss + _cost(passage(row), passage(beyond), step, cosine >= index.threshold)
            if -further > hits[0].worth - _REACH:
                heapq.heappush(frontier, (further, rank, beyond, step))

    runs: list[list[int]] = []
    named = {hit.row for hit in hits if hit.exact and _is_entry(hit.passage)}  # these stand alone
    for row in sorted(taken):
        if row - 1 not in taken or _place(passage(row - 1)) != _place(passage(row)) or named & {row - 1, row}:
            runs.append([])
        runs[-1].append(row)
    ranks = {hit.row: rank for rank, hit in enumerate(hits)}
    runs.sort(key=lambda rows: min(ranks.get(row, len(hits) + taken[row]) for row in rows))
    stretches = []
    for rows in runs:
        first = passage(rows[0])
        text = _joined([passage(row).text for row in rows], index.overlaps)
        score = max(scores[row] for row in rows)
        stretches.append(replace(_place(first) if len(rows) > 1 else first, text=text, score=score))
    return tuple(stretches)


def _place(passage: Passage) -> Passage:
    """A list's entries share their place, since each opens with its own term."""
    return replace(passage, text="", title=passage.title.rpartition(" > ")[0] if _is_entry(passage) else passage.title)


def _is_entry(passage: Passage) -> bool:
    outer, _, term = passage.title.rpartition(" > ")
    return bool(outer) and len(passage.text) < _ENTRY and passage.text.startswith(f"{term}: ")


def _cost(here: Passage, there: Passage, step: int, relevant: bool) -> float:
    """Infinite where the two are not parts of one text: other files, or other records or rows of one file."""
    if (here.source, here.id, here.sheet) != (there.source, there.id, there.sheet):
        return np.inf
    cost = (_FORWARD if step > 0 else _BACKWARD) * len(there.text) / 256  # 64 tokens are about 256 characters
    titles = ({passage.title, _place(passage).title} for passage in (here, there))
    if here.slide == there.slide and set.intersection(*titles):
        return cost
    return cost + _NEW_SECTION if relevant else np.inf


def _joined(texts: list[str], overlaps: bool) -> str:
    whole = texts[0]
    for text in texts[1:]:
        if overlaps:
            parts = sentences(text)
            repeated = (end for end in range(len(parts), 0, -1) if whole.endswith("".join(parts[:end]).strip()))
            text = "".join(parts[next(repeated, 0) :])
        runs_on = whole.endswith((".", "?", "!")) and text[:1].isalpha() and ": " not in text[:40]
        whole += (" " if runs_on else "\n") + text
    return whole.strip()
