"""Between the replicas and their one learner: lines go in, and the policy and the share to sample come out."""

import json
import queue
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from kenroute.recent import Recent
from kenroute.records import Json
from kenroute.sharing import SharedState, StateDown, key_of

_MOST_BYTES = 16 * 2**20  # of conversations' lots
_LOT_BYTES = 400
_LOT_SECONDS = 3600
_LEASE_SECONDS = 15
_MOST_LINES = 200_000  # that wait for a learner
_BATCH = 500


@dataclass(frozen=True)
class Notice:
    """The policy that all replicas are to serve. With no `learnt`, that is the baseline."""

    number: int = 0
    time: str = ""
    learnt: Json | None = None
    profile: str = ""  # in base 64
    fingerprints: Json | None = None  # of the routes that it was tuned with
    baseline: str = ""
    allowed_loss: float = 0.0
    cost_share: float = 1.0
    conversations: int = 0  # that it was tuned on


class Lot(NamedTuple):
    """What was drawn for a conversation at its first request."""

    conversation: str
    share: float  # its chance of being sampled, or 0 if it was not
    turn: int


class Board:
    """In one process."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[Json] = queue.SimpleQueue()
        self._lots = Recent[Lot](_MOST_BYTES)
        self._notice: Notice | None = None
        self._share = 0.0

    def leads(self) -> bool:
        """Claims the learner's place, or renews the claim."""
        return True

    def resign(self) -> None:
        pass

    def send(self, lines: Sequence[Json]) -> None:
        for line in lines:
            self._lines.put(line)

    def receive(self, seconds: float) -> list[Json]:
        lines = []
        with suppress(queue.Empty):
            lines.append(self._lines.get(timeout=seconds))
            while len(lines) < _BATCH:
                lines.append(self._lines.get_nowait())
        return lines

    def acknowledge(self) -> None:
        """The lines that were last received are stored."""

    def publish(self, notice: Notice, share: float) -> None:
        self._notice, self._share = notice, share

    def notice(self) -> Notice | None:
        return self._notice

    def share(self) -> float:
        return self._share

    def lot_of(self, keys: Sequence[bytes]) -> Lot | None:
        return next(filter(None, map(self._lots.get, keys)), None)

    def keep_lot(self, key: bytes, lot: Lot) -> None:
        self._lots.put(key, lot, _LOT_BYTES)


class SharedBoard(Board):
    """On a Redis server. While that is down, conversations are remembered here, and none is newly sampled."""

    def __init__(self, state: SharedState) -> None:
        super().__init__()
        self._state, self._me = state, uuid.uuid4().hex.encode()
        self._received: list[bytes] = []
        self._renewed = -float(_LEASE_SECONDS)

    def leads(self) -> bool:
        asked = time.monotonic()
        if asked - self._renewed > 1:
            with suppress(StateDown):
                is_mine = self._if_mine("redis.call('set', KEYS[1], ARGV[1], 'ex', ARGV[2])")
                self._renewed = asked if is_mine else -float(_LEASE_SECONDS)
        return time.monotonic() - self._renewed < _LEASE_SECONDS

    def resign(self) -> None:
        with suppress(StateDown):
            self._if_mine("redis.call('del', KEYS[1])")

    def _if_mine(self, action: str) -> bool:
        """In one step, and also where nobody holds the lease."""
        script = (
            f"local who = redis.call('get', KEYS[1]); if who and who ~= ARGV[1] then return 0 end; {action}; return 1"
        )
        with self._state.reached() as client:
            return bool(client.eval(script, 1, key_of("learner"), self._me, _LEASE_SECONDS))

    def send(self, lines: Sequence[Json]) -> None:
        with self._state.reached() as client, client.pipeline() as batch:
            for line in lines:
                batch.xadd(key_of("lines"), {"line": json.dumps(line, default=str)}, maxlen=_MOST_LINES)
            batch.execute()

    def receive(self, seconds: float) -> list[Json]:
        with self._state.reached() as client:
            entries = client.xrange(key_of("lines"), count=_BATCH)
        self._received = [name for name, _ in entries]
        if not entries:
            time.sleep(seconds)
        return [json.loads(fields[b"line"]) for _, fields in entries]

    def acknowledge(self) -> None:
        if self._received:
            with self._state.reached() as client:
                client.xdel(key_of("lines"), *self._received)
            self._received = []

    def publish(self, notice: Notice, share: float) -> None:
        with self._state.reached() as client:
            if client.hget(key_of("notice"), "time") != notice.time.encode():
                client.hset(key_of("notice"), mapping={"time": notice.time, "notice": json.dumps(vars(notice))})
            client.set(key_of("share"), share, ex=_LEASE_SECONDS)  # with no learner, no prompt is sent

    def notice(self) -> Notice | None:
        with self._state.reached() as client:
            stamp = client.hget(key_of("notice"), "time")
            if stamp and (self._notice is None or stamp.decode() != self._notice.time):
                self._notice = Notice(**json.loads(client.hget(key_of("notice"), "notice")))
        return self._notice

    def share(self) -> float:
        with suppress(StateDown), self._state.reached() as client:
            return float(client.get(key_of("share")) or 0)
        return 0.0

    def lot_of(self, keys: Sequence[bytes]) -> Lot | None:
        found: Any = None
        with suppress(StateDown):
            found = keys and self._state.first_of("lot", keys)
        return Lot(*json.loads(found)) if found else super().lot_of(keys)

    def keep_lot(self, key: bytes, lot: Lot) -> None:
        super().keep_lot(key, lot)
        with suppress(StateDown):
            self._state.put("lot", {key: json.dumps(lot).encode()}, _LOT_SECONDS)
