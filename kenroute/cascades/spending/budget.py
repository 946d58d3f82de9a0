"""Spend caps for a request and for a calendar period. Amounts are in the policy's cost unit."""

import asyncio
import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from kenroute.calls import Call
from kenroute.cascades.spending.ledger import Books, Ledger
from kenroute.concurrency import running_loop
from kenroute.errors import BudgetError, InputError, KenrouteError
from kenroute.models.backend import Cap

T = TypeVar("T")
Period = Literal["hour", "day", "month"]
Windows = frozenset[str]  # the names of the running hour, day and month, in UTC

_NAMES = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_ALWAYS = "always"  # the one window of a cap without a period
_SLACK = 1 + 1e-9  # so that 0.1 + 0.2 fits a cap of 0.3
_PATIENCE = {False: 30, True: 600}  # seconds to wait while nothing frees up, for a caller and for a row of a batch
_ABANDONED = 900  # seconds of silence after which a process's reservations are taken as spent
_log = logging.getLogger(__name__)


class Hold(NamedTuple):
    """A reservation, as the ledger has it."""

    amount: float
    windows: Windows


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


class OverRequestCap(BudgetError):
    """This call is too dear for the budget that its own is within. Another may fit."""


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
    def is_capped(self) -> bool:
        return self.cap is not None

    @property
    def cap(self) -> Cap | None:
        outer = self.within.cap if self.within else None
        if self.per_period is not None or outer == "period":
            return "period"
        return outer if self.per_request is None else "request"

    def open(self) -> "Account":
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

    def _add(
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
        if spent + amount <= self.per_period * _SLACK:
            self._granted = time.monotonic()
        elif max(spent - reserved, 0) + amount <= self.per_period * _SLACK:
            raise Reserved(
                f"the call may cost {amount:.3g} {self.unit}, and what is left of {self._cap_name} "
                f"is reserved for calls under way; try again, or {self._how_to_raise}",
                retryable=True,
                retry_after=1,
            )
        else:
            raise self._refusal(amount, self.per_period - spent + reserved, self.per_period, now)

    async def _reserve_in_turn(self, want: Want, call: Call) -> Hold:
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
        writing = self._in_order(partial(self._add, want.most, want.most, want=want))

        def give_back() -> None:
            if not writing.cancelled() and not writing.exception():
                hold = writing.result()
                self._add(-hold.amount, -hold.amount, hold.windows)

        try:
            return writing.result() if writing.done() else await asyncio.wrap_future(writing)
        except asyncio.CancelledError:
            self._in_order(give_back)
            raise

    def _in_order(self, work: Callable[[], T]) -> "Future[T]":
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
        if self.period is None or amount > cap * _SLACK:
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


class _Open(NamedTuple):
    """A reservation, and the same in the budget that this one is within."""

    amount: float
    hold: Hold
    outer: "Account | None"


class Account:
    """One request's spending. A reservation counts in full until it is settled, so a crash cannot hide a paid call."""

    def __init__(self, budget: Budget, too_dear: type[BudgetError] = BudgetError) -> None:
        self.total = 0.0  # spent and reserved
        self._budget, self._too_dear = budget, too_dear
        self._lock = threading.Lock()
        self._open: list[_Open] = []
        self._paid: set[str] = set()  # units of work
        self._writing: Future[None] | None = None
        self._outer: Account | None = None  # the latest that was written to

    @property
    def cap(self) -> Cap | None:
        return self._budget.cap

    @property
    def room(self) -> float:
        """What the cap for a request leaves for one more call."""
        cap, within = self._budget.per_request, self._budget.within
        own = math.inf if cap is None else max(cap - self.total, 0.0)
        return min(own, within.open().room) if within else own

    def reserve(self, amount: float) -> None:
        """Set aside the most that a call can cost, or raise BudgetError. Free work is never refused."""
        with self._counted(amount) as outer:
            if outer:
                outer.reserve(amount)
            self._open.append(_Open(amount, self._budget._add(amount, amount), outer))

    async def reserve_in_turn(self, amount: float | Want, call: Call) -> float:
        """`reserve`, but it waits where other calls' reservations are all that is in the way. Returns the amount."""
        want = amount.within(self.room) if isinstance(amount, Want) else Want(amount, amount, amount)
        with self._counted(want.most) as outer:
            fitting = want.within(await outer.reserve_in_turn(want, call)) if outer else want
            hold = await self._budget._reserve_in_turn(fitting, call)
        with self._lock:
            self.total += hold.amount - want.most
            self._open.append(_Open(hold.amount, hold, outer))
        return hold.amount

    async def written(self) -> None:
        """Wait until the ledger holds all that was settled."""
        if self._writing and not self._writing.done():
            await asyncio.shield(asyncio.wrap_future(self._writing))
        if self._outer:
            await self._outer.written()

    @contextmanager
    def _counted(self, amount: float) -> Iterator["Account | None"]:
        """Against the request's cap, unless the block fails. Gives the call's account in the outer budget."""
        _check(amount)
        cap, within = self._budget.per_request, self._budget.within
        with self._lock:
            if cap is not None and amount > 0 and self.total + amount > cap * _SLACK:
                raise self._too_dear(
                    f"the call may cost {amount:.3g} {self._budget.unit}, and {max(cap - self.total, 0):.3g} of this "
                    f"request's {cap:g} is left; send less or raise limits.max_cost_per_request"
                )
            self.total += amount
        outer = Account(within, OverRequestCap) if within else None
        try:
            yield outer
        except BaseException:
            with self._lock:
                self.total -= amount
            self._settle_outer(outer, 0.0)
            raise

    def settle(self, reserved: float, spent: float) -> None:
        """Replace a reservation with what the call cost."""
        _check(spent)
        with self._lock:
            entry = next((entry for entry in self._open if math.isclose(entry.amount, reserved)), None)
            if entry is None:
                raise InputError(f"{reserved!r} was not reserved on this account")
            self._open.remove(entry)
            self.total += spent - reserved
            self._record(spent - entry.hold.amount, -entry.hold.amount, entry.hold.windows)
        self._settle_outer(entry.outer, spent)

    def _settle_outer(self, outer: "Account | None", spent: float) -> None:
        if outer:
            outer.settle_all([entry.amount for entry in outer._open], spent)
            self._outer = outer

    def settle_all(self, reserved: list[float], spent: float) -> None:
        """Replace these reservations, if there are any, with what their work cost. Empties the list."""
        while reserved:
            self.settle(reserved.pop(), spent)
            spent = 0.0
        if spent:
            self.charge(spent)

    def pay(self, work: Mapping[str, float], reserved: list[float] | None = None) -> None:
        """Settle for finished work. Each unit is paid for once, however many steps rest on it."""
        self.settle_all(reserved or [], sum(cost for unit, cost in work.items() if unit not in self._paid))
        self._paid.update(work)

    def charge(self, amount: float) -> None:
        """Count work that is already done. It is never refused, and leaves less for later calls."""
        _check(amount)
        with self._lock:
            self.total += amount
            self._record(amount, 0.0, None)
        if self._budget.within:
            self._settle_outer(self._budget.within.open(), amount)

    def _record(self, amount: float, opened: float, reserved_in: Windows | None) -> None:
        def write() -> None:
            try:
                self._budget._add(amount, opened, reserved_in)
            except KenrouteError as error:
                # The answer is paid for, so it is kept. While the ledger is broken, `reserve` refuses further calls.
                _log.warning("the spend ledger missed a change of %.3g: %s", amount, error)

        if self._budget.per_period is not None and (amount or opened):
            self._writing = self._budget._in_order(write)


def _check(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise InputError(f"a cost is a finite number, at least 0, not {amount!r}")


def _now() -> datetime:
    return datetime.now(UTC)
