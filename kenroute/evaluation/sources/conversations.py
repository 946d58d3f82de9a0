"""Which calls make up one conversation: by the log's ids, or else by the chain of their prefixes."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from kenroute.messages.conversation import Trail
from kenroute.records import Json

_MOST_OPENINGS = 50  # under one id; with more, it names a project or a customer


class Call(NamedTuple):
    trail: Trail
    id: str  # of its conversation, if the log gives one
    time: float | None


class Links(NamedTuple):
    """By call."""

    parents: list[int]  # the call that it continues, or -1
    firsts: list[int]  # the call that stands for its conversation

    def conversations(self) -> list[list[int]]:
        """Each one's calls, a parent before its children."""
        found: dict[int, list[int]] = defaultdict(list)
        for call, first in enumerate(self.firsts):
            found[first].append(call)
        depths = depths_of(self.parents)
        return [sorted(calls, key=depths.__getitem__) for calls in found.values()]


def link(calls: Sequence[Call]) -> Links:
    """Many conversations may open alike, so each call is continued once before any is taken to have forked."""
    prompts: dict[str, set[bytes]] = defaultdict(set)
    for call in calls:
        prompts[call.id].add(call.trail.turns)
    openings = Counter(call.id for call in calls if not call.trail.earlier)
    parents, firsts, is_continued = [-1] * len(calls), list(range(len(calls))), [False] * len(calls)
    waiting: dict[tuple, deque[int]] = defaultdict(deque)
    latest: dict[tuple, int] = {}
    named: dict[str, int] = {}

    def parent_of(trail: Trail, scope: str) -> int:
        for turns in trail.earlier:
            for key in ((scope, turns, trail.frame), (scope, turns)):  # a system prompt may hold the time
                while waiting.get(key):
                    if not is_continued[parent := waiting[key].popleft()]:
                        return parent
            if (forked := latest.get((scope, turns))) is not None and (scope or calls[forked].trail.earlier):
                return forked
        return -1

    for number in sorted(range(len(calls)), key=lambda n: (calls[n].trail.length, calls[n].time or 0)):
        trail, name, _ = calls[number]
        # A gateway makes up an id for each call that brings none.
        scope = name if len(prompts[name]) > 1 and openings[name] <= _MOST_OPENINGS else ""
        parents[number] = parent = parent_of(trail, scope)
        if parent >= 0:
            is_continued[parent], firsts[number] = True, firsts[parent]
        if scope:
            firsts[number] = named.setdefault(scope, number)
        waiting[scope, trail.turns, trail.frame].append(number)
        waiting[scope, trail.turns].append(number)
        latest[scope, trail.turns] = number
    return Links(parents, firsts)


def depths_of(parents: Sequence[int]) -> list[int]:
    """How many calls came before each in its chain."""
    depths = [-1] * len(parents)
    for call in range(len(parents)):
        chain = []
        while call >= 0 and depths[call] < 0:
            chain.append(call)
            call = parents[call]
        for depth, one in enumerate(reversed(chain), depths[call] + 1 if call >= 0 else 0):
            depths[one] = depth
    return depths


def in_common(messages: Sequence[Json], earlier: Sequence[Json]) -> int:
    """How many messages both open with. Each row of a conversation repeats those, so they are held only once."""
    pairs = zip(messages, earlier, strict=False)
    return next((count for count, (one, other) in enumerate(pairs) if one != other), min(len(messages), len(earlier)))


def repeated_size(messages: Sequence[Json], count: int) -> int:
    """Of the first `count`, in characters, at least."""
    return sum(len(str(message.get("content") or "")) for message in messages[:count] if isinstance(message, dict))
