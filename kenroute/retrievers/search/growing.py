"""Search small, read big: the hits grow into the text around them, within a budget of tokens."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import replace

from kenroute.records import Passage
from kenroute.retrievers.documents.sentences import sentences
from kenroute.retrievers.search.ranking import Hit
from kenroute.retrievers.store.passages import StoredPassages

# What a step away from a hit costs, in the units of its fused score. The best hit grows until it is worth no more
# than the next one.
_FORWARD = 0.02  # for 64 tokens. A question tends to match the text before its answer
_BACKWARD = 0.04
_NEW_SECTION = 0.25
_REACH = 0.6  # behind the best hit, past which text is not worth reading even if the budget has room


def grow(
    hits: Sequence[Hit],
    passages: StoredPassages,
    budget: int,
    count: Callable[[str], int],
    cosine: Callable[[int], float],
    overlaps: bool,
) -> tuple[Passage, ...]:
    """Stretches of neighbouring passages, in the order of their hits. The best hit is read whatever its size."""
    taken: dict[int, tuple[int, Passage]] = {}  # by row: the rank of the hit that it belongs to, and the passage
    frontier = [(-hit.worth, rank, hit.row, 0) for rank, hit in enumerate(hits)]  # and the direction of growth
    heapq.heapify(frontier)
    left = budget
    while frontier:
        loss, rank, row, direction = heapq.heappop(frontier)
        if row in taken and direction:
            continue
        if row not in taken:
            passage = passages[row]
            tokens = count(passage.text)
            if taken and tokens > left:
                continue
            taken[row], left = (rank, passage), left - tokens
        for step in (direction,) if direction else (1, -1):
            if 0 <= row + step < len(passages):
                cost = _cost(taken[row][1], passages[row + step], step)
                if cost is not None and -(loss + cost) > hits[0].worth - _REACH:
                    heapq.heappush(frontier, (loss + cost, rank, row + step, step))
    runs: list[list[int]] = []
    for row in sorted(taken):
        if row - 1 in taken and _place(taken[row - 1][1]) == _place(taken[row][1]):
            runs[-1].append(row)
        else:
            runs.append([row])
    ranks = {hit.row: rank for rank, hit in enumerate(hits)}
    scores = {hit.row: hit.passage.score for hit in hits}
    runs.sort(key=lambda rows: (min(ranks.get(row, len(hits) + taken[row][0]) for row in rows), rows[0]))
    return tuple(
        replace(
            taken[rows[0]][1],
            text=_joined([taken[row][1].text for row in rows], overlaps),
            score=max(scores[row] if row in scores else cosine(row) for row in rows),
        )
        for rows in runs
    )


def _place(passage: Passage) -> Passage:
    return replace(passage, text="")


def _cost(here: Passage, there: Passage, step: int) -> float | None:
    """None where the two are not parts of one text: other files, or other records or rows of one file."""
    if (here.source, here.id, here.sheet) != (there.source, there.id, there.sheet):
        return None
    cost = (_FORWARD if step > 0 else _BACKWARD) * len(there.text) / 256  # 64 tokens are about 256 characters
    return cost if (here.title, here.slide) == (there.title, there.slide) else cost + _NEW_SECTION


def _joined(texts: Sequence[str], overlaps: bool) -> str:
    whole = texts[0]
    for text in texts[1:]:
        if overlaps:
            parts = sentences(text)
            repeated = (end for end in range(len(parts), 0, -1) if whole.endswith("".join(parts[:end]).strip()))
            text = "".join(parts[next(repeated, 0) :])
        whole += (" " if whole.endswith((".", "?", "!")) and text[:1].isalpha() and " | " not in text else "\n") + text
    return whole.strip()
