"""Long answers, long prompts and `verify_after`, timed on SmolLM2-135M. Run it on an idle machine.

python -m benchmarks.everyday.timing
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.support.timing import GLU, warmed

STORY = "Write a very long story about a lighthouse."


def router_for(**route):
    policy = {
        "models": {"m": {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct"}},
        "routes": [{"name": "direct", "model": "m", "verify": GLU, **route}],
    }
    return warmed(policy)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def long_answer(router, engine):
    """With every layer's states captured for GLU."""
    marks, run = [], engine.runner.run
    engine.runner.run = lambda chunks: (
        run(chunks),
        marks.append((time.perf_counter(), psutil.Process().memory_info())),
    )
    router.ask(STORY, max_tokens=2000)
    del engine.runner.run
    steps, memory = np.diff([at for at, _ in marks]), [info.rss / 1e6 for _, info in marks]
    first, last = np.median(steps[:200]), np.median(steps[-200:])
    print(f"{len(marks)} tokens: {first * 1e3:.1f} ms each at first, {last * 1e3:.1f} at last ({last / first:.2f}x)")
    print(f"memory: {memory[100]:.0f} MB at token 100, {max(memory):.0f} at most")


def beside_a_long_prompt(router):
    def short():
        return seconds(lambda: router.ask("What is the capital of France?", max_tokens=8))

    alone, beside = [short() for _ in range(5)], []
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(router.ask, "The keeper climbed the stairs again. " * 840, max_tokens=1)
        while time.sleep(1) or not long.done():
            beside.append(short())
    print(f"a short request: {statistics.median(alone):.2f} s alone; beside {long.result().usage.input_tokens} tokens,")
    print(f"  median {statistics.median(beside):.2f} s and at most {max(beside):.2f} s of {len(beside)}")


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    whole, early = router_for(), router_for(verify_after=32)
    beside_a_long_prompt(whole)
    engine = whole._bench.local().engine
    engine.ends = frozenset()  # so that every answer reaches its limit
    for name, router in (("the whole answer", whole), ("verify_after: 32", early)):
        waits = [seconds(lambda r=router: next(iter(r.stream(STORY, max_tokens=150)))) for _ in range(3)]
        print(f"first token of 150, {name}: {statistics.median(waits):.2f} s ({min(waits):.2f} to {max(waits):.2f})")
    long_answer(whole, engine)


if __name__ == "__main__":
    main()
