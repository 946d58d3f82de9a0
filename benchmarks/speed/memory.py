"""Resident memory over thousands of queries of mixed length, and its peak on one long query.

python -m benchmarks.speed.memory QUESTIONS.jsonl
"""

import argparse
import random
import threading
from pathlib import Path

import psutil

from benchmarks.speed.engine import GATE, router_for
from benchmarks.support.timing import GLU
from kenroute import Result
from kenroute.evaluation.sources.questions.rows import read_rows


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e9


def soak(model: str, questions: list[str], count: int) -> None:
    router, rng, done = (
        router_for({"hf": model}, "shared", {"query_logprob": {"at_least": -1000}}, GLU),
        random.Random(0),
        0,
    )
    while done < count:
        # Mostly one question; now and then 5 or 30 in a row, which is about 100 or 600 tokens.
        sizes = rng.choices([1, 5, 30], [96, 3.5, 0.5], k=min(rng.choice([1, 8, 32, 64]), count - done))
        results = router.ask_many(
            [" ".join(rng.sample(questions, size)) for size in sizes], max_tokens=rng.randint(1, 6)
        )
        assert all(isinstance(result, Result) for result in results), results
        if (done + len(sizes)) * 10 // count > done * 10 // count:
            print(f"after {done + len(sizes):,} queries: {resident():.3f} GB", flush=True)
        done += len(sizes)


def long_query(model: str, questions: list[str], tokens: int) -> None:
    router = router_for({"hf": model}, "shared", GATE | {"query_logprob": {"at_least": -1000}}, GLU)
    engine = router._bench.local().engine
    query = engine.chat.decode(engine.chat.encode_text(" ".join(questions))[:tokens])
    samples, finished = [resident()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.005):
            samples.append(resident())

    threading.Thread(target=watch).start()
    try:
        usage = router.ask(query, max_tokens=8).usage
    finally:
        finished.set()
    weights, cache = engine.parameters * 4 / 1e9, usage.input_tokens * engine.runner.cache_bytes / 1e9
    print(f"{usage.input_tokens:,} tokens: {samples[0]:.2f} GB before, peak {max(samples):.2f} GB for the process")
    print(f"float32 weights {weights:.2f} GB + cache {cache:.2f} GB + 1 GB = {weights + cache + 1:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--queries", type=int, default=3000)
    parser.add_argument("--long", type=int, metavar="TOKENS", help="measure one query of this length instead")
    arguments = parser.parse_args()
    texts = [str(row.query) for row in read_rows(arguments.questions)]
    if arguments.long:
        long_query(arguments.model, texts, arguments.long)
    else:
        soak(arguments.model, texts, arguments.queries)
