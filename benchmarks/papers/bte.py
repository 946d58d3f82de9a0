"""Belief-Trajectory Energy against a problem's difficulty, and as a detector of model-written text.

python -m benchmarks.papers.bte difficulty math500.jsonl --work bte.work   # question, solution, level
python -m benchmarks.papers.bte detection texts.jsonl --work bte.work      # text, label (human or llm), domain, pair
"""

import argparse
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.support.reporting import correlation, figure, kept, markdown, read_jsonl, share
from examples.bte_features import features, text_energies
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.models.torch.backend import LocalBackend
from kenroute.models.torch.spec import LocalSpec
from kenroute.signals.studied.bte import window


def energies(model: LocalBackend, texts: list[tuple[str, str]], windowed: bool, given: argparse.Namespace) -> list:
    def compute(rows: list[dict]) -> list:
        transitions = window(model.engine.lens.depth) if windowed else None
        found = text_energies(model.engine, [row["text"] for row in rows], transitions, given.tokens)
        return [one.round(7).tolist() for one in found]

    found = kept(given.work, [model.name, windowed, given.tokens], [{"text": text} for text in texts], compute, 16)
    return [np.array(one) for one in found]


def difficulty(model: LocalBackend, given: argparse.Namespace) -> str:
    rows = read_jsonl(given.data)[: given.rows]
    levels = np.array([row["level"] for row in rows])

    def with_level(values: list[float]) -> str:
        return correlation(values, levels, "+.2f")

    solved = energies(model, [(row["question"] + "\n\n", row["solution"]) for row in rows], True, given)
    asked = energies(model, [("", row["question"]) for row in rows], True, given)
    lines = [
        ["BTE of the reference solution", with_level([one.mean() for one in solved]), "+0.44"],
        ["BTE of the question alone", with_level([one.mean() for one in asked]), "+0.36"],
        ["Length of the solution", with_level([len(row["solution"]) for row in rows]), ""],
        ["Length of the question", with_level([len(row["question"]) for row in rows]), ""],
    ]
    setting = f"{len(rows)} problems, {model.name}, up to {given.tokens} tokens of each text.\n\n"
    return setting + markdown(["Score", "Spearman with level", "Paper, 8B"], lines)


def detection(model: LocalBackend, given: argparse.Namespace) -> str:
    rows, numbers, place = read_jsonl(given.data), {}, {}
    for row in rows:  # the domains take turns, and a pair stays together
        if row["pair"] not in place:
            place[row["pair"]] = next(numbers.setdefault(row["domain"], count()))
    rows = sorted(rows, key=lambda row: (place[row["pair"]], row["pair"]))[: given.rows]
    found = energies(model, [("", row["text"]) for row in rows], False, given)
    pairs, written = np.array([row["pair"] for row in rows]), np.array([row["label"] != "human" for row in rows])
    sources = np.array([f"{row['domain']} {row['label']}" for row in rows])
    classifier, lines = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)), []
    subsets = {"all": np.ones(len(rows), bool)} | {d: np.array([row["domain"] == d for row in rows]) for d in numbers}

    def detected(x: np.ndarray, at: np.ndarray) -> str:
        split = {"groups": pairs[at], "cv": GroupKFold(), "method": "decision_function"}
        return figure(auroc(cross_val_predict(classifier, x[at], written[at], **split), written[at], pairs[at]))

    for name in ("shape", "mean", "spread", "position", "dynamics"):
        x = np.array([features(one, name) for one in found])
        guessed = cross_val_predict(classifier, x, sources, groups=pairs, cv=GroupKFold())
        lines.append(
            [f"`{name}`", x.shape[1], *(detected(x, at) for at in subsets.values()), share(guessed == sources)]
        )
    commonest = max(Counter(sources).values()) / len(rows)
    return (
        f"{len(rows)} texts, {model.name}, up to {given.tokens} tokens of each, 5 folds split by pair.\n"
        f"A source is one of {len(set(sources))} combinations of domain and label, not a generator; always guessing "
        f"one is right on {commonest:.0%}.\n"
        "The paper's detector, on `mean` with larger models, has an AUROC of 0.968 and 0.998.\n\n"
    ) + markdown(["Features", "Size", *(f"AUROC, {name}" for name in subsets), "Source accuracy"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["difficulty", "detection"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps each text's energies")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tokens", type=int, default=32, help="evenly spaced tokens to read of each text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    study = difficulty if given.study == "difficulty" else detection
    print(study(LocalBackend(LocalSpec(hf=given.model)), given))


if __name__ == "__main__":
    main()
