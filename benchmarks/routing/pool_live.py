"""Tunes a policy on one part of a pool, and serves the other for real from a loopback server that replays its log.

python -m benchmarks.routing.pool_live POOL.jsonl.gz PRICES.json --out FOLDER [--max-cost 55%] [--served 0.3]
"""

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.routing.pool import pool_policy
from benchmarks.support.replay import Replay
from benchmarks.support.reporting import read_jsonl, write_jsonl
from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.evaluation import record, sweep
from kenroute.evaluation.fitting.statistics import Bootstrap, interval
from kenroute.evaluation.reports.headline import shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("prices", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--max-cost", default="55%")
    parser.add_argument("--served", type=float, default=0.3, help="the share of the rows that is served: the last")
    options = parser.parse_args()
    rows = list({row["question"]: row for row in read_jsonl(options.pool)}.values())
    cut, out = round(len(rows) * (1 - options.served)), options.out
    out.mkdir(parents=True, exist_ok=True)
    replay = Replay(rows, json.loads(options.prices.read_text()))
    with Upstream(replay, keep=False) as server:
        (out / "pool.yaml").write_text(json.dumps(pool_policy(options.prices, server.url)))
        for name, part in (("tuned", rows[:cut]), ("served", rows[cut:])):
            write_jsonl(out / f"{name}.jsonl", part)
            record(out / f"{name}.jsonl", out=out / name, policy=out / "pool.yaml", budget=0)
        # The served rows are the sweep's test run, so that it predicts them. They play no part in its choice.
        found = sweep(out / "tuned", test=out / "served", out=out / "report", max_cost=options.max_cost, match=True)
        assert server.count == 0
        promised = {row["id"]: row for row in found["policy"]["rows"]}
        served, router = (
            [row for row in rows[cut:] if row["id"] in promised],
            Router.from_yaml(out / "report/policy.yaml"),
        )
        results = router.ask_many([row["question"] for row in served])
    router.close()
    best, pairs = found["large"], list(zip(served, results, strict=True))
    columns = [
        [result.cost.total for result in results],
        [replay.cost(best, row["outcomes"][best]) for row in served],
        [row["outcomes"][result.route]["correct"] for row, result in pairs],
        [row["outcomes"][best]["correct"] for row in served],
    ]
    cost, best_cost, right, best_right = Bootstrap(np.arange(len(served))).means(np.array(columns, float)).T
    print(f"Tuned on {cut:,} rows, and served {len(served):,}: {found['picks']['target']['routes']}")
    print(f"The bill, as a share of {best}'s: {shown(interval(cost / best_cost), '.3f')}")
    print(f"Accuracy {right[0]:.3f}; points above {best}: {shown(interval(right - best_right), '+.1f', 100)}")
    print(f"The results' costs add up to ${sum(columns[0]):.6f}, and the server's bill is ${replay.bill:.6f}")
    kept = sum(
        r.route == promised[row["id"]]["route"] and abs(r.cost.total - promised[row["id"]]["cost"]) < 1e-9
        for row, r in pairs
    )
    print(f"{kept:,} of {len(served):,} took the route and the cost that the sweep promised")


if __name__ == "__main__":
    main()
