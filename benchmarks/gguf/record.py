"""Answer and grade short questions with each model, and keep every signal, for sizes.py and agreement.py.

python -m benchmarks.gguf.record bench.jsonl OUT MODEL... [--rows 500] [--shared-only]

A model is a GGUF file, or a Hugging Face name for the torch engine. A stopped study resumes.
"""

import argparse
import json
from pathlib import Path

import yaml

from benchmarks.reporting import kept, read_jsonl
from kenroute import Router
from kenroute.evaluation import record
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.storage import write_text

GENERATION = yaml.safe_load((Path(__file__).parents[1] / "benchmark.yaml").read_text())["generation"]
SEPARATE = "internal_confidence, paper layout"


def write_policy(folder: Path, model: str, layout: str) -> Path:
    spec = {"gguf": str(Path(model).absolute())} if model.endswith(".gguf") else {"hf": model}
    route = {"name": "direct", "model": "m", "when": {"internal_confidence": {"at_least": 0}}}
    policy = {"models": {"m": spec}, "gate": {"layout": layout}, "generation": GENERATION, "routes": [route]}
    write_text(folder / f"{layout}.yaml", yaml.safe_dump(policy))
    return folder / f"{layout}.yaml"


def study(questions: Path, folder: Path, model: str, limit: int, shared_only: bool) -> dict:
    shared = write_policy(folder, model, "shared")
    record(questions, out=folder / "run", policy=shared, limit=limit)
    table = tabulate(Run.open(folder / "run"))
    scores = {key.name: one.values[:, 0].tolist() for key, one in table.signals.items() if one.values.shape[1] == 1}
    found = {
        "model": Path(model).name,
        "ids": [row.id for row in table.rows],
        "correct": table.routes["direct"].correct.tolist(),
        "scores": scores,
    }
    if shared_only:
        return found
    by_id = {row["id"]: row for row in read_jsonl(questions)}
    with Router(write_policy(folder, model, "paper")) as router:

        def decide(rows: list[dict]) -> list[float]:
            return [one.signals["internal_confidence"] for one in router.decide_many(r["question"] for r in rows)]

        scores[SEPARATE] = kept(folder, SEPARATE, [by_id[row] for row in found["ids"]], decide, 32)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--shared-only", action="store_true", help="leave out the paper's layout")
    arguments = parser.parse_args()
    for model in arguments.models:
        folder = arguments.out / Path(model).name
        if not (folder / "scores.json").exists():
            found = study(arguments.questions, folder, model, arguments.rows, arguments.shared_only)
            write_text(folder / "scores.json", json.dumps(found))


if __name__ == "__main__":
    main()
