"""The error of the weighted estimate of semantic entropy, on toy samplers whose exact entropy is known.

python -m benchmarks.papers.convergence
"""

import argparse

import numpy as np

from benchmarks.support import toy
from benchmarks.support.reporting import markdown, mean
from kenroute.signals.evidence import Samples
from kenroute.signals.studied.semantic import SamplingOptions, estimate
from kenroute.signals.studied.steering import Draw, Meanings, Trajectory, sample

SAMPLERS = {
    "Autoregressive": (toy.autoregressive, toy.exact_autoregressive()),
    "Masked": (toy.masked(1), toy.exact_masked(1)),
}


def held_tilt(draw: Draw, count: int, seed: int) -> Samples:
    """Steered hard, and always away from the commonest meaning. The real sampler's tilt fades as it meets them all."""
    options, meanings, random = SamplingOptions(), Meanings("?"), np.random.default_rng(seed)
    paths = [Trajectory(options, meanings, ["a", "aaa"], 3.0, 0.0, random) for _ in range(count)]
    clusters = [toy.run(meanings.cluster(text)) for text in toy.run(*(draw(path, None) for path in paths))]
    return Samples(np.array([path.log_weight for path in paths]), np.zeros(count), np.array(clusters), ())


def error(found: list[Samples], exact: float) -> str:
    errors = np.abs([estimate(samples) - exact for samples in found])
    return mean(errors, np.arange(len(found)), ".3f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, nargs="+", default=[4, 16, 64, 256])
    parser.add_argument("--seeds", type=int, default=20)
    given = parser.parse_args()
    seeds, lines = range(given.seeds), []
    for name, (draw, masses) in SAMPLERS.items():
        exact = toy.entropy(masses)
        for count in given.samples:
            options = SamplingOptions(samples=count, early_stop=False)
            steered = toy.run(*(sample(draw, "?", options, seed) for seed in seeds))
            held = [held_tilt(draw, count, seed) for seed in seeds]
            unweighted = [Samples(np.zeros(count), one.controls, one.clusters, ()) for one in held]
            lines.append([f"{name}, {exact:.3f}", count, *(error(one, exact) for one in (steered, held, unweighted))])
    print(markdown(["Sampler, exact entropy", "Samples", "As served", "Tilt held", "Tilt held, no weights"], lines))
