"""`kenroute serve --escalate-to --learn`: a stand-in that is always right teaches the local model's gate.

python -m benchmarks.everyday.taught fit.jsonl bench.jsonl --out FOLDER [--rows 300] [--max-loss 5] [--local MODEL]

It learns on TriviaQA rows of the first file, and is then scored on those of the second.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from benchmarks.everyday import data
from benchmarks.everyday.measure import is_known
from benchmarks.support.reporting import share
from benchmarks.support.servers import kenroute_serve
from benchmarks.support.upstream import Upstream


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lessons", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--max-loss", type=float, default=5)
    parser.add_argument("--local")
    given = parser.parse_args()
    lessons, others = data.trivia(given.lessons, given.rows), data.trivia(given.questions, given.rows // 2)
    golds = {row["messages"][-1]["content"]: row["answers"][0] for row in (*lessons, *others)}
    given.out.mkdir(parents=True, exist_ok=True)
    log, prices = given.out / "serve.log", given.out / "prices.json"
    prices.write_text(json.dumps({"strong": {"input_per_million": 3, "output_per_million": 15}}))
    with Upstream(lambda request: golds[request.question]) as strong:
        options = ["--escalate-to", f"strong@{strong.url}", "--prices", prices, "--max-loss", given.max_loss]
        options += ["--learn", given.out / "state", "--budget", 5, *(["--local", given.local] if given.local else [])]
        with kenroute_serve(log, options) as (url, _), ThreadPoolExecutor(16) as callers:

            def ask(row):
                body = {"messages": row["messages"], "max_tokens": 48}
                reply = httpx.post(f"{url}/chat/completions", json=body, timeout=900, trust_env=False).json()
                return reply["kenroute"] | {"answer": reply["choices"][0]["message"]["content"]}

            list(callers.map(ask, lessons))
            time.sleep(5)
            while log.read_text().splitlines()[-1].startswith("tuning on"):
                time.sleep(5)
            time.sleep(60)  # for the local model to load
            results = list(callers.map(ask, others))
    right = np.array([is_known(row, result) for row, result in zip(others, results, strict=True)])
    print(log.read_text())
    print(f"right {share(right)}; kept local {share(np.array([one['route'] == 'local' for one in results]))}")


if __name__ == "__main__":
    main()
