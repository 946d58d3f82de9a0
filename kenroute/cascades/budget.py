"""Spend caps for a request and for a calendar period. Amounts are in the policy's cost unit."""

import json
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from kenroute.errors import BudgetError, InputError, KenrouteError
from kenroute.storage import write_text

Period = Literal["hour", "day", "month"]
Windows = dict[str, str]  # by period, the name of the current one, in UTC

FORMAT_VERSION = 1
_NAMES = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_SLACK = 1 + 1e-9  # so that 0.1 + 0.2 fits a cap of 0.3
_LOCK_SECONDS = 10
_log = logging.getLogger(__name__)


class Budget:
    """Shared by threads, and by processes that name the same `ledger`. Without one, the count lives in memory."""

    def __init__(
        self,
        per_request: float | None = None,
        per_period: float | None = None,
        period: Period = "day",
        ledger: Path | None = None,
        unit: str = "usd",
    ) -> None:
        self.per_request, self.per_period, self.period, self.unit = per_request, per_period, period, unit
        self.ledger = ledger
        self._lock = threading.Lock()
        # All three periods are counted, so that editing `period` forgets nothing.
        self._spent: dict[str, float] = {}

    def open(self) -> "Account":
        """The account of one request."""
        return Account(self)

    def spent(self) -> float:
        """What the current period has used, open reservations included. Counted only under a period cap."""
        with self._lock:
            return self._read().get(_now().strftime(_NAMES[self.period]), 0.0)

    def _add(self, amount: float, *, capped: bool = False, reserved_in: Windows | None = None) -> Windows:
        """Count `amount`. A refund goes only to those periods of its reservation that are still running."""
        if self.per_period is None or amount == 0:
            return {}
        with self._lock, self._other_processes_waiting():
            now = _now()
            windows = {period: now.strftime(name) for period, name in _NAMES.items()}
            stored = self._read()
            spent = {window: stored.get(window, 0.0) for window in windows.values()}
            if capped and spent[windows[self.period]] + amount > self.per_period * _SLACK:
                raise self._refusal(amount, self.per_period - spent[windows[self.period]], self.per_period, now)
            for window in spent:
                if amount > 0 or window in (reserved_in or {}).values():
                    spent[window] = max(spent[window] + amount, 0.0)
            # Later periods are kept in case this machine's clock has stepped back.
            self._write({name: total for name, total in stored.items() if name > windows["hour"]} | spent)
            return windows

    def _refusal(self, amount: float, left: float, cap: float, now: datetime) -> BudgetError:
        start = now.replace(minute=0, second=0, microsecond=0)
        ends = {
            "hour": start + timedelta(hours=1),
            "day": start.replace(hour=0) + timedelta(days=1),
            "month": (start.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1),
        }
        fits = amount <= cap * _SLACK
        fix = f"wait for the next {self.period}" if fits else "lower max_tokens"
        return BudgetError(
            f"the call may cost {amount:.3g} {self.unit}, and {max(left, 0):.3g} of this {self.period}'s {cap:g} "
            f"is left; {fix} or raise limits.max_cost_per_period",
            retryable=fits,
            retry_after=(ends[self.period] - now).total_seconds() if fits else None,
        )

    @contextmanager
    def _other_processes_waiting(self) -> Iterator[None]:
        if self.ledger is None:
            yield
            return
        lock = FileLock(f"{self.ledger}.lock")
        try:
            self.ledger.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_SECONDS, poll_interval=0.005)
        except Timeout:
            raise BudgetError(f"another process is holding {self.ledger}; try again", retryable=True) from None
        except OSError as error:
            raise BudgetError(f"cannot write {self.ledger}: {error.strerror}. Set limits.ledger elsewhere") from error
        try:
            yield
        finally:
            lock.release()

    def _read(self) -> dict[str, float]:
        if self.ledger is None:
            return self._spent
        try:
            stored = json.loads(self.ledger.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise BudgetError(f"{self.ledger} has format version {stored['version']}; upgrade kenroute to read it")
            if stored["unit"] != self.unit:
                raise BudgetError(f"{self.ledger} counts {stored['unit']}, not {self.unit}; name another limits.ledger")
            spent = {window: float(total) for window, total in stored["spent"].items()}
            if not all(0 <= total < math.inf for total in spent.values()):
                raise ValueError
            return spent
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise BudgetError(f"cannot read {self.ledger}: {error.strerror}. Check limits.ledger") from error
        except (ValueError, TypeError, KeyError, AttributeError):
            raise BudgetError(f"{self.ledger} is not a spend ledger; restore it, or delete it to start at 0") from None

    def _write(self, spent: dict[str, float]) -> None:
        if self.ledger is None:
            self._spent = spent
        else:
            write_text(self.ledger, json.dumps({"version": FORMAT_VERSION, "unit": self.unit, "spent": spent}) + "\n")


class Account:
    """One request's spending. A reservation counts in full until it is settled, so a crash cannot hide a paid call."""

    def __init__(self, budget: Budget) -> None:
        self.total = 0.0  # spent and reserved
        self._budget = budget
        self._lock = threading.Lock()
        self._open: list[tuple[float, Windows]] = []
        self._paid: set[str] = set()  # units of work

    def reserve(self, amount: float) -> None:
        """Set aside the most that a call can cost, or raise BudgetError. Free work is never refused."""
        _check(amount)
        cap = self._budget.per_request
        with self._lock:
            if cap is not None and amount > 0 and self.total + amount > cap * _SLACK:
                raise BudgetError(
                    f"the call may cost {amount:.3g} {self._budget.unit}, and {max(cap - self.total, 0):.3g} of this "
                    f"request's {cap:g} is left; lower max_tokens or raise limits.max_cost_per_request"
                )
            self._open.append((amount, self._budget._add(amount, capped=True)))
            self.total += amount

    def settle(self, reserved: float, spent: float) -> None:
        """Replace a reservation with what the call cost."""
        _check(spent)
        with self._lock:
            entry = next((entry for entry in self._open if math.isclose(entry[0], reserved)), None)
            if entry is None:
                raise InputError(f"{reserved!r} was not reserved on this account")
            self._open.remove(entry)
            self.total += spent - reserved
            self._record(spent - reserved, entry[1])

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
            self._record(amount, None)

    def _record(self, amount: float, reserved_in: Windows | None) -> None:
        try:
            self._budget._add(amount, reserved_in=reserved_in)
        except KenrouteError as error:
            # The answer is paid for, so it is kept. While the ledger is broken, `reserve` refuses further calls.
            _log.warning("the spend ledger missed a change of %.3g: %s", amount, error)


def _check(amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise InputError(f"a cost is a finite number, at least 0, not {amount!r}")


def _now() -> datetime:
    return datetime.now(UTC)
