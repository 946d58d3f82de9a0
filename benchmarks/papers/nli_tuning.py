"""NLI accuracy on whole, cut and masked pairs, before and after tuning.

    python -m benchmarks.papers.nli_tuning snli.jsonl --work nli.work   # premise, hypothesis, label

The first rows are the test. Tuning uses the others, less any that share a premise with them.
"""

import argparse
import random
from pathlib import Path

import numpy as np

from benchmarks.support.nli import is_right
from benchmarks.support.reporting import markdown, mean, share
from kenroute.evaluation.nli_tuning import corrupted, read_pairs, tune
from kenroute.models.encoders.nli import Nli, serving_nli
from kenroute.signals.encoders import DEFAULT_NLI, NliSpec
from kenroute.storage import digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps the tunings")
    parser.add_argument("--rows", type=int, default=1000, help="test pairs")
    parser.add_argument("--steps", type=int, default=500, help="of 8 pairs, for each marker")
    parser.add_argument("--learning-rate", type=float, default=5e-4, help="the paper's is 5e-5, for far more steps")
    parser.add_argument("--model", default=DEFAULT_NLI)
    given = parser.parse_args()

    pairs = read_pairs(given.data)
    test, premises = pairs[: given.rows], [pair.premise for pair in pairs[: given.rows]]
    train = [pair for pair in pairs[given.rows :] if pair.premise not in premises]
    untuned, lines = serving_nli(NliSpec(hf=given.model)), []
    whole = is_right(untuned, test)
    for marker, word in (("trunc", "cut"), ("mask", "masked")):
        path = given.work / f"{marker}-{digest([given.model, given.steps, given.learning_rate, train])}.safetensors"
        if not path.exists():
            nli = Nli(NliSpec(hf=given.model))
            tune(nli, train, marker, learning_rate=given.learning_rate, max_steps=given.steps)
            nli.save_tuning(path)
        tuned, rng = serving_nli(NliSpec(hf=given.model, tuning=path)), random.Random(1)
        damaged = [rng.choice(corrupted(untuned, pair, marker, rng) or [pair]) for pair in test]
        for name, rows, before in ((word, damaged, is_right(untuned, damaged)), ("whole", test, whole)):
            after = is_right(tuned, rows)
            gain = after.astype(float) - before
            change = mean(100 * gain, np.array(premises), "+.1f")
            lines.append([f"`{marker}`", name, share(before), share(after), change])
    print(
        f"{given.model}, {len(test)} test pairs, {given.steps} steps at a learning rate of {given.learning_rate:g}.\n"
    )
    print(markdown(["Marker", "Pairs", "Before", "After", "Change in points, paired"], lines))


if __name__ == "__main__":
    main()
