"""Spend caps for a request and for a calendar period. Amounts are in the policy's cost unit."""

import asyncio
import math
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

from kenroute.calls import Call
from kenroute.cascades.spending.ledger import Books, Ledger, SharedLedger
from kenroute.concurrency import running_loop
from kenroute.errors import BudgetError, KenrouteError
from kenroute.models.backend import Cap
from kenroute.policies.schema import Policy
from kenroute.sharing import SharedState

T = TypeVar("T")
Period = Literal["hour", "day", "month"]
Windows = frozenset[str]  # the names of the running hour, day and month, in UTC

SLACK = 1 + 1e-9  # so that 0.1 + 0.2 fits a cap of 0.3
_NAMES = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_ALWAYS = "always"  # the one window of a cap without a period
_PATIENCE = {False: 30, True: 600}  # seconds to wait while nothing frees up, for a caller and for a row of a batch
_ABANDONED = 900  # seconds of silence after which a process's reservations are taken as spent


class Hold(NamedTuple):
    """An amount, as one budget has counted it."""

    amount: float = 0.0
    windows: Windows = frozenset()


NO_HOLD = Hold()


class Want(NamedTuple):
    """What a call asks for. It can do with less than `most` if it is sent a lower token limit."""

    least: float
    enough: float  # less than this is taken only where waiting would bring no more
    most: float

    def within(self, left: float) -> "Want":
        left = max(left, self.least)
        return Want(self.least, min(self.enough, left), min(self.most, left))

    def share(self, free: float, unspent: float) -> float:
        """A call that cannot have all that it asks for leaves half of what is free to others."""
        if self.most <= free:
            return self.most
        return min(self.most, max(self.least, min(self.enough, unspent), free / 2))


class Reserved(BudgetError):
    """The money is set aside for calls under way, which will give most of it back."""


class Budget:
    """Shared by threads, and by processes that name the same `ledger`. Without one, the count lives in memory.

    With `period=None`, `per_period` is a total that never starts again. Each call must also fit `within`,
    as a request of its own, and is counted there too.
    """

    def __init__(
        self,
        per_request: float | None = None,
        per_period: float | None = None,
        period: Period | None = "day",
        ledger: Path | Ledger | None = None,
        unit: str = "usd",
        within: "Budget | None" = None,
        on_spent: Callable[[float], None] | None = None,
    ) -> None:
        self.per_request, self.per_period, self.period, self.unit = per_request, per_period, period, unit
        self.ledger, self.within, self.on_spent = ledger, within, on_spent
        self._lock = threading.Lock()
        self._books = ledger if isinstance(ledger, Ledger) else Ledger(ledger, unit)
        self._id = uuid.uuid4().hex[:8]
        self._granted = 0.0  # when the latest reservation was
        # Both by process, since a fork keeps neither threads nor loops.
        self._writers: dict[int, ThreadPoolExecutor] = {}
        self._queues: dict[int, asyncio.Lock] = {}

    @classmethod
    def of(cls, policy: Policy, state: SharedState | None = None) -> Self:
        """With `state`, the spend is kept there."""
        limits, unit = policy.limits, policy.cost_unit
        ledger = SharedLedger(state, "cap", limits.ledger, unit) if state else limits.ledger
        return cls(limits.max_cost_per_request, limits.max_cost_per_period, limits.period, ledger, unit)

    @property
    def cap(self) -> Cap | None:
        outer = self.within.cap if self.within else None
        if self.per_period is not None or outer == "period":
            return "period"
        return outer if self.per_request is None else "request"

    def spent(self) -> float:
        """What the current period has used, open reservations included. Counted only under a period cap."""
        with self._lock:
            return self._books.read().spent.get(self._window(_now()), 0.0)

    def _window(self, now: datetime) -> str:
        return now.strftime(_NAMES[self.period]) if self.period else _ALWAYS

    def count(self, amount: float | Want, replacing: Hold = NO_HOLD) -> Hold:
        """Reserve what a call wants, as far as it fits the cap. Or count an amount, in place of its reservation.

        A refund goes only to those periods of the reservation that are still running.
        """
        want, opened = None, -replacing.amount
        if isinstance(amount, Want):
            want, amount = amount, amount.most
        if self.per_period is None or amount == opened == 0:
            return Hold(amount)
        with self._lock, self._books.other_processes_waiting():
            now, books = _now(), self._books.read()
            # All three periods are counted, so that editing `period` forgets nothing.
            windows = frozenset([self._window(now), *map(now.strftime, _NAMES.values())])
            spent = {window: books.spent.get(window, 0.0) for window in sorted(windows)}
            held = {who: entry for who, entry in books.open.items() if now.timestamp() - entry[1] < _ABANDONED}
            if want:
                used, reserved = spent[self._window(now)], sum(entry[0] for entry in held.values())
                amount = opened = want.share(self.per_period - used, self.per_period - max(used - reserved, 0))
                self._admit(amount, used, reserved, now)
            for window in spent:
                if amount > replacing.amount or window in replacing.windows:
                    spent[window] = max(spent[window] + (amount - replacing.amount), 0.0)
            me = f"{self._id}-{os.getpid()}"
            mine = held.pop(me, (0.0, 0.0))[0] + opened
            if mine > 1e-12:
                held[me] = mine, now.timestamp()
            # Later periods are kept in case this machine's clock has stepped back.
            hour = now.strftime(_NAMES["hour"])
            later = {name: total for name, total in books.spent.items() if name > hour}
            self._books.write(Books(later | spent, held))
            return Hold(amount, windows)

    def _admit(self, amount: float, spent: float, reserved: float, now: datetime) -> None:
        cap, period = self.per_period, self.period
        assert cap is not None
        if spent + amount <= cap * SLACK:
            self._granted = time.monotonic()
            return
        cost = f"the call may cost {amount:.3g} {self.unit}"
        name, fix = f"the budget of {cap:g}", "raise the budget"
        if period:
            name, fix = f"this {period}'s {cap:g}", "raise limits.max_cost_per_period"
        if max(spent - reserved, 0) + amount <= cap * SLACK:
            message = f"{cost}, and what is left of {name} is reserved for calls under way; try again, or {fix}"
            raise Reserved(message, retryable=True, retry_after=1)
        problem = f"{cost}, and {max(cap - spent + reserved, 0):.3g} of {name} is left"
        if period is None or amount > cap * SLACK:
            raise BudgetError(f"{problem}; {fix}")
        message = f"{problem}; wait for the next {period} or {fix}"
        raise BudgetError(message, retryable=True, retry_after=_seconds_left(period, now))

    async def reserve_in_turn(self, want: Want, call: Call) -> Hold:
        """Waits, in order of arrival, for money that is only reserved. In the end it makes do with less."""
        if self.per_period is None or want.most == 0:
            return Hold(want.most)
        queue = self._queues.setdefault(os.getpid(), asyncio.Lock())
        arrived = time.monotonic()
        # Half of the time is kept for the call itself, or for another route.
        latest = math.inf if call.in_batch else arrived + call.remaining() / 2
        with call.queued():
            async with queue:
                while True:
                    try:
                        return await self._reserve_off_loop(want)
                    except Reserved:
                        if time.monotonic() > min(latest, max(arrived, self._granted) + _PATIENCE[call.in_batch]):
                            return await self._reserve_off_loop(want._replace(enough=want.least))
                    await asyncio.sleep(0.02)  # another process cannot wake this one

    async def _reserve_off_loop(self, want: Want) -> Hold:
        writing = self.in_order(partial(self.count, want))

        def give_back() -> None:
            if not writing.cancelled() and not writing.exception():
                self.count(0.0, writing.result())

        try:
            return writing.result() if writing.done() else await asyncio.wrap_future(writing)
        except asyncio.CancelledError:
            self.in_order(give_back)
            raise

    def in_order(self, work: Callable[[], T]) -> "Future[T]":
        """On the ledger's own thread, where an event loop would otherwise wait for the disk."""
        if self.ledger and running_loop():
            if os.getpid() not in self._writers:
                self._writers[os.getpid()] = ThreadPoolExecutor(1, "kenroute-ledger")
            return self._writers[os.getpid()].submit(work)
        done: Future[T] = Future()
        try:
            done.set_result(work())
        except KenrouteError as error:
            done.set_exception(error)
        return done


def _seconds_left(period: Period, now: datetime) -> float:
    start = now.replace(minute=0, second=0, microsecond=0)
    ends = {
        "hour": start + timedelta(hours=1),
        "day": start.replace(hour=0) + timedelta(days=1),
        "month": (start.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1),
    }
    return (ends[period] - now).total_seconds()


def _now() -> datetime:
    return datetime.now(UTC)
