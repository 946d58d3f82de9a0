"""Whether the `documents-only` policy, by `passage_support`, abstains on questions that the documents cannot answer.

    python benchmarks/passage_support.py xquad.jsonl paragraphs.jsonl --work support.work

Questions have `answers` and `passage_id`; paragraphs have `id`, `title` and `text`. Every second paragraph is left
out of the index. The first rows are reported, and the thresholds are fitted on the last.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import yaml
from reporting import ask_all, figure, kept, markdown, read_jsonl, share

from kenroute import Router
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.grading.words import contains
from kenroute.policies.loading import load_policy
from kenroute.retrievers.store.building import build_index
from kenroute.storage import write_text

# Bounds that always hold, so that every signal is reported. They are also the value of a signal that is missing.
FLOORS = {"passage_support": 0, "passage_overlap": 0, "glu": -100, "retrieval_score": -1}
RULES = (["passage_support"], ["retrieval_score"], ["retrieval_score", "passage_support"])
GRID = np.arange(0, 1, 0.05).round(2)


@dataclass(frozen=True)
class Answers:
    scores: dict[str, np.ndarray]
    covered: np.ndarray  # the question's paragraph is in the index
    correct: np.ndarray
    groups: np.ndarray
    words: np.ndarray

    def passes(self, bounds: dict[str, float]) -> np.ndarray:
        return np.all([self.words > 0, *(self.scores[name] >= least for name, least in bounds.items())], axis=0)

    def best_bounds(self, names: Sequence[str]) -> dict[str, float]:
        """Those that serve the most right answers less wrong ones."""
        tried = [dict(zip(names, bounds, strict=True)) for bounds in product(GRID, repeat=len(names))]
        return max(tried, key=lambda bounds: (2 * self.correct[self.passes(bounds)] - 1).sum())


def policy(model: str | None, top_k: int) -> dict:
    verify = {name: {"at_least": floor} for name, floor in FLOORS.items()}
    when = {"retrieval_score": verify.pop("retrieval_score")}
    plain = load_policy("documents-only").to_dict()
    plain["routes"][0] |= {"when": when, "verify": verify}
    plain["models"] |= {"small": {"hf": model}} if model else {}
    return plain | {"retrievers": {"docs": {"index": "index", "top_k": top_k}}}


def answer(rows: list[dict], indexed: list[dict], given: argparse.Namespace) -> Answers:
    write_text(given.work / "policy.yaml", yaml.safe_dump(setting := policy(given.model, given.top_k)))

    def ask(some: list[dict]) -> list[dict]:
        return [{"answer": r.answer if r.verified else "", **FLOORS, **r.signals} for r in ask_all(router, some)]

    with Router.from_yaml(given.work / "policy.yaml") as router:
        found = kept(given.work, [setting, indexed], rows, ask, 50)
    groups = np.array([row["passage_id"] for row in rows])
    return Answers(
        scores={name: np.array([one[name] for one in found]) for name in FLOORS},
        covered=np.isin(groups, [paragraph["id"] for paragraph in indexed]),
        correct=np.array([contains(one["answer"], row["answers"]) for one, row in zip(found, rows, strict=True)]),
        groups=groups,
        words=np.array([len(one["answer"].split()) for one in found]),
    )


def report(fit: Answers, test: Answers) -> str:
    rules = []
    for bounds in ({}, *map(fit.best_bounds, RULES)):
        name, ok = " and ".join(f"`{name}` {least:g}" for name, least in bounds.items()), test.passes(bounds)
        rules.append([name or "none", share(~ok[~test.covered]), share(~ok[test.covered]), share(test.correct[ok])])
    signals = [
        [f"`{name}`", *(figure(auroc(scores, truth, test.groups)) for truth in (test.covered, test.correct))]
        for name, scores in test.scores.items()
    ]
    return "\n".join(
        [
            f"{len(test.words)} questions, of which {(~test.covered).sum()} have lost their paragraph. The median "
            f"answer has {np.median(test.words):g} words.\nThe thresholds were fitted on {len(fit.words)} others.\n",
            markdown(
                ["At least", "Abstains, paragraph absent", "Abstains, present", "Right, of those answered"], rules
            ),
            markdown(["Signal", "AUROC: paragraph is present", "AUROC: answer is right"], signals),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("paragraphs", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps the index and the answers")
    parser.add_argument("--rows", type=int, default=200, help="to report")
    parser.add_argument("--fit-rows", type=int, default=150)
    parser.add_argument("--top-k", type=int, default=1)
    parser.add_argument("--model", help="in place of the policy's")
    given = parser.parse_args()

    rows, indexed = read_jsonl(given.questions), read_jsonl(given.paragraphs)[::2]
    if min(given.rows, given.fit_rows) < 1 or given.rows + given.fit_rows > len(rows):
        parser.error(f"--rows and --fit-rows must each be 1 or more, and together at most {len(rows)}")
    write_text(given.work / "half.jsonl", "".join(json.dumps(paragraph) + "\n" for paragraph in indexed))
    build_index([given.work / "half.jsonl"], given.work / "index")
    print(report(answer(rows[-given.fit_rows :], indexed, given), answer(rows[: given.rows], indexed, given)))


if __name__ == "__main__":
    main()
