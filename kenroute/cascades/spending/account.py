"""One request's spending, in the policy's cost unit."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from kenroute.calls import Call
from kenroute.cascades.spending.budget import NO_HOLD, SLACK, Budget, Hold, Want
from kenroute.errors import BudgetError, InputError, KenrouteError

_log = logging.getLogger(__name__)


class OverRequestCap(BudgetError):
    """This call is too dear for the budget that its own is within. Another may fit."""


class Reservation:
    def __init__(self, amount: float = 0.0) -> None:
        self.amount = amount
        self.holds: dict[Budget, Hold] = {}


class Account:
    """A reservation counts in full until it is settled, so a crash cannot hide a paid call.

    `total` is what the request has spent and reserved.
    """

    def __init__(self, budget: Budget, total: float = 0.0) -> None:
        self.budget, self.total = budget, total
        self._budgets = [budget]  # the outermost first
        while outer := self._budgets[0].within:
            self._budgets.insert(0, outer)
        self._settled, self._listeners = 0.0, [one.on_spent for one in self._budgets if one.on_spent]
        self._lock = threading.Lock()
        self._writing: dict[Budget, Future[None]] = {}

    @property
    def room(self) -> float:
        """What the caps for a request leave for one more call."""
        return min(map(self._room_in, self._budgets))

    def reserve(self, amount: float) -> Reservation:
        """Set aside the most that a call can cost, or raise BudgetError. Free work is never refused."""
        with self._reserving(amount) as reservation:
            for budget in self._budgets:
                reservation.holds[budget] = budget.count(Want(amount, amount, amount))
        return reservation

    async def reserve_in_turn(self, want: Want, call: Call) -> Reservation:
        """`reserve`, but it waits where other calls' reservations are all that is in the way."""
        want = want.within(self.room)
        with self._reserving(want.most) as reservation:
            for budget in self._budgets:
                hold = reservation.holds[budget] = await budget.reserve_in_turn(want, call)
                want = want.within(hold.amount)
        with self._lock:
            self.total += hold.amount - reservation.amount
        reservation.amount = hold.amount
        return reservation

    def settle(self, spent: float, reserved: list[Reservation] | None = None) -> None:
        """Count work that is done, in place of its reservations, whose list is emptied. It is never refused."""
        _check(spent)
        if spent and not reserved:
            reserved = [Reservation()]
        with self._lock:
            self._settled += spent
            for listener in self._listeners if spent else ():
                listener(spent)
            while reserved:
                reservation = reserved.pop()
                self.total += spent - reservation.amount
                for budget in self._budgets:
                    if budget.per_period is not None:
                        hold = reservation.holds.get(budget, NO_HOLD)
                        self._writing[budget] = budget.in_order(partial(_write, budget, spent, hold))
                spent = 0.0

    def tell(self, listener: Callable[[float], None]) -> None:
        """Of what has been paid, and of each bill that is still to come."""
        with self._lock:
            self._listeners.append(listener)
            if self._settled:
                listener(self._settled)

    async def written(self) -> None:
        """Wait until the ledger holds all that was settled."""
        for writing in list(self._writing.values()):
            if not writing.done():
                await asyncio.shield(asyncio.wrap_future(writing))

    def _room_in(self, budget: Budget) -> float:
        if budget.per_request is None:
            return math.inf
        used = self.total if budget is self.budget else 0.0  # in the outer one, each call is a request
        return max(budget.per_request - used, 0.0)

    @contextmanager
    def _reserving(self, amount: float) -> Iterator[Reservation]:
        """Counts against the request's cap, unless the block fails."""
        _check(amount)
        with self._lock:
            for budget in reversed(self._budgets):
                cap, room = budget.per_request, self._room_in(budget)
                if cap is not None and amount > room + cap * (SLACK - 1):
                    kind = BudgetError if budget is self.budget else OverRequestCap
                    raise kind(
                        f"the call may cost {amount:.3g} {budget.unit}, and {room:.3g} of this "
                        f"request's {cap:g} is left; send less or raise limits.max_cost_per_request"
                    )
            self.total += amount
        reservation = Reservation(amount)
        try:
            yield reservation
        except BaseException:
            self.settle(0.0, [reservation])
            raise


def _write(budget: Budget, spent: float, hold: Hold) -> None:
    try:
        budget.count(spent, hold)
    except KenrouteError as error:
        # The answer is paid for, so it is kept. While the ledger is broken, `reserve` refuses further calls.
        _log.warning("the spend ledger missed a change of %.3g: %s", spent - hold.amount, error)


def _check(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise InputError(f"a cost is a finite number, at least 0, not {amount!r}")
