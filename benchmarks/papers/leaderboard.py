"""Rank every signal on a reporting run, and write docs/research/leaderboard.md.

    python -m benchmarks.papers.leaderboard fit.run test.run --work leaderboard.work

Both runs come from `kenroute record` under routing/benchmark.yaml. The signals that need further model calls are
added first, each on the first rows of the data, to the reporting run or to a copy in the work folder. Whatever is
recorded is kept, so the command can be stopped, and run again with more rows.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

from benchmarks.papers.glu_ablations import ablations
from benchmarks.papers.leaderboard_tables import page
from kenroute.evaluation.recording import record
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.measures.workbench import Workbench
from kenroute.policies.loading import parse_policy, save_policy

ENTROPY = ["semantic_entropy", "semantic_shape"]
# The signals that need one more pass, by step: reported and fitting rows, the route, the signals.
PASSES = {
    "proxy": (1000, 512, "strong", ["proxy_glu", "proxy_logprob"]),
    "answer": (1000, 512, "direct", ["rauq", "bte"]),
    "p_true": (1000, 512, "direct", ["p_true"]),
    "query": (500, 512, "direct", ["query_attention_surprisal", "query_bte"]),
    "support": (1000, 1024, "grounded", ["passage_support"]),
}
# By step: its rows, the route, the signals, and the run that gets them. A run holds one setting of each signal.
STEPS = {
    "steered": (100, "direct", ENTROPY, "steered"),
    "plain": (100, "direct", ENTROPY, "plain"),
    **{step: (rows, route, signals, "test") for step, (rows, _, route, signals) in PASSES.items()},
    "int8": (500, "direct", [], "int8"),
    "information": (100, "direct", ["mutual_information"], "plain"),
    "steered-information": (100, "direct", ["mutual_information"], "steered"),
    "tuned": (100, "direct", ENTROPY, "tuned"),
    "masked": (100, "direct", ENTROPY, "masked"),
    "masked-plain": (100, "direct", ENTROPY, "masked-plain"),
    **{f"fit-{step}": (rows, route, signals, "fusion") for step, (_, rows, route, signals) in PASSES.items()},
    "fit-plain": (256, "direct", ["semantic_entropy"], "fusion"),
}
ROWS = {step: rows for step, (rows, *_) in STEPS.items()} | {"ablations": 1000}
MASKED = "distilbert/distilbert-base-uncased"


def variant(run: Run, name: str, arguments: argparse.Namespace) -> dict:
    """The run's policy, as the steps that go into the run `name` need it."""
    policy = run.policy.to_dict()
    if name == "int8":
        policy["routes"] = [route for route in policy["routes"] if route["name"] == "direct"]
        policy["models"][run.policy.gate_model]["quantize"] = "int8"
    elif name != "test":
        steering = {"candidates": arguments.candidates} if name in ("steered", "tuned", "masked") else {"strength": 0}
        sampling = {"samples": arguments.samples, "early_stop": False, "steering": steering}
        sampling |= {"masked": {"hf": MASKED}} if name.startswith("masked") else {}
        sampling |= {"nli": {"tuning": str(arguments.tuning.resolve())}} if name == "tuned" else {}
        for signal in ("semantic_entropy", "mutual_information"):
            policy.setdefault("signals", {}).setdefault(signal, {}).update(sampling)
    return policy


def add_signals(folders: dict[str, Path], rows: dict[str, int], arguments: argparse.Namespace) -> None:
    fit, test = Run.open(folders["fit"]), Run.open(folders["test"])
    bench = Workbench(test.policy)
    for step, (_, route, signals, name) in STEPS.items():
        if not rows[step] or (name == "tuned" and not arguments.tuning):
            continue
        started, source, folder = time.monotonic(), fit if name == "fusion" else test, folders[name]
        if name != "int8" and not folder.exists():
            shutil.copytree(source.folder, draft := folder.with_suffix(".tmp"), dirs_exist_ok=True)
            draft.rename(folder)
        policy = arguments.work / f"{name}.yaml"
        save_policy(parse_policy(variant(source, name, arguments), arguments.work, name, needs_profile=False), policy)
        if name != "int8":
            bench.local().load()  # so that the steps share the weights
        data, recorded = next(iter(source.files.items()))
        record(
            data,
            out=folder,
            policy=policy,
            signals=signals,
            routes=[route],
            limit=min(rows[step], len(recorded)),
            on_progress=lambda done, total, step=step: print(f"{step}: {done} of {total}", file=sys.stderr),
        )
        print(f"{step}: {time.monotonic() - started:.0f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fit", type=Path, help="the run on which heads and signs are fitted")
    parser.add_argument("test", type=Path, help="the run that is reported")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the runs that this makes")
    parser.add_argument("--out", type=Path, default=Path("docs/research/leaderboard.md"))
    parser.add_argument(
        "--rows", nargs="+", default=[], metavar="STEP=N", help=f"0 skips a step. Steps: all, {', '.join(ROWS)}"
    )
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--candidates", type=int, default=4)
    parser.add_argument("--tuning", type=Path, help="a tuning of the NLI model for cut text, for the step `tuned`")
    arguments = parser.parse_args()
    rows = dict(ROWS)
    for given in arguments.rows:
        step, _, count = given.partition("=")
        if step not in (*ROWS, "all") or not count.isdigit():
            parser.error(f"--rows takes STEP=N, not '{given}'. Steps: all, {', '.join(ROWS)}")
        rows |= dict.fromkeys(ROWS if step == "all" else [step], int(count))

    folders = {name: arguments.work / f"{name}.run" for *_, name in STEPS.values()}
    folders |= {"fit": arguments.fit, "test": arguments.test}
    add_signals(folders, rows, arguments)
    tables = {name: tabulate(Run.open(at)) for name, at in folders.items() if at.exists()}
    forms = ablations(tables["test"], Workbench(tables["test"].policy), rows["ablations"], arguments.work)
    options = f" --tuning {arguments.tuning.name}" if arguments.tuning else ""
    options += " ".join([" --rows", *arguments.rows]) if arguments.rows else ""
    arguments.out.write_text(page(tables, forms, options), encoding="utf-8")
    print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
