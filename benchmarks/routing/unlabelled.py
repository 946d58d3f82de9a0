"""Tunes on a log of a pool's best model alone, with no labels. The true labels then score the policy on other rows.

python -m benchmarks.routing.unlabelled POOL.jsonl.gz PRICES.json --out FOLDER --model M ... [--no-judge]
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from scipy.stats import sem, t

from benchmarks.support.judges import JudgedPool, scored
from benchmarks.support.reporting import read_jsonl, write_jsonl
from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.evaluation import tune

SERVED = 800


def usable(path, models):
    """The rows on which each of these models has a text, and the best model."""
    rows = list({row["question"].strip(): row for row in read_jsonl(path)}.values())
    best = max(rows[0]["outcomes"], key=lambda name: sum(row["outcomes"][name]["correct"] for row in rows))
    return [row for row in rows if all(row["outcomes"][name].get("answer") for name in (best, *models))], best


def one_split(rows, best, prices, given, seed):
    rows, out = random.Random(seed).sample(rows, len(rows)), given.out / str(seed)
    others, tuned = rows[:SERVED], rows[SERVED:][: given.rows]
    out.mkdir(parents=True)
    logged = ({key: row["outcomes"][best][key] for key in ("answer", "input_tokens", "output_tokens")} for row in tuned)
    log = [{"question": row["question"], "outcomes": {best: one}} for row, one in zip(tuned, logged, strict=True)]
    write_jsonl(out / "log.jsonl", log)
    pool = JudgedPool(rows, prices, seed=seed)
    with Upstream(pool, keep=False) as server:
        options = {"url": server.url, "prices": prices, "budget": 1e3, "max_loss": given.max_loss}
        found = tune(
            out / "log.jsonl", out=out / "tuned", models=given.model, judge=given.judge and best or None, **options
        )
        spent, pool.bill = pool.bill / sum(scored(prices, best, row["outcomes"][best]) for row in tuned), 0.0
        with Router(out / "tuned/policy.yaml") as router:
            results = router.ask_many([row["question"] for row in others])
    cost = pool.bill / sum(scored(prices, best, row["outcomes"][best]) for row in others)
    gains = [
        r["outcomes"][one.route]["correct"] - r["outcomes"][best]["correct"]
        for r, one in zip(others, results, strict=True)
    ]
    print(
        f"{seed}: {found['verdict']}\n   billed {cost:.3f}, {100 * np.mean(gains):+.1f} points; tuning {spent:.2f}",
        flush=True,
    )
    return cost, 100 * np.mean(gains), spent


def mean_of(values, form):
    half = t.ppf(0.975, len(values) - 1) * sem(values) if len(values) > 1 else np.nan
    return f"{np.mean(values):{form}} ({np.mean(values) - half:{form}} to {np.mean(values) + half:{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("prices", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(6))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--max-loss", type=float)
    parser.add_argument("--no-judge", dest="judge", action="store_false")
    given = parser.parse_args()
    rows, best = usable(given.pool, given.model)
    prices = json.loads(given.prices.read_text())
    cost, points, spent = zip(*(one_split(rows, best, prices, given, seed) for seed in given.seeds), strict=True)
    print(f"cost {mean_of(cost, '.2f')} of {best}'s; true points {mean_of(points, '+.1f')}")
    print(f"tuning cost {mean_of(spent, '.2f')} of its answers a row")


if __name__ == "__main__":
    main()
