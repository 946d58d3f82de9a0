"""Rank every signal on a reporting run, and write docs/leaderboard.md.

    python benchmarks/leaderboard.py fit.run test.run --work leaderboard.work

Both runs come from `kenroute record` under benchmarks/benchmark.yaml. The signals that need further model calls are
added to them first, each on the first rows of the data. Whatever is recorded is kept, so the command can be stopped,
and run again with more rows.
"""

import argparse
import shutil
import sys
import time
from pathlib import Path

from leaderboard_tables import page

from kenroute.evaluation.recording import record
from kenroute.evaluation.run import Run
from kenroute.evaluation.table import tabulate
from kenroute.measures.workbench import Workbench
from kenroute.policies.loading import parse_policy, save_policy
from kenroute.storage import write_text

# By step: its rows, the route, the signals, and the run that gets them.
STEPS = {
    "steered": (100, "direct", ["semantic_entropy", "semantic_shape"], "steered"),
    "plain": (100, "direct", ["semantic_entropy", "semantic_shape"], "plain"),
    "proxy": (1000, "strong", ["proxy_glu", "proxy_logprob"], "test"),
    "answer": (1000, "direct", ["rauq", "bte"], "test"),
    "p_true": (1000, "direct", ["p_true"], "test"),
    "query": (1000, "direct", ["query_attention_surprisal", "query_bte"], "test"),
    "signs": (200, "direct", ["bte", "query_bte"], "fit"),
    "support": (1000, "grounded", ["passage_support"], "test"),
    "int8": (1000, "direct", [], "int8"),
    "information": (100, "direct", ["mutual_information"], "steered"),
}


def variant(run: Run, name: str, arguments: argparse.Namespace) -> dict:
    """The run's policy, as the steps that go into the run `name` need it."""
    policy = run.policy.to_dict()

    def sampling(steered: bool) -> dict:
        steering = {"candidates": arguments.candidates} if steered else {"strength": 0}
        return {"samples": arguments.samples, "early_stop": False, "steering": steering}

    if name in ("steered", "plain"):
        signals = policy.setdefault("signals", {})
        signals.setdefault("semantic_entropy", {}).update(sampling(name == "steered"))
        signals.setdefault("mutual_information", {}).update(sampling(arguments.steer_information))
    elif name == "int8":
        policy["routes"] = [route for route in policy["routes"] if route["name"] == "direct"]
        policy["models"][run.policy.gate_model]["quantize"] = "int8"
    return policy


def add_signals(folders: dict[str, Path], rows: dict[str, int], arguments: argparse.Namespace) -> None:
    fit, test = Run.open(folders["fit"]), Run.open(folders["test"])
    bench = Workbench(test.policy)
    for step, (_, route, signals, name) in STEPS.items():
        if not rows[step]:
            continue
        started, source, folder = time.monotonic(), fit if name == "fit" else test, folders[name]
        if name in ("steered", "plain") and not folder.exists():  # a run holds one setting of each signal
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
    parser.add_argument("--work", type=Path, required=True, help="a folder for the sampling and int8 runs")
    parser.add_argument("--out", type=Path, default=Path("docs/leaderboard.md"))
    parser.add_argument(
        "--rows", nargs="+", default=[], metavar="STEP=N", help=f"0 skips a step. Steps: all, {', '.join(STEPS)}"
    )
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--candidates", type=int, default=4)
    parser.add_argument("--steer-information", action="store_true", help="steer mutual_information's pairs too")
    arguments = parser.parse_args()
    rows = {step: default for step, (default, *_) in STEPS.items()}
    for given in arguments.rows:
        step, _, count = given.partition("=")
        if step not in (*STEPS, "all") or not count.isdigit():
            parser.error(f"--rows takes STEP=N, not '{given}'. Steps: all, {', '.join(STEPS)}")
        rows |= dict.fromkeys(STEPS if step == "all" else [step], int(count))

    folders = {"fit": arguments.fit, "test": arguments.test}
    folders |= {name: arguments.work / f"{name}.run" for name in ("steered", "plain", "int8")}
    add_signals(folders, rows, arguments)
    write_text(arguments.out, page({name: tabulate(Run.open(at)) for name, at in folders.items() if at.exists()}))
    print(f"wrote {arguments.out}")


if __name__ == "__main__":
    main()
