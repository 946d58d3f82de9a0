"""Does the certificate hold, and can it be had? Seeded simulations of `sweep --max-error 0.1 --delta 0.1`.

    python -m benchmarks.routing.certificate [--simulations 1000]

Each simulation draws a run of 1,000 rows from a made-up population and goes through the whole procedure: split, fit
the profile, order the candidates, test them. A violation is a certified policy whose error on the population is
above 0.1.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.populations import DELTA, MAX_ERROR, WORLDS, population, simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulations", type=int, default=1000)
    parser.add_argument("--population", type=int, default=20_000, help="its rows; at least 1,000")
    given = parser.parse_args()
    count = given.simulations
    allowed = DELTA + 3 * np.sqrt(DELTA * (1 - DELTA) / count)
    print(f"{count:,} simulations each. Delta and three standard errors: {allowed:.3f}\n")
    print("| World | Certified | Violations | Answered, when certified |\n|---|---|---|---|")
    for world in WORLDS:
        with tempfile.TemporaryDirectory() as folder:
            everyone = population(world, Path(folder), given.population)
        found = np.array([result for seed in range(count) if (result := simulate(everyone, seed))]).reshape(-1, 2)
        coverage = f"{found[:, 1].mean():.3f}" if len(found) else "-"
        violations = (found[:, 0] > MAX_ERROR).sum()
        print(f"| {world} | {len(found) / count:.3f} | {violations / count:.3f} | {coverage} |", flush=True)


if __name__ == "__main__":
    main()
