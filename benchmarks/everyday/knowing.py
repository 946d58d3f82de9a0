"""How well the default knows what it knows, on TriviaQA's reporting rows, and what escalating the rest gives.

python -m benchmarks.everyday.knowing bench.jsonl WORK_FOLDER [--plot escalating.png] [--only PART]

The larger model is a loopback stand-in that is always right.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.everyday import data
from benchmarks.everyday.measure import is_known, serve_all, served
from benchmarks.support.reporting import figure, share
from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.policies.loading import load_policy, parse_policy

SHORT = {"max_tokens": 64}  # only the first 40 words are graded


def answered(router, rows, path):
    with router:
        asyncio.run(serve_all(router, [row | {"settings": SHORT} for row in rows], path))
    results = [served(path)[row["id"]] for row in rows]
    return results, np.array([is_known(row, result) for row, result in zip(rows, results, strict=True)])


def answering_all(quantised=True):
    """The default, with every question answered from memory. Its `when` only decides what is `verified`."""
    plain = load_policy("default").to_dict()
    fact = next(route for route in plain["routes"] if route["name"] == "fact")
    fact["verified_if"] = fact["when"] | fact["verified_if"]
    fact["when"], fact["verify"] = {"confidence": {"at_least": 0}}, {"answer_confidence": {"at_least": 0}}
    plain |= {"routes": [fact], "caveat": None}
    if not quantised:
        plain["models"]["small"] |= {"quantize": None, "dtype": "bfloat16"}
        plain |= {"routes": [{"name": "fact", "model": "small"}], "gate": {}}
    return Router(parse_policy(plain, Path.cwd()))


def plot(scores, right, point, path):
    picture = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes, kept = picture.subplots(), np.arange(len(right) + 1) / len(right)
    for name, label in (
        ("answer_confidence", "answer_confidence"),
        ("internal_confidence", "Internal Confidence alone"),
    ):
        wrong = np.r_[0, np.cumsum(~right[np.argsort(-scores[name])])]
        axes.plot(100 * kept, 100 * (1 - wrong / len(right)), label=label)
    axes.plot([0, 100], [100, 100 * right.mean()], "--", color="grey", label="a random choice")
    axes.plot(*np.multiply(point, 100), "ko", label="--escalate-to, as served")
    axes.set(xlabel="questions kept local (%)", ylabel="right (%)", xlim=(0, 100))
    axes.set_title("Escalating to a model that is always right")
    axes.grid(alpha=0.3)
    axes.legend()
    picture.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", choices=["signals", "escalating", "unquantised"], action="append")
    given = parser.parse_args()
    rows, wanted = data.trivia(given.questions, None), given.only or ["signals", "escalating", "unquantised"]
    given.work.mkdir(parents=True, exist_ok=True)
    if "signals" in wanted:
        results, right = answered(answering_all(), rows, given.work / "all.jsonl")
        names = ("internal_confidence", "confidence", "glu", "answer_confidence")
        scores = {name: np.array([result["signals"][name] for result in results]) for name in names}
        for name, values in scores.items():
            print(f"{name}: AUROC {figure(auroc(values, right, np.arange(len(right))))}")
        verified = np.array([result["verified"] is True for result in results])
        print(f"right {share(right)}; verified {share(verified)}, of which right {share(right[verified])}")
    if "unquantised" in wanted:
        print(
            "bfloat16: right", share(answered(answering_all(quantised=False), rows, given.work / "bfloat16.jsonl")[1])
        )
    if "escalating" in wanted:
        golds = {row["messages"][-1]["content"]: row["answers"][0] for row in rows}
        with Upstream(lambda request: golds[request.question]) as strong:
            results, good = answered(Router(escalate_to=f"strong@{strong.url}"), rows, given.work / "escalating.jsonl")
        local = np.array([result["action"] == "answer" for result in results])
        print(f"escalating: right {share(good)}, kept local {share(local)}, of which right {share(good[local])}")
        if given.plot:
            plot(scores, right, (local.mean(), good.mean()), given.plot)


if __name__ == "__main__":
    main()
