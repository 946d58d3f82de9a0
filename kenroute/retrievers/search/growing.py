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
_ENTRY = 120  # characters. A section this short is an entry of a list, which is read as one text
_REACH = 0.6  # behind the best hit, past which text is not worth reading even if the budget has room


def grow(
    hits: Sequence[Hit],
    passages: StoredPassages,
    budget: int,
    count: Callable[[str], int],
    cosine: Callable[[int], float],
    relevant: float,
    overlaps: bool,
) -> tuple[Passage, ...]:
    """Stretches of neighbouring passages, in the order of their hits. The best hit is read whatever its size.

    A stretch goes past a heading only if the passage there has a cosine of at least `relevant`.
    """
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
                here, there = taken[row][1], passages[row + step]
                if hits[rank].exact and _is_entry(there):  # beside the entry that was named, the others only mislead
                    continue
                cost = _cost(here, there, step, cosine(row + step) >= relevant)
                if cost is not None and -(loss + cost) > hits[0].worth - _REACH:
                    heapq.heappush(frontier, (loss + cost, rank, row + step, step))
    runs: list[list[int]] = []
    named = {hit.row for hit in hits if hit.exact and _is_entry(hit.passage)}  # these stand alone
    for row in sorted(taken):
        if row - 1 in taken and _place(taken[row - 1][1]) == _place(taken[row][1]) and not named & {row - 1, row}:
            runs[-1].append(row)
        else:
            runs.append([row])
    ranks = {hit.row: rank for rank, hit in enumerate(hits)}
    scores = {hit.row: hit.passage.score for hit in hits}
    runs.sort(key=lambda rows: (min(ranks.get(row, len(hits) + taken[row][0]) for row in rows), rows[0]))
    return tuple(
        replace(
            _place(taken[rows[0]][1]) if len(rows) > 1 else taken[rows[0]][1],
            text=_joined([taken[row][1].text for row in rows], overlaps),
            score=max(scores[row] if row in scores else cosine(row) for row in rows),
        )
        for rows in runs
    )


def _place(passage: Passage) -> Passage:
    """A list's entries share their place, since each opens with its own term."""
    return replace(passage, text="", title=passage.title.rpartition(" > ")[0] if _is_entry(passage) else passage.title)


def _is_entry(passage: Passage) -> bool:
    outer, _, term = passage.title.rpartition(" > ")
    return bool(outer) and len(passage.text) < _ENTRY and passage.text.startswith(f"{term}: ")


def _cost(here: Passage, there: Passage, step: int, relevant: bool) -> float | None:
    """None where the two are not parts of one text: other files, or other records or rows of one file."""
    if (here.source, here.id, here.sheet) != (there.source, there.id, there.sheet):
        return None
    cost = (_FORWARD if step > 0 else _BACKWARD) * len(there.text) / 256  # 64 tokens are about 256 characters
    titles = ({passage.title, _place(passage).title} for passage in (here, there))
    if here.slide == there.slide and set.intersection(*titles):
        return cost
    return cost + _NEW_SECTION if relevant else None


def _joined(texts: Sequence[str], overlaps: bool) -> str:
    whole = texts[0]
    for text in texts[1:]:
        if overlaps:
            parts = sentences(text)
            repeated = (end for end in range(len(parts), 0, -1) if whole.endswith("".join(parts[:end]).strip()))
            text = "".join(parts[next(repeated, 0) :])
        runs_on = whole.endswith((".", "?", "!")) and text[:1].isalpha() and ": " not in text[:40]
        whole += (" " if runs_on else "\n") + text
    return whole.strip()
