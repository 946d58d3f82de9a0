"""The candidates that the rows so far rule out, so that no more of their answers are bought."""

from collections.abc import Sequence

import numpy as np

from kenroute.evaluation.fitting.statistics import standard_error
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run

_FEWEST = 40  # conversations
_FEWEST_ROWS = 5  # of one application
_MOSTLY_WORSE = 0.4  # of the rows that the baseline gets right


def hopeless(baseline: str | None, run: Run, candidates: Sequence[str]) -> dict[str, str]:
    """By route, the reason. A model that suits even one application stays."""
    rows = [row for row in run.rows if all(run.grade(row, one.name) is not None for one in run.policy.all_routes)]
    if len(rows) < _FEWEST:
        return {}
    table = tabulate(run, rows)
    if len(np.unique(table.groups)) < _FEWEST:
        return {}
    base = table.reference or (baseline if baseline and baseline in table.routes else table.best)
    reasons = {name: _why(table, name, base) for name in candidates if name in table.routes and name != base}
    return {name: f"on {len(table):,} rows it {why}" for name, why in reasons.items() if why}


def _why(table: Table, name: str, baseline: str) -> str | None:
    own, base = table.routes[name], table.routes[baseline]
    parts = [rows for rows in table.by_application.values() if rows.sum() >= _FEWEST_ROWS]

    def at_most(values: np.ndarray, rows: np.ndarray) -> float:
        return float(values[rows].mean() + 2 * standard_error(values[rows], table.groups[rows])) if rows.any() else 1.0

    def is_outdone_by(other: str) -> bool:
        behind = own.score - table.routes[other].score
        is_behind = at_most(behind, own.graded) < 0 and all(behind[rows].mean() <= 0 for rows in parts)
        return is_behind and table.routes[other].mean_cost < own.mean_cost

    if parts and all(at_most(own.correct, rows & base.correct) < _MOSTLY_WORSE for rows in parts):
        return f"was mostly worse than {baseline}"
    if (own.cost >= base.cost).mean() > 0.9 and own.score.mean() <= base.score.mean():
        return f"was neither cheaper nor better than {baseline}"
    # One better buy leaves it a use as that one's second opinion.
    if len(better := [other for other in table.routes if other not in (name, baseline) and is_outdone_by(other)]) > 1:
        return f"was dearer and worse than both {better[0]} and {better[1]}"
    return None
