"""Which routes of a run gave the same final answer. Each is worked out on first use, since most never are."""

from collections.abc import Sequence

import numpy as np

from kenroute.evaluation.runs.run import Run, RunRow
from kenroute.grading.final import Final, final_answer, same_answer


class Agreements:
    def __init__(self, run: Run, rows: Sequence[RunRow]) -> None:
        self._run, self._rows = run, rows
        self._finals: dict[str, list[Final | None]] = {}
        self._pairs: dict[frozenset[str], np.ndarray] = {}

    def between(self, route: str, other: str) -> np.ndarray:
        """By row: 1 or 0, and NaN where the run lacks either one's text."""
        pair = frozenset((route, other))
        if pair not in self._pairs:
            both = zip(self._of(route), self._of(other), strict=True)
            self._pairs[pair] = np.array([same_answer(a, b) if a and b else np.nan for a, b in both], float)
        return self._pairs[pair]

    def _of(self, route: str) -> list[Final | None]:
        if route not in self._finals:
            drafts = (self._run.draft(row, route) if row.has_text(route) else None for row in self._rows)
            self._finals[route] = [
                final_answer(draft.text, draft.tool_calls, row.question) if draft and not draft.error else None
                for row, draft in zip(self._rows, drafts, strict=True)
            ]
        return self._finals[route]
