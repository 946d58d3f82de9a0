"""Made-up populations whose true error is known, and the whole certifying procedure on a sample of one."""

from pathlib import Path

import numpy as np

from benchmarks.support.synthetic import write_run
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.certifying import certified
from kenroute.evaluation.search.targets import Target, Unmet
from kenroute.signals.signal import Key

MAX_ERROR = DELTA = 0.1
ROWS = 1000
# The chance of a wrong answer, by the rank of the answer's score from 0 to 1.
WORLDS = {
    "Error rises smoothly from 0 to 0.5": lambda rank: 0.5 * (1 - rank),
    "Every policy errs on about 0.11": lambda rank: np.full_like(rank, 0.11),
    "500 of the rows err on 0.05, the rest on 0.6": lambda rank: np.where(rank >= 0.5, MAX_ERROR / 2, 0.6),
}
_CHECK = {"answer_confidence": {"at_least": 0.5}}
_POLICY = {"models": {"m": {"hf": "made-up/m"}}, "routes": [{"name": "direct", "model": "m", "verify": _CHECK}]}


def population(world: str, folder: Path, size: int) -> Table:
    rng = np.random.default_rng(0)
    rank = (np.arange(size) + 0.5) / size
    # Wrong answers are spread evenly, so that the population's error is the world's at every threshold.
    right = np.diff(np.floor(np.r_[0, WORLDS[world](rank).cumsum()])) == 0
    signals = {Key("mean_logprob", "direct"): (rank - 1, {}), Key("glu", "direct"): (-rng.random(size), {})}
    work = {"direct": {"answer:direct": np.ones(size)}}
    questions = [f"Question {n}?" for n in range(size)]
    return tabulate(Run.open(write_run(folder, _POLICY, questions, signals, work, {"direct": right})))


def simulate(everyone: Table, seed: int) -> tuple[float, float] | None:
    """The certified policy's error and coverage on the population, or None if nothing was certified."""
    drawn = np.zeros(len(everyone), bool)
    drawn[np.random.default_rng(seed).choice(len(everyone), ROWS, replace=False)] = True
    try:
        policy, picker, _ = certified(
            everyone.take(drawn), None, Target(max_error=MAX_ERROR, delta=DELTA, keep_routes=True), []
        )
    except Unmet:
        return None
    outcomes = picker.simulate([policy], everyone)[0].outcomes()
    answered = outcomes.route >= 0
    return 1 - outcomes.correct[answered].mean(), answered.mean()
