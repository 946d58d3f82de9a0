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
from typing import Literal, TypeVar

from kenroute.calls import Call
from kenroute.cascades.spending.account import SLACK, Account, Hold, Want, Windows
from kenroute.cascades.spending.account import OverRequestCap as OverRequestCap
from kenroute.cascades.spending.ledger import Books, Ledger
from kenroute.concurrency import running_loop
from kenroute.errors import BudgetError, KenrouteError
from kenroute.models.backend import Cap

T = TypeVar("T")
Period = Literal["hour", "day", "month"]

_NAMES = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_ALWAYS = "always"  # the one window of a cap without a period
_PATIENCE = {False: 30, True: 600}  # seconds to wait while nothing frees up, for a caller and for a row of a batch
_ABANDONED = 900  # seconds of silence after which a process's reservations are taken as spent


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
        ledger: Path | None = None,
        unit: str = "usd",
        within: "Budget | None" = None,
    ) -> None:
        self.per_request, self.per_period, self.period, self.unit = per_request, per_period, period, unit
        self.ledger, self.within = ledger, within
        self._lock = threading.Lock()
        self._books, self._id = Ledger(ledger, unit), uuid.uuid4().hex[:8]
        self._granted = 0.0  # when the latest reservation was
        # Both by process, since a fork keeps neither threads nor loops.
        self._writers: dict[int, ThreadPoolExecutor] = {}
        self._queues: dict[int, asyncio.Lock] = {}

    @property
    def cap(self) -> Cap | None:
        outer = self.within.cap if self.within else None
        if self.per_period is not None or outer == "period":
            return "period"
        return outer if self.per_request is None else "request"

    def open(self) -> Account:
        """The account of one request."""
        return Account(self)

    def spent(self) -> float:
        """What the current period has used, open reservations included. Counted only under a period cap."""
        with self._lock:
            return self._books.read().spent.get(self._window(_now()), 0.0)

    def _window(self, now: datetime) -> str:
        return now.strftime(_NAMES[self.period]) if self.period else _ALWAYS

    @property
    def _cap_name(self) -> str:
        return f"this {self.period}'s {self.per_period:g}" if self.period else f"the budget of {self.per_period:g}"

    @property
    def _how_to_raise(self) -> str:
        return "raise limits.max_cost_per_period" if self.period else "raise the budget"

    def add(
        self, amount: float, opened: float = 0.0, reserved_in: Windows | None = None, want: Want | None = None
    ) -> Hold:
        """Count `amount`, and a change of `opened` in what is reserved.

        A new reservation must fit the cap, and with `want` its size depends on what is left. A refund goes
        only to those periods of its reservation that are still running.
        """
        if self.per_period is None or amount == opened == 0:
            return Hold(amount, frozenset())
        with self._lock, self._books.other_processes_waiting():
            now, books = _now(), self._books.read()
            # All three periods are counted, so that editing `period` forgets nothing.
            windows = frozenset([self._window(now), *map(now.strftime, _NAMES.values())])
            spent = {window: books.spent.get(window, 0.0) for window in sorted(windows)}
            held = {who: entry for who, entry in books.open.items() if now.timestamp() - entry[1] < _ABANDONED}
            if opened > 0:
                used, reserved = spent[self._window(now)], sum(entry[0] for entry in held.values())
                if want:
                    amount = opened = want.share(self.per_period - used, self.per_period - max(used - reserved, 0))
                self._admit(amount, used, reserved, now)
            for window in spent:
                if amount > 0 or window in (reserved_in or ()):
                    spent[window] = max(spent[window] + amount, 0.0)
            me = f"{self._id}-{os.getpid()}"
            if (mine := held.pop(me, (0.0, 0.0))[0] + opened) > 1e-12:
                held[me] = mine, now.timestamp()
            # Later periods are kept in case this machine's clock has stepped back.
            hour = now.strftime(_NAMES["hour"])
            later = {name: total for name, total in books.spent.items() if name > hour}
            self._books.write(Books(later | spent, held))
            return Hold(amount, windows)

    def _admit(self, amount: float, spent: float, reserved: float, now: datetime) -> None:
        assert self.per_period is not None
        if spent + amount <= self.per_period * SLACK:
            self._granted = time.monotonic()
        elif max(spent - reserved, 0) + amount <= self.per_period * SLACK:
            raise Reserved(
                f"the call may cost {amount:.3g} {self.unit}, and what is left of {self._cap_name} "
                f"is reserved for calls under way; try again, or {self._how_to_raise}",
                retryable=True,
                retry_after=1,
            )
        else:
            raise self._refusal(amount, self.per_period - spent + reserved, self.per_period, now)

    async def reserve_in_turn(self, want: Want, call: Call) -> Hold:
        """Waits, in order of arrival, for money that is only reserved. In the end it makes do with less."""
        if self.per_period is None or want.most == 0:
            return Hold(want.most, frozenset())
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
        writing = self.in_order(partial(self.add, want.most, want.most, want=want))

        def give_back() -> None:
            if not writing.cancelled() and not writing.exception():
                hold = writing.result()
                self.add(-hold.amount, -hold.amount, hold.windows)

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

    def _refusal(self, amount: float, left: float, cap: float, now: datetime) -> BudgetError:
        problem = f"the call may cost {amount:.3g} {self.unit}, and {max(left, 0):.3g} of {self._cap_name} is left"
        if self.period is None or amount > cap * SLACK:
            return BudgetError(f"{problem}; {self._how_to_raise}")
        start = now.replace(minute=0, second=0, microsecond=0)
        ends = {
            "hour": start + timedelta(hours=1),
            "day": start.replace(hour=0) + timedelta(days=1),
            "month": (start.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1),
        }
        return BudgetError(
            f"{problem}; wait for the next {self.period} or {self._how_to_raise}",
            retryable=True,
            retry_after=(ends[self.period] - now).total_seconds(),
        )


def _now() -> datetime:
    return datetime.now(UTC)
