"""A policy's answers to questions over real manuals. The questions and their gold answers are model-labelled.

    benchmarks/documents/fetch_manuals.sh work
    python -m benchmarks.documents.manuals work/manuals --policy documents-only

manuals-tuning.jsonl, over work/manuals-tuning, is for choosing settings. manuals.jsonl is only for reporting.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.support.reporting import ask_all, kept, read_jsonl, share
from kenroute import Router


def is_right(answer: str, golds: list[str]) -> bool:
    """Containment that keeps punctuation, since options and paths differ by it."""
    answer = " ".join(answer.split())
    return any(re.search(rf"(?<!\w){re.escape(gold)}(?!\w|\.\d)", answer, re.IGNORECASE) for gold in golds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=Path, help="the manuals, or an index of them")
    parser.add_argument("--questions", type=Path, default=Path(__file__).with_name("manuals.jsonl"))
    parser.add_argument("--policy", default="documents-only")
    parser.add_argument("--work", type=Path, default=Path("work/answers"), help="answers are kept here, to resume")
    given = parser.parse_args()
    rows = read_jsonl(given.questions)
    given.work.mkdir(parents=True, exist_ok=True)
    with Router(given.policy, docs=given.documents) as router:

        def answer(some: list[dict]) -> list[dict]:
            return [result.to_dict() for result in ask_all(router, some)]

        results = kept(given.work, router.policy.hash, rows, answer, batch=20)
    answerable = np.array([bool(row["answers"]) for row in rows])
    declined = np.array([result["action"] == "abstain" for result in results])
    verified = np.array([bool(result["verified"]) for result in results])
    right = ~declined & [is_right(result["answer"], row["answers"]) for row, result in zip(rows, results, strict=True)]
    read = np.array([bool(result["sources"]) for result in results])
    for at, (row, result) in enumerate(zip(rows, results, strict=True)):
        if not declined[at]:
            mark = ("right" if right[at] else "WRONG") + (", verified" if verified[at] else "")
            print(f"{row['id']} [{result['route']}: {mark}] {row['question']} {result['answer'][:200]!r}")
    print(f"Right, of {verified.sum()} verified answers:", share(right[verified]))
    print(f"Right, of {(verified & read).sum()} verified from the documents:", share(right[verified & read]))
    print(f"Right, of {answerable.sum()} answerable questions:", share(right[answerable]))
    print(f"Declined, of {(~answerable).sum()} others:", share(declined[~answerable]))


if __name__ == "__main__":
    main()
