"""Answer and grade short questions with each model, and keep every signal, for sizes.py and agreement.py.

python -m benchmarks.gguf.record bench.jsonl OUT MODEL... [--rows 500] [--shared-only]

A model is a GGUF file, or a Hugging Face name for the torch engine. A stopped study resumes.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.support.reporting import read_jsonl
from kenroute import Router
from kenroute.evaluation import record
from kenroute.storage import write_text

GENERATION = yaml.safe_load((Path(__file__).parents[1] / "routing/benchmark.yaml").read_text())["generation"]
STEP = 64  # rows


def write_policy(folder: Path, model: str, layout: str) -> Path:
    spec = {"gguf": str(Path(model).absolute())} if model.endswith(".gguf") else {"hf": model, "dtype": "float32"}
    route = {"name": "direct", "model": "m", "when": {"internal_confidence": {"at_least": 0}}}
    route["verify"] = {"glu": {"at_least": -100}}
    policy = {"models": {"m": spec}, "gate": {"layout": layout}, "generation": GENERATION, "routes": [route]}
    write_text(folder / f"{layout}.yaml", yaml.safe_dump(policy))
    return folder / f"{layout}.yaml"


def study(questions: Path, out: Path, model: str, rows: int, shared_only: bool) -> Iterator[int]:
    """Fills OUT/MODEL/QUESTIONS/ with a run in the shared layout, and paper.json. Yields the rows done so far."""
    folder = out / Path(model).name / questions.stem
    shared, paper = write_policy(folder, model, "shared"), folder / "paper.json"
    separate = json.loads(paper.read_text()) if paper.exists() else {}
    given = read_jsonl(questions)[:rows]
    with Router(write_policy(folder, model, "paper")) as router:
        router.decide("Which model is this?")  # it stays loaded for the calls of `record`
        for done in [*range(STEP, rows, STEP), rows]:
            record(questions, out=folder / "run", policy=shared, limit=done)
            todo = [] if shared_only else [row for row in given[:done] if row["id"] not in separate]
            for row, decision in zip(todo, router.decide_many([row["question"] for row in todo]), strict=True):
                separate[row["id"]] = decision.signals["internal_confidence"]
            write_text(paper, json.dumps(separate))
            yield done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--shared-only", action="store_true", help="leave out the paper's layout")
    arguments = parser.parse_args()
    for model in arguments.models:
        for done in study(arguments.questions, arguments.out, model, arguments.rows, arguments.shared_only):
            print(f"{Path(model).name}: {done} rows", flush=True)


if __name__ == "__main__":
    main()
