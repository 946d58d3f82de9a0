"""`kenroute serve --learn` on a pool's rows, replayed as traffic with no labels. The true labels score what it served.

python -m benchmarks.routing.learning POOL.jsonl.gz PRICES.json --out FOLDER --model M ... [--plot payback.png]

Traffic waits while a tuning runs, as a slower stream would. Quality and the cost once it has learnt are of the first
pass, in which no row repeats. The rows then come again, to find where learning pays back. After that the cheap models
go bad, in each of two ways, from a copy of the folder.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from matplotlib.figure import Figure

from benchmarks.routing.unlabelled import mean_of, usable
from benchmarks.support.judges import JudgedPool, scored
from benchmarks.support.servers import kenroute_serve
from benchmarks.support.upstream import Upstream
from kenroute.learning.watch import Watch

CLIENTS, STEP, LAST = 4, 20, 700  # at once; between two looks; the requests that count as "once it has learnt"
ENDINGS = ("serving ", "the new ", "tuning gave", "on ")  # how the server's note on a finished tuning starts


class Failing(JudgedPool):
    """On a share `spoilt` of the questions, all cheap models give one wrong answer, so no second opinion shows it."""

    best, spoilt = "", 0.0

    def outcome(self, question, model):
        found = super().outcome(question, model)
        if model == self.best or random.Random(question.strip()).random() >= self.spoilt:
            return found
        return found | {"answer": json.dumps({"reasoning": found["answer"][:400], "answer": "-98765"})}


class Traffic:
    def __init__(self, url, log, pool):
        self._client, self.log, self._pool = httpx.Client(base_url=url, timeout=60, trust_env=False), log, pool

    def ask(self, row):
        """Its cost, whether it is right, and the baseline's two."""
        body = {"model": "any", "messages": [{"role": "user", "content": row["question"]}]}
        reply = self._client.post("/chat/completions", json=body).raise_for_status().json()
        right = self._pool.is_right(row["question"], reply["choices"][0]["message"]["content"])
        best = row["outcomes"][self._pool.best]
        return reply["usage"]["cost"], right, scored(self._pool.prices, self._pool.best, best), best["correct"]

    def send(self, rows, until=lambda: False):
        """[requests, 5]: those four, and the provider's bill so far."""
        found = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for start in range(0, len(rows), STEP):
                some = list(clients.map(self.ask, rows[start : start + STEP]))
                self.settle()
                found += [(*one, self._pool.bill) for one in some]
                if until():
                    break
        return np.array(found, float)

    def settle(self):
        bill = None
        while bill != self._pool.bill or self.is_tuning():
            bill = self._pool.bill
            time.sleep(0.15)

    def is_tuning(self):
        notes = [line for line in self.log.read_text().splitlines() if line.startswith(("tuning on", *ENDINGS))]
        return notes[-1].startswith("tuning on")


@contextmanager
def learning(folder, pool, upstream, given):
    models = [word for model in given.model for word in ("--model", model)]
    words = ["--baseline", pool.best, *models, "--judge", pool.best, "--url", upstream.url, "--prices", given.prices]
    log = folder.with_suffix(".log")
    with kenroute_serve(log, [*words, "--learn", folder, "--budget", 100]) as (url, process):
        yield Traffic(url, log, pool)
        process.terminate()
        process.wait()


def requests_to_go_back(folder, pool, upstream, given, rows):
    with learning(folder, pool, upstream, given) as traffic:

        def is_back():
            return "serving the baseline" in traffic.log.read_text()

        sent = len(traffic.send(rows, is_back))
        return sent if is_back() else np.inf


def one_order(rows, best, given, seed):
    dice, folder = random.Random(seed), given.out / str(seed)
    pool = Failing(rows, json.loads(given.prices.read_text()), seed=seed)
    pool.best = best
    with Upstream(pool, keep=False) as upstream:
        with learning(folder, pool, upstream, given) as traffic:
            first = traffic.send(dice.sample(rows, len(rows)))
            later = [traffic.send(dice.sample(rows, len(rows))) for _ in range(given.passes - 1)]
        report = subprocess.run([sys.executable, "-m", "kenroute", "report", folder, "--json"], capture_output=True)
        report, whole = json.loads(report.stdout), np.vstack([first, *later])
        behind = np.flatnonzero(whole[:, 4] >= whole[:, 2].cumsum())
        found = {
            "true points": 100 * (first[:, 1] - first[:, 3]).mean(),
            "cost once learnt": first[-LAST:, 0].sum() / first[-LAST:, 2].sum(),
            "paid back at": behind[-1] + 2 if behind[-1] + 1 < len(whole) else np.inf,
            "spent over billed": report["spent"] / pool.bill,
            "baseline_cost over true": report["baseline_cost"] / whole[:, 2].sum(),
            "alarms": traffic.log.read_text().count("Learning starts again"),
        }
        cheap_right = whole[-len(rows) :, 1].mean()
        for name, pool.spoilt in (("wholly wrong", 1.0), ("10 points worse", 0.1 / cheap_right)):
            copy = shutil.copytree(folder, given.out / f"{seed}-{name[:2]}")
            found[name] = requests_to_go_back(copy, pool, upstream, given, dice.sample(rows * 2, 2 * len(rows)))
    print(seed, found, report["verdict"], flush=True)
    return found, whole


def false_alarms(stream, seed, streams=20, requests=10_000):
    """The watch alone, on steady streams drawn from what the last policy served for rows that it had not seen."""
    dice, alarms = random.Random(seed), 0
    for _ in range(streams):
        watch = Watch()
        for cost, right, best_cost, best_right, _ in dice.choices(stream, k=requests):
            if dice.random() < watch.share() and not watch.has_fallen:
                is_judged = cost < best_cost and not (right and best_right)
                watch.see(dice.choice([-1, 0, 1]) if is_judged and dice.random() < 0.3 else right - best_right, 0.0)
        alarms += watch.has_fallen
    return alarms


def plot(streams, path):
    picture = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = picture.subplots()
    axes.plot(np.mean([one[:, 2].cumsum() for one in streams], axis=0), "k--", label="the baseline alone")
    for number, one in enumerate(streams):
        axes.plot(one[:, 4], color="C0", alpha=0.7, label=None if number else "the bill, learning included")
        axes.plot(one[:, 0].cumsum(), color="C1", alpha=0.7, label=None if number else "the answers alone")
    axes.set(xlabel="requests", ylabel="dollars so far", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    picture.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("prices", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6))
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    rows, best = usable(given.pool, given.model)
    given.out.mkdir(parents=True, exist_ok=True)
    for seed in given.seeds:
        if not (kept := given.out / f"{seed}.npz").exists():  # so that it resumes
            shutil.rmtree(given.out / str(seed), ignore_errors=True)
            found, whole = one_order(rows, best, given, seed)
            np.savez(kept, whole=whole, **found)
    orders = [dict(np.load(given.out / f"{seed}.npz")) for seed in given.seeds]
    for name in orders[0].keys() - {"whole"}:
        values = [float(order[name]) for order in orders]
        print(f"{name}: {mean_of(values, '.3f')}; each: {', '.join(f'{value:.4g}' for value in values)}")
    learnt = [order["whole"][: len(rows)][-LAST:].tolist() for order in orders]
    print("alarms in 20 steady streams of 10,000:", list(map(false_alarms, learnt, given.seeds)))
    if given.plot:
        plot([order["whole"] for order in orders], given.plot)


if __name__ == "__main__":
    main()
