"""Tell human from model-written text, and one source from another, by Belief-Trajectory Energy (arXiv 2610.05114).

    python examples/bte_detector.py texts.jsonl [MODEL]

Each line has `text` and `label`: "human", or the model that wrote it. Texts with the same `pair`, such as an original
and its rewrites, stay on one side of every split.
"""

import json
import sys

import numpy as np
from bte_features import features, text_energies
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kenroute.models.torch.backend import LocalBackend
from kenroute.models.torch.spec import LocalSpec


def main(path: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with open(path, encoding="utf-8") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    energies = text_energies(LocalBackend(LocalSpec(hf=model)).engine, [("", row["text"]) for row in rows])
    sources = np.array([row["label"] for row in rows])
    split = {"groups": [str(row.get("pair", number)) for number, row in enumerate(rows)], "cv": StratifiedGroupKFold()}
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))

    for name in ("shape", "mean", "spread", "position", "dynamics"):
        x = np.array([features(one, name) for one in energies])
        scores = cross_val_predict(classifier, x, sources != "human", method="decision_function", **split)
        accuracy = (cross_val_predict(classifier, x, sources, **split) == sources).mean()
        print(
            f"{name:9} detection AUROC {roc_auc_score(sources != 'human', scores):.2f}, source accuracy {accuracy:.0%}"
        )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
