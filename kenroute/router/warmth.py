"""Which routes hold each recent conversation in their prompt cache. It keeps digests, and no text."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from kenroute.cascades.plan import Plan
from kenroute.cascades.staying import Stay
from kenroute.cascades.walk import Walk
from kenroute.messages.conversation import Trail, is_kept_long, prompt_bytes, trail_of
from kenroute.messages.queries import Query
from kenroute.recent import Recent
from kenroute.sharing import SharedState, StateDown

_MOST_BYTES = 32 * 2**20
_TURN_BYTES = 500  # what an entry takes for each route


class Turn(NamedTuple):
    held: dict[str, tuple[float, int]]  # by route: until when, and how many bytes
    holder: str | None
    output_tokens: int


class Warmth:
    """Used only on the shared event loop."""

    def __init__(self) -> None:
        self._turns = Recent[Turn](_MOST_BYTES)

    async def first_of(self, keys: Sequence[bytes]) -> Turn | None:
        return next(filter(None, map(self._turns.get, keys)), None)

    async def keep(self, key: bytes, turn: Turn) -> None:
        self._turns.put(key, turn, _TURN_BYTES * len(turn.held))


class SharedWarmth(Warmth):
    """While the server is down, a replica knows only the turns that it served itself."""

    def __init__(self, state: SharedState) -> None:
        super().__init__()
        self._state = state

    async def first_of(self, keys: Sequence[bytes]) -> Turn | None:
        with suppress(StateDown):
            if found := await asyncio.to_thread(self._state.first_of, "turn", keys):
                return Turn(*json.loads(found))
        return await super().first_of(keys)

    async def keep(self, key: bytes, turn: Turn) -> None:
        await super().keep(key, turn)
        seconds = max(until for until, _ in turn.held.values()) - time.time()
        with suppress(StateDown):
            await asyncio.to_thread(self._state.put, "turn", {key: json.dumps(turn).encode()}, seconds)


class Visit:
    """One request's look at the memory, and what it leaves there."""

    def __init__(self, warmth: Warmth, plan: Plan, query: Query) -> None:
        self._warmth, self._plan, self._query, self._began = warmth, plan, query, time.time()
        self._held: dict[str, tuple[float, int]] = {}

    async def begin(self) -> Stay | None:
        if not (self._plan.rates and any(message.role == "assistant" for message in self._query.messages)):
            return None
        last = await self._warmth.first_of([self._trail.frame + turns for turns in self._trail.earlier])
        if last is None:
            return None
        self._held = {route: entry for route, entry in last.held.items() if entry[0] >= self._began}
        shares = {route: min(size / self._size, 1.0) for route, (_, size) in self._held.items()}
        return Stay(self._size, shares, last.holder, last.output_tokens)

    async def end(self, walk: Walk) -> None:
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
            await self._warmth.keep(key, Turn(self._held, holder, written))

    @cached_property
    def _trail(self) -> Trail:
        return trail_of(self._query)

    @cached_property
    def _size(self) -> int:
        return max(prompt_bytes(self._query), 1)
