"""The time and memory of `kenroute tune` on a pool, and then the latency of a decision by the embedder.

python -m benchmarks.speed.pool_speed POOL.jsonl.gz PRICES.json --out FOLDER [--rows 3000]

For more rows than the pool has, its questions come again under a number. Then only the times mean anything.
"""

import argparse
import gzip
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("prices", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--reuse-embeddings", action="store_true", help="embed a repeated question only once")
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    with gzip.open(options.pool) as file:
        lines = file.readlines()
    with (options.out / "rows.jsonl").open("w") as file:
        for number in range(options.rows):
            row = json.loads(lines[number % len(lines)])
            row |= {"id": str(number), "question": f"{number}. {row['question']}"}
            file.write(json.dumps(row) + "\n")
    del lines

    start, used = time.perf_counter(), time.process_time()
    from kenroute.evaluation import tune

    if options.reuse_embeddings:
        from kenroute.models.encoders.embedder import Embedder

        embed, known, embedding = Embedder.embed, {}, [0.0]

        def embed_once(embedder: Embedder, texts: list[str], kind: str) -> np.ndarray:
            names = [text.partition(". ")[2][:400] for text in texts]
            new = {name: text for name, text in zip(names, texts, strict=True) if name not in known}
            began = time.perf_counter()
            known.update(zip(new, embed(embedder, list(new.values()), kind), strict=True))
            embedding[0] += time.perf_counter() - began
            return np.array([known[name] for name in names])

        Embedder.embed = embed_once
    rows, out = options.out / "rows.jsonl", options.out / "tuned"
    found = tune(rows, out=out, prices=options.prices, limit=options.rows, budget=0, on_note=print)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    seconds, cpu = time.perf_counter() - start, time.process_time() - used
    print(f"{options.rows:,} rows: {seconds:.0f} s, {cpu:.0f} CPU s, {peak:.2f} GB. {found['verdict']}", flush=True)
    if options.reuse_embeddings:
        print(f"{embedding[0]:.0f} s of that went on embedding {len(known):,} distinct questions")
    else:
        decisions(options.out, options.prices)


def decisions(out: Path, prices: Path) -> None:
    """Every model is a candidate, so each decision embeds the prompt and scores them all."""
    from benchmarks.routing.pool import pool_policy
    from kenroute import Router
    from kenroute.policies.loading import load_policy

    policy = pool_policy(prices)
    for route in policy["routes"][:-1]:
        route["when"] = {"advantage": {"at_least": 0}}
    profile = load_policy(out / "tuned/policy.yaml").gate.profile
    policy["gate"] = {"profile": str(profile), "cost_weight": 0.3, "may_abstain": False}
    (out / "by-prompt.yaml").write_text(json.dumps(policy))
    router = Router.from_yaml(out / "by-prompt.yaml")
    router.load()
    for name, question in (
        ("a short prompt", "What is 17% of 240?"),
        ("a long one", "Tom has three more pens. " * 400),
    ):
        times = []
        for number in range(55):
            start = np.array([time.perf_counter(), time.process_time()])
            router.decide(f"{number}. {question}")
            times.append(1000 * (np.array([time.perf_counter(), time.process_time()]) - start))
        wall, cpu = np.median(times[5:], axis=0)
        print(f"A decision on {name}: median {wall:.1f} ms, {cpu:.1f} ms of CPU", flush=True)
    router.close()


if __name__ == "__main__":
    main()
