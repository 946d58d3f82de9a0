"""How well `passage_support` tells supported answers from others, and how long it takes.

    python -m benchmarks.papers.passage_support ragtruth ragtruth_qa.jsonl.gz --work support.work
    python -m benchmarks.papers.passage_support pairs benchmarks/papers/contrast_pairs.jsonl --work support.work

RAGTruth's rows have `group`, `question`, `passages`, `answer`, `supported` and `spans`. Every second group is in the
part `choose`, on which the check was designed; the others are reported. The pairs name their part themselves.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.support.reporting import difference, figure, kept, markdown, read_jsonl, share
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.measures.case import Answered, Case
from kenroute.measures.side_models import load_side_models
from kenroute.measures.support.measure import support
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.models.backend import Generation, Prompt
from kenroute.policies.loading import load_policy
from kenroute.records import Passage, Usage
from kenroute.signals.methods.overlap import words
from kenroute.signals.methods.support import SUPPORTED, passage_support


def checked(rows: list[dict], given: argparse.Namespace) -> list[dict]:
    """One answer at a time, as when serving."""
    options = {"nli": {"hf": given.nli}} if given.nli else {}
    policy = load_policy("documents-only").changed(signals={"passage_support": options})
    load_side_models(policy, ["passage_support"])

    def one(row: dict) -> dict:
        case = Case(query := parse_query(row["question"]))
        answer, passages = Generation(row["answer"], "stop", Usage()), tuple(map(Passage, row["passages"]))
        case.answered["r"] = Answered(Prompt(query.messages, query.settings), passages, answer)
        started = time.perf_counter()
        (found,) = support(Workbench(policy), "r", [case])
        return {
            "seconds": time.perf_counter() - started,
            "value": passage_support(found.evidence, policy.options("passage_support")),
            "sentences": [(citation.start, citation.end, citation.support) for citation in found.evidence.citations],
        }

    return kept(given.work, options, rows, lambda some: list(map(one, some)), 10)


def ragtruth(given: argparse.Namespace) -> str:
    rows = read_jsonl(given.file)
    names = sorted({row["group"] for row in rows})[given.part == "report" :: 2]
    rows = [row for row in rows if row["group"] in names][: given.rows]
    found = checked(rows, given)
    truth, groups = (np.array([row[name] for row in rows]) for name in ("supported", "group"))
    ours, seconds = (np.array([one[name] for one in found]) for name in ("value", "seconds"))
    others = {
        "the count of words that are in no passage": [
            -len(words(row["answer"]) - words(" ".join(row["passages"]))) for row in rows
        ],
        "length alone": [-len(row["answer"]) for row in rows],
    }
    table = [["`passage_support`", figure(auroc(ours, truth, groups), ".3f"), ""]]
    for name, scores in others.items():
        gap = difference(roc_auc_score, truth, ours, np.array(scores), groups)
        table.append([name, figure(auroc(np.array(scores), truth, groups), ".3f"), gap])
    sentences = [
        (value, not any(span["start"] < end and span["end"] > start for span in row["spans"]), row["group"])
        for row, one in zip(rows, found, strict=True)
        for start, end, value in one["sentences"]
    ]
    values, sound, owners = map(np.array, zip(*sentences, strict=True))
    return "\n".join(
        [
            f"{len(rows)} answers to {len(set(groups))} questions; {truth.sum()} are supported.\n",
            markdown(["Score", "AUROC", "`passage_support` less it"], table),
            f"At {SUPPORTED}, it passes {share(ours[truth] >= SUPPORTED)} of the supported answers and "
            f"{share(ours[~truth] >= SUPPORTED)} of the others.",
            f"Of {len(values)} sentences (AUROC {figure(auroc(values, sound, owners))}), it marks "
            f"{share(values[~sound] < SUPPORTED)} of the unsupported and "
            f"{share(values[sound] < SUPPORTED)} of the rest.",
            f"Seconds an answer: mean {seconds.mean():.2f}, median {np.median(seconds):.2f}, most {seconds.max():.2f}.",
        ]
    )


def pairs(given: argparse.Namespace) -> str:
    rows = [
        pair | {"passages": [row["passage"]]}
        for row in read_jsonl(given.file)
        for pair in row["pairs"]
        if row["part"] == given.part
    ][: given.rows]
    right, wrong = (
        np.array([one["value"] for one in checked([row | {"answer": row[side]} for row in rows], given)])
        for side in ("right", "wrong")
    )
    kinds = np.array([row["kind"] for row in rows])
    table = [
        [kind, of.sum(), share((right > wrong)[of]), share(right[of] >= SUPPORTED), share(wrong[of] < SUPPORTED)]
        for kind in ("all", *dict.fromkeys(kinds))
        for of in [(kinds == kind) | (kind == "all")]
    ]
    return markdown(["Swap", "Pairs", "The right one scores higher", "It passes", "The wrong one fails"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["ragtruth", "pairs"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps the scores")
    parser.add_argument("--part", choices=["choose", "report"], default="report")
    parser.add_argument("--rows", type=int, help="only the first so many")
    parser.add_argument("--nli", help="in place of the default NLI model")
    given = parser.parse_args()
    print({"ragtruth": ragtruth, "pairs": pairs}[given.study](given))


if __name__ == "__main__":
    main()
