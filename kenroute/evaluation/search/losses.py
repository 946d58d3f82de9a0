"""Whether a candidate is as good as the baseline: on all rows, and for each application by itself."""

import numpy as np

from kenroute.evaluation.fitting.statistics import standard_error
from kenroute.evaluation.runs.columns import Table

# Agreement cannot show a win, so equal quality would mean always asking the reference.
AGREEMENT_LOSS = 0.03
_MOST_APPLICATIONS = 16
NOISE = 0.005  # the most that is given up as noise, where a standard error is no smaller
_DOUBT = 0.01  # how far below its bound a gain may lie, one standard error down
_Z = 1.28  # an application that loses nothing fails one time in ten
_SLACK = 1e-6  # sums are in float32


def usual_loss(table: Table) -> float:
    return AGREEMENT_LOSS if table.reference and not table.run.grading.counts_wins else 0.0


class Losses:
    """The parts are all rows, and then the largest applications."""

    def __init__(self, table: Table) -> None:
        apart = list(table.by_application.values())[:_MOST_APPLICATIONS]
        self._parts = np.column_stack([np.ones(len(table), bool), *(apart if len(apart) > 1 else ())])
        self._table, self._base = table, table.routes[table.large].score

    def amounts(self, route: str) -> np.ndarray:
        """[rows, 2 x parts]: what taking the route adds to the sums that `shortfall` reads."""
        score = self._table.routes[route].score
        differs = np.abs(score - self._base) - self._base  # an abstention differs where the baseline is right
        return np.hstack([score[:, None] * self._parts, differs[:, None] * self._parts])

    def shortfall(self, sums: np.ndarray, allowed: float) -> np.ndarray:
        """[candidates, 2 x parts] -> how far each is from losing no more than is allowed."""
        scores, differing = np.split(sums, 2, axis=1)
        base, rows, repeats = self._base @ self._parts, self._parts.sum(axis=0), self._design_effect()
        margin = (scores - base) / rows + allowed
        error = np.sqrt(repeats * np.maximum(differing + base, 0)) / rows
        noise = 0.0 if allowed else np.minimum(error[:, 0], NOISE)
        gaps = [-noise - margin[:, 0], error[:, 0] - _DOUBT - margin[:, 0], *(-margin - _Z * error).T[1:]]
        return np.where(np.array(gaps) > _SLACK, gaps, 0).sum(axis=0)

    def _design_effect(self) -> float:
        """How many rows of a conversation are worth one that stands alone."""
        gains = [route.score - self._base for route in self._table.routes.values()]
        together = sum(standard_error(gain, self._table.groups) ** 2 for gain in gains)
        alone = sum(gain.var() / len(gain) for gain in gains)
        return max(together / alone, 1.0) if alone else 1.0
