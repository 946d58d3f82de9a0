"""Speed, accuracy and GLU's AUROC of a quantised model beside float32, in interleaved batches.

python -m benchmarks.speed.quantize QUESTIONS.jsonl --kind int8 --kind int4
"""

import argparse
from pathlib import Path

import numpy as np
import yaml

from benchmarks.support.reporting import figure, share
from benchmarks.support.timing import GLU, Clock, warmed
from kenroute import Router
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.evaluation.sources.questions.rows import read_rows
from kenroute.grading.words import GRADERS


def quantised(kind: str) -> Router:
    setting = yaml.safe_load((Path(__file__).parents[1] / "routing/benchmark.yaml").read_text())
    model = setting["models"]["small"] | {"quantize": None if kind == "float32" else kind}
    policy = {"models": {"m": model}, "generation": setting["generation"]}
    return warmed(policy | {"routes": [{"name": "direct", "model": "m", "verify": GLU}]})


def decoding_step(router: Router) -> float:
    """Seconds a token for one row: a longer answer's time, less that of its first token."""
    clock, request = Clock(), "List the planets of the solar system in order, with commas."
    steps = [clock.time("ask", router.ask, request, max_tokens=n).usage.output_tokens for n in (1, 16)]
    return float(np.diff(clock.seconds["ask"])[0] / np.diff(steps)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--kind", choices=["int8", "int4"], action="append")
    parser.add_argument("--rows", type=int, default=300)
    arguments = parser.parse_args()
    rows = read_rows(arguments.questions)[: arguments.rows]
    routers = {kind: quantised(kind) for kind in ["float32", *(arguments.kind or ["int8"])]}
    clock, results = Clock(), {kind: [] for kind in routers}
    for start in range(0, len(rows), 60):
        for kind, router in routers.items():
            results[kind] += clock.time(kind, router.ask_many, [row.query for row in rows[start : start + 60]])
            clock.seconds[f"{kind} step"].append(decoding_step(router))
    for kind, answers in results.items():
        right = np.array([GRADERS["contains"](a.answer, row.answers) for a, row in zip(answers, rows, strict=True)])
        scored = np.array([a.action != "abstain" for a in answers])  # an empty answer has no GLU
        glu = np.array([a.signals["glu"] for a in answers if a.action != "abstain"])
        area = figure(auroc(glu, right[scored], np.arange(len(glu))), ".3f")
        same = np.mean([a.answer == b.answer for a, b in zip(answers, results["float32"], strict=True)])
        print(f"{kind}: accuracy {share(right, '.3f')}, GLU AUROC {area}, same text {same:.0%}")
        if kind != "float32":
            clock.ratio("  batches of 60, speed-up", "float32", kind)
            clock.ratio("  one row's decoding step, speed-up", "float32 step", f"{kind} step")
