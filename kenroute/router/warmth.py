"""Which routes hold each recent conversation in their prompt cache. It keeps digests, and no text."""

import time
from functools import cached_property
from typing import NamedTuple

from kenroute.cascades.plan import Plan
from kenroute.cascades.staying import Stay
from kenroute.cascades.walk import Walk
from kenroute.messages.conversation import Trail, is_kept_long, prompt_bytes, trail_of
from kenroute.messages.queries import Query
from kenroute.recent import Recent

_MOST_BYTES = 32 * 2**20
_TURN_BYTES = 500  # what an entry takes for each route


class _Turn(NamedTuple):
    held: dict[str, tuple[float, int]]  # by route: until when, and how many bytes
    holder: str | None
    output_tokens: int


class Warmth(Recent[_Turn]):
    """Used only on the shared event loop."""

    def __init__(self) -> None:
        super().__init__(_MOST_BYTES)


class Visit:
    """One request's look at the memory, and what it leaves there."""

    def __init__(self, warmth: Warmth, plan: Plan, query: Query) -> None:
        self._warmth, self._plan, self._query, self._began = warmth, plan, query, time.monotonic()
        self._held: dict[str, tuple[float, int]] = {}
        self.stay: Stay | None = None
        if not (plan.rates and any(message.role == "assistant" for message in query.messages)):
            return
        found = (warmth.get(self._trail.frame + turns) for turns in self._trail.earlier)
        if last := next(filter(None, found), None):
            self._held = {route: entry for route, entry in last.held.items() if entry[0] >= self._began}
            shares = {route: min(size / self._size, 1.0) for route, (_, size) in self._held.items()}
            self.stay = Stay(self._size, shares, last.holder, last.output_tokens)

    def end(self, walk: Walk) -> None:
        if not self._plan.rates:
            return
        for route, draft in walk.drafts.items():
            rates = self._plan.rates.get(route)
            if rates and not draft.error and rates.stored(draft.usage):
                self._held[route] = self._began + rates.lifetime(is_kept_long(self._query)), self._size
        if self._held and walk.drafts:
            holder, written = (
                (walk.route.name, walk.draft.usage.output_tokens) if walk.route and walk.draft else (None, 0)
            )
            key = self._trail.frame + self._trail.turns
            self._warmth.put(key, _Turn(self._held, holder, written), _TURN_BYTES * len(self._held))

    @cached_property
    def _trail(self) -> Trail:
        return trail_of(self._query)

    @cached_property
    def _size(self) -> int:
        return max(prompt_bytes(self._query), 1)
