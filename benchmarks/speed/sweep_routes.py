"""CPU time of a cross-fitted sweep by number of routes, on made-up runs of hosted models and of local ones.

python -m benchmarks.speed.sweep_routes [--routes 2 5 10 20] [--kinds hosted local] [--rows 1000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.support.synthetic import write_run
from kenroute.evaluation import sweep
from kenroute.signals.signal import Key


def make_run(folder: Path, kind: str, routes: int, rows: int) -> Path:
    rng, names = np.random.default_rng(0), [f"model-{n}" for n in range(routes)]
    ease = rng.normal(size=rows)
    state = np.outer(ease, rng.normal(size=384)) / 10 + rng.normal(size=(rows, 384))
    signals = {Key("query_state" if kind == "local" else "query_embedding"): (state, {})}
    work, right = {}, {}
    for name, skill, cost in zip(names, np.linspace(-0.5, 2, routes), np.geomspace(0.02, 1, routes), strict=True):
        margin = skill + 1.3 * ease + rng.normal(size=rows)
        signals[Key("mean_logprob", name)] = -np.logaddexp(0, -margin + rng.normal(size=rows)), {}
        work[name], right[name] = {f"answer:{name}": np.full(rows, cost)}, rng.random(rows) < expit(2 * margin)
    hosted = {name: {"url": "http://127.0.0.1:9/v1", "name": name, "parameters": "1B"} for name in names}
    models = {name: {"hf": f"made-up/{name}"} for name in names} if kind == "local" else hosted
    policy = {"models": models, "routes": [{"name": name, "model": name} for name in names]}
    return write_run(folder, policy, [f"Question {n}?" for n in range(rows)], signals, work, right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--routes", type=int, nargs="+", default=[2, 5, 10, 20])
    parser.add_argument("--kinds", nargs="+", default=["hosted", "local"])
    parser.add_argument("--rows", type=int, default=1000)
    options = parser.parse_args()
    print("| Models | Routes | CPU seconds | Candidates |\n|---|---|---|---|")
    for kind in options.kinds:
        for routes in options.routes:
            with tempfile.TemporaryDirectory() as folder:
                run, start = make_run(Path(folder, "run"), kind, routes, options.rows), time.process_time()
                found = sweep(run, out=Path(folder, "out"), max_cost="60%")
                print(
                    f"| {kind} | {routes} | {time.process_time() - start:.0f} | {found['candidates']:,} |", flush=True
                )


if __name__ == "__main__":
    main()
