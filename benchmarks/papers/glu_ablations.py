"""GLU's other forms, all from one reading of each recorded answer."""

from pathlib import Path

import numpy as np

from benchmarks.papers.leaderboard_studies import DIRECT
from benchmarks.support.reporting import kept
from kenroute.cascades.drafting import restore
from kenroute.cascades.live import read_together
from kenroute.cascades.ticket import Ticket
from kenroute.errors import KenrouteError
from kenroute.evaluation.runs.columns import Table
from kenroute.measures.workbench import Workbench
from kenroute.signals.evidence import AnswerGeometry
from kenroute.signals.methods.glu import GluOptions, glu, glu_terms
from kenroute.signals.signal import Key

OPTIONS = {
    "`layers: max`": GluOptions(layers="max"),
    "`length_normalised: false`": GluOptions(length_normalised=False),
    "`shrink_k: true`": GluOptions(shrink_k=True),
    "`local: aleatoric`": GluOptions(local="aleatoric"),
}


def forms(answer: AnswerGeometry) -> dict[str, float]:
    spread, local = glu_terms(answer, GluOptions())
    terms = {"R - S, additive with both terms against the answer": local - spread, "R alone": local}
    return terms | {"-S alone": -spread} | {name: glu(answer, options) for name, options in OPTIONS.items()}


def ablations(table: Table, bench: Workbench, count: int, work: Path) -> dict[str, np.ndarray]:
    """Each form on the table's first `count` rows, and NaN on the rest."""
    drafts = table.run.drafts[DIRECT]
    rows = {row.query: row for row in table.rows}

    def compute(some: list[dict]) -> list[dict[str, float]]:
        cases = [Ticket(rows[one["query"]].parsed(), bench=bench) for one in some]
        for one, case in zip(some, cases, strict=True):
            restore(case, DIRECT, drafts[one["query"]])
        read_together([Key("glu", DIRECT)], cases)
        answers = [case.measured[AnswerGeometry, DIRECT].evidence for case in cases]
        if error := next((answer for answer in answers if isinstance(answer, KenrouteError)), None):
            raise error
        return [forms(answer) for answer in answers]

    asked = [{"query": row.query} for row in table.rows[:count]]
    found = kept(work, [table.run.routes[DIRECT], list(OPTIONS)], asked, compute, 32)
    rest = [np.nan] * (len(table) - len(found))
    return {name: np.array([one[name] for one in found] + rest) for name in (found[0] if found else ())}
