"""One request's spending, in the policy's cost unit."""

import asyncio
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from kenroute.calls import Call
from kenroute.errors import BudgetError, InputError, KenrouteError
from kenroute.models.backend import Cap

if TYPE_CHECKING:
    from kenroute.cascades.spending.budget import Budget

Windows = frozenset[str]  # the names of the running hour, day and month, in UTC
SLACK = 1 + 1e-9  # so that 0.1 + 0.2 fits a cap of 0.3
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


class _Open(NamedTuple):
    """A reservation, and the same in the budget that this one is within."""

    amount: float
    hold: Hold
    outer: "Account | None"


class Account:
    """One request's spending. A reservation counts in full until it is settled, so a crash cannot hide a paid call."""

    def __init__(self, budget: "Budget", too_dear: type[BudgetError] = BudgetError) -> None:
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
            self._open.append(_Open(amount, self._budget.add(amount, amount), outer))

    async def reserve_in_turn(self, amount: float | Want, call: Call) -> float:
        """`reserve`, but it waits where other calls' reservations are all that is in the way. Returns the amount."""
        want = amount.within(self.room) if isinstance(amount, Want) else Want(amount, amount, amount)
        with self._counted(want.most) as outer:
            fitting = want.within(await outer.reserve_in_turn(want, call)) if outer else want
            hold = await self._budget.reserve_in_turn(fitting, call)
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
            if cap is not None and amount > 0 and self.total + amount > cap * SLACK:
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
                self._budget.add(amount, opened, reserved_in)
            except KenrouteError as error:
                # The answer is paid for, so it is kept. While the ledger is broken, `reserve` refuses further calls.
                _log.warning("the spend ledger missed a change of %.3g: %s", amount, error)

        if self._budget.per_period is not None and (amount or opened):
            self._writing = self._budget.in_order(write)


def _check(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise InputError(f"a cost is a finite number, at least 0, not {amount!r}")
