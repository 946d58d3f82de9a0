"""What has been spent, in a file that several processes share."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from kenroute.errors import BudgetError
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
        self._path, self._unit, self._books = path, unit, Books()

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
        path = self._path
        if path is None:
            return self._books
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise BudgetError(f"{path} has format version {stored['version']}; upgrade kenroute to read it")
            if stored["unit"] != self._unit:
                raise BudgetError(f"{path} counts {stored['unit']}, not {self._unit}; name another limits.ledger")
            spent = {window: float(total) for window, total in stored["spent"].items()}
            if not all(0 <= total < math.inf for total in spent.values()):
                raise ValueError
            return Books(spent, {who: (float(held), float(at)) for who, (held, at) in stored.get("open", {}).items()})
        except FileNotFoundError:
            return Books()
        except OSError as error:
            raise BudgetError(f"cannot read {path}: {error.strerror}. Check limits.ledger") from error
        except (ValueError, TypeError, KeyError, AttributeError):
            raise BudgetError(f"{path} is not a spend ledger; restore it, or delete it to start at 0") from None

    def write(self, books: Books) -> None:
        if self._path is None:
            self._books = books
            return
        stored = {"version": FORMAT_VERSION, "unit": self._unit, "spent": books.spent}
        write_text(self._path, json.dumps(stored | {"open": books.open} if books.open else stored) + "\n", PUBLIC)
