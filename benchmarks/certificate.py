"""Does the certificate hold, and can it be had? Seeded simulations of `sweep --max-error 0.1 --delta 0.1`.

    python benchmarks/certificate.py [--simulations 1000]

Each simulation draws a run of 1,000 rows from a made-up population and goes through the whole procedure: split, fit
the profile, order the candidates, test them. A violation is a certified policy whose error on the population is
above 0.1.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from synthetic import write_run

from kenroute.cascades.plan import Plan
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.certifying import certified
from kenroute.evaluation.search.simulation import Simulation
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


def population(world: str, folder: Path, size: int = 20_000) -> Table:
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
        policy, picker, _ = certified(everyone.take(drawn), None, Target(max_error=MAX_ERROR), DELTA, True, [])
    except Unmet:
        return None
    outcomes = Simulation(Plan(policy, picker.profile), everyone, picker.predictions(everyone), {}).outcomes()
    answered = outcomes.route >= 0
    return 1 - outcomes.correct[answered].mean(), answered.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=1000)
    count = parser.parse_args().simulations
    allowed = DELTA + 3 * np.sqrt(DELTA * (1 - DELTA) / count)
    print(f"{count:,} simulations each. Delta and three standard errors: {allowed:.3f}\n")
    print("| World | Certified | Violations | Answered, when certified |\n|---|---|---|---|")
    for world in WORLDS:
        with tempfile.TemporaryDirectory() as folder:
            everyone = population(world, Path(folder))
        found = np.array([result for seed in range(count) if (result := simulate(everyone, seed))]).reshape(-1, 2)
        coverage = f"{found[:, 1].mean():.3f}" if len(found) else "-"
        violations = (found[:, 0] > MAX_ERROR).sum()
        print(f"| {world} | {len(found) / count:.3f} | {violations / count:.3f} | {coverage} |", flush=True)


if __name__ == "__main__":
    main()
