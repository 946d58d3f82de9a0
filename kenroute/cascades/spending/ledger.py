"""What has been spent, in a file that processes share, or on a server that machines share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kenroute.errors import BudgetError
from kenroute.sharing import SharedState, StateDown, key_of
from kenroute.storage import PUBLIC, write_text

FORMAT_VERSION = 1
_LOCK_SECONDS = 10


@dataclass
class Books:
    spent: dict[str, float] = field(default_factory=dict)  # by the name of an hour, day or month
    # By process: how much of that is reserved for calls under way, and the Unix time when it last said so.
    open: dict[str, tuple[float, float]] = field(default_factory=dict)


class Ledger:
    """Without a path, the books are kept in memory."""

    def __init__(self, path: Path | None, unit: str) -> None:
        self._path, self._unit = path, unit
        self._text: str | None = None

    @contextmanager
    def other_processes_waiting(self) -> Iterator[None]:
        if self._path is None:
            yield
            return
        lock = FileLock(f"{self._path}.lock")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_SECONDS, poll_interval=0.005)
        except Timeout:
            raise BudgetError(f"another process is holding {self._path}; try again", retryable=True) from None
        except OSError as error:
            raise BudgetError(f"cannot write {self._path}: {error.strerror}. Set limits.ledger elsewhere") from error
        try:
            yield
        finally:
            lock.release()

    def read(self) -> Books:
        place, text = self._place(), self._load()
        if text is None:
            return Books()
        try:
            stored = json.loads(text)
            if stored["version"] > FORMAT_VERSION:
                raise BudgetError(f"{place} has format version {stored['version']}; upgrade kenroute to read it")
            if stored["unit"] != self._unit:
                raise BudgetError(f"{place} counts {stored['unit']}, not {self._unit}; name another limits.ledger")
            spent = {window: float(total) for window, total in stored["spent"].items()}
            if not all(0 <= total < math.inf for total in spent.values()):
                raise ValueError
            return Books(spent, {who: (float(held), float(at)) for who, (held, at) in stored.get("open", {}).items()})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise BudgetError(f"{place} is not a spend ledger; restore it, or delete it to start at 0") from None

    def write(self, books: Books) -> None:
        stored = {"version": FORMAT_VERSION, "unit": self._unit, "spent": books.spent}
        self._store(json.dumps(stored | {"open": books.open} if books.open else stored) + "\n")

    def _place(self) -> str:
        return str(self._path)

    def _load(self) -> str | bytes | None:
        if self._path is None:
            return self._text
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise BudgetError(f"cannot read {self._path}: {error.strerror}. Check limits.ledger") from error

    def _store(self, text: str) -> None:
        if self._path is None:
            self._text = text
        else:
            write_text(self._path, text, PUBLIC)


class SharedLedger(Ledger):
    """A server that holds none, since it is new or lost its data, gets the last that was seen here, or the file's."""

    def __init__(self, state: SharedState, name: str, path: Path | None, unit: str) -> None:
        super().__init__(path, unit)
        self._state, self._key = state, key_of("ledger", name.encode())
        self._seen: str | bytes | None = None

    @contextmanager
    def other_processes_waiting(self) -> Iterator[None]:
        with self._reached() as client:
            lock = client.lock(self._key + b":lock", _LOCK_SECONDS / 2, 0.002, blocking_timeout=_LOCK_SECONDS)
            if not lock.acquire():
                raise BudgetError(f"another replica is holding {self._place()}; try again", retryable=True)
        try:
            yield
        finally:
            with suppress(StateDown), self._state.reached():  # it lapses by itself
                lock.release()

    def _place(self) -> str:
        return f"the ledger at {self._state.place}"

    def _load(self) -> str | bytes | None:
        with self._reached() as client:
            self._seen = client.get(self._key) or self._seen or super()._load()
        return self._seen

    def _store(self, text: str) -> None:
        with self._reached() as client:
            client.set(self._key, text)
        self._seen = text

    @contextmanager
    def _reached(self) -> Iterator[Any]:
        try:
            with self._state.reached() as client:
                yield client
        except StateDown as error:
            message = f"{error}, and it keeps the spend cap. Paid calls wait until it is back"
            raise BudgetError(message, retryable=True, retry_after=error.retry_after) from None
