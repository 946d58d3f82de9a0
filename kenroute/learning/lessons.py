"""The sampled requests that `tune` reads, and when it is due to read them again."""

import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from kenroute.learning.books import Books
from kenroute.records import Json, without
from kenroute.router.operations.decision_log import DecisionLog

ROWS, TUNING = "rows.jsonl", "tuning"
MOST_BYTES = 500 * 10**6
MOST_CONVERSATIONS = 10_000
PLENTY = 2000  # conversations, past which a policy improves little
_FIRST = 150  # conversations; with fewer, no policy can be shown to hold
_KEPT_DAYS = 30  # a full folder starts again after this long
_REST = 120  # seconds between two tunings, unless the rows have grown by half
_LONGEST_REST = 3600  # it doubles with each tuning that fails or runs out of money


@dataclass
class Progress:
    """Plain fields, so that it is stored as JSON."""

    number: int = 1  # of the folder
    began: float = field(default_factory=time.time)
    conversations: int = 0
    ratings: int = 0
    tuned_on: int = 0  # of both
    tuned_at: float = 0.0
    failures: int = 0  # in a row
    is_promising: bool = False  # routing pays, but no policy has held yet


class Lessons:
    def __init__(self, folder: Path, books: Books) -> None:
        self._home, self._books = folder, books
        self.progress = Progress(**books.fact("lessons") or {})
        self._rows = DecisionLog(self.folder / ROWS)

    @property
    def folder(self) -> Path:
        return self._home / f"lessons-{self.progress.number}"

    @property
    def is_full(self) -> bool:
        size = (self.folder / ROWS).stat().st_size if (self.folder / ROWS).exists() else 0
        return self.progress.conversations >= MOST_CONVERSATIONS or size >= MOST_BYTES

    @property
    def wants_more(self) -> bool:
        wanted = 2 * PLENTY if self.progress.is_promising else PLENTY
        return self.progress.conversations < wanted and not self.is_full

    @property
    def is_stale(self) -> bool:
        return time.time() - self.progress.began > _KEPT_DAYS * 86_400 and self.is_full

    @property
    def is_due(self) -> bool:
        progress = self.progress
        count, rested = progress.conversations + progress.ratings, time.time() - progress.tuned_at
        if progress.conversations < _FIRST and not self.is_full:
            return False
        if progress.failures and rested > min(_REST * 2 ** (progress.failures - 2), _LONGEST_REST):
            return True
        if count >= 1.5 * progress.tuned_on or progress.tuned_on < PLENTY <= count:
            return count > progress.tuned_on
        return count >= 1.2 * progress.tuned_on and rested > _REST

    def add(self, line: Json, baseline: str) -> None:
        """Only the baseline's answer is kept for reuse. A cheaper one was served just where it had passed its check."""
        if self.is_full:
            return
        outcomes = {name: one for name, one in line.get("outcomes", {}).items() if name == baseline}
        row = without(line, ("outcomes", "audit", "steps", "signals", "warnings"))
        self._rows.write(row | ({"outcomes": outcomes} if outcomes else {}))
        self._books.keep_lesson(line["id"])
        self.progress.conversations += "share" in line and line["turn"] == 1

    def rate(self, line: Json, baseline: str) -> None:
        if "request" in line and not self._books.is_lesson(line["id"]):
            self.add(line["request"], baseline)
        if self._books.is_lesson(line["id"]) and not self.is_full:
            self._rows.write(without(line, ["request"]))
            self.progress.ratings += 1

    def tuned(self, count: int, *, is_unfinished: bool) -> None:
        progress = self.progress
        progress.tuned_on, progress.tuned_at, progress.is_promising = count, time.time(), False
        progress.failures = min(progress.failures + 1, 10) if is_unfinished else 0

    def start_again(self) -> None:
        self.progress = Progress(self.progress.number + 1)
        self._books.forget_lessons()
        self._rows = DecisionLog(self.folder / ROWS)

    def remove_earlier(self) -> None:
        """Only while no tuning reads them."""
        for number in range(max(self.progress.number - 10, 1), self.progress.number):
            shutil.rmtree(self._home / f"lessons-{number}", ignore_errors=True)

    def save(self) -> None:
        self._books.set_fact("lessons", vars(self.progress))
