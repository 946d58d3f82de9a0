"""Whether `passage_support` abstains on questions that the documents cannot answer.

    python benchmarks/passage_support.py xquad.jsonl paragraphs.jsonl --work support.work

Questions have `answers` and `passage_id`; paragraphs have `id`, `title` and `text`. Every second paragraph is left
out of the index.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import yaml
from reporting import figure, kept, markdown, read_jsonl, share

from kenroute import KenrouteError, Router
from kenroute.evaluation.metrics import auroc
from kenroute.matching import contains
from kenroute.retrievers.indexing import build_index
from kenroute.storage import write_text

# Bounds that always hold, so that every signal is reported. They are also the value of a signal that is missing.
FLOORS = {"passage_support": 0, "passage_overlap": 0, "glu": -100, "retrieval_score": -1}
EXAMPLE = {
    "passage": "Japan is an island country in East Asia. Its capital and largest city is Tokyo.",
    "query": "What is the capital of Japan?",
    "answer": "The capital of Japan is Tokyo.",
}


def policy(model: str, top_k: int) -> dict:
    verify = {name: {"at_least": floor} for name, floor in FLOORS.items()}
    when = {"retrieval_score": verify.pop("retrieval_score")}
    return {
        "models": {"small": {"hf": model}},
        "retrievers": {"docs": {"index": "index", "top_k": top_k}},
        "generation": {"system": "Answer the question in one sentence.", "examples": [EXAMPLE], "max_tokens": 40},
        "routes": [{"name": "grounded", "model": "small", "retriever": "docs", "when": when, "verify": verify}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("paragraphs", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps the index and the answers")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--top-k", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    given = parser.parse_args()

    rows, indexed = read_jsonl(given.questions)[: given.rows], read_jsonl(given.paragraphs)[::2]
    write_text(given.work / "half.jsonl", "".join(json.dumps(paragraph) + "\n" for paragraph in indexed))
    build_index([given.work / "half.jsonl"], given.work / "index")
    write_text(given.work / "policy.yaml", yaml.safe_dump(setting := policy(given.model, given.top_k)))
    router = Router.from_yaml(given.work / "policy.yaml")

    def ask(some: list[dict]) -> list[dict]:
        results = router.ask_many([row["question"] for row in some])
        for result in results:
            if isinstance(result, KenrouteError):
                raise result
        return [{"answer": r.answer if r.verified else "", **FLOORS, **r.signals} for r in results]

    found = kept(given.work, [setting, indexed], rows, ask, 50)
    groups = np.array([row["passage_id"] for row in rows])
    covered = np.isin(groups, [paragraph["id"] for paragraph in indexed])
    correct = np.array([contains(one["answer"], row["answers"]) for one, row in zip(found, rows, strict=True)])
    scores = {name: np.array([one[name] for one in found]) for name in FLOORS}
    supported, relevant = scores["passage_support"] >= 0.5, scores["retrieval_score"] >= 0.5
    rules = {
        "none": np.ones(len(rows), bool),
        "`passage_support` at least 0.5": supported,
        "`retrieval_score` at least 0.5": relevant,
        "both": supported & relevant,
    }
    print(
        f"{len(rows)} questions, of which {(~covered).sum()} have lost their paragraph; {given.model} answers in one "
        f"sentence, with top_k {given.top_k}.\nThe thresholds were not fitted.\n"
    )
    lines = [[name, share(~ok[~covered]), share(~ok[covered]), share(correct[ok])] for name, ok in rules.items()]
    print(markdown(["Condition", "Abstains, paragraph absent", "Abstains, present", "Right, of those answered"], lines))
    lines = [[f"`{n}`", *(figure(auroc(s, truth, groups)) for truth in (covered, correct))] for n, s in scores.items()]
    print(markdown(["Signal", "AUROC: paragraph is present", "AUROC: answer is right"], lines))


if __name__ == "__main__":
    main()
