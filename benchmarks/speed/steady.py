"""The waits of 32 clients while `kenroute serve --learn` tunes, swaps its policy and is reloaded.

python -m benchmarks.speed.steady [--delay 0.3] [--runs 3]

The stand-in answers after `--delay` seconds. Its cheap model fails on one of two subjects, so the learnt policy reads
each prompt with the embedder. A policy's usual wait is its median on a server that does not learn.
"""

import argparse
import asyncio
import json
import signal
import tempfile
import time
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.support.servers import kenroute_serve
from benchmarks.support.upstream import Say, Upstream

PRICES = {
    "strong": {"input_per_million": 3, "output_per_million": 15},
    "cheap": {"input_per_million": 0.1, "output_per_million": 0.4},
}
SUBJECTS = ("Copy the number of this order:", "Copy the number of this order:", "Work out the integral of the curve")
CLIENTS = 32


async def waits(url, phases):
    """By the phase in which it ended, each request's seconds and status. A phase is a coroutine function."""
    found, numbers, now = {name: [] for name in phases}, count(), [next(iter(phases))]

    async def client(session, start):
        await asyncio.sleep(start)
        while now[0]:
            number, began = next(numbers), time.perf_counter()
            body = {"messages": [{"role": "user", "content": f"{SUBJECTS[number % 3]} {number}"}]}
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                await reply.read()
            found.get(now[0], []).append((time.perf_counter() - began, reply.status))

    async with aiohttp.ClientSession() as session:
        clients = [asyncio.create_task(client(session, number / 100)) for number in range(CLIENTS)]
        for now[0], phase in phases.items():
            await phase()
        now[0] = None
        await asyncio.gather(*clients)
    return {name: np.array(rows) for name, rows in found.items()}


def one_run(folder, url):
    log, prices, alone = folder / "serve.log", folder / "prices.json", folder / "alone.yaml"
    prices.write_text(json.dumps(PRICES))
    model = {"url": url, "name": "strong", "price": PRICES["strong"]}
    alone.write_text(json.dumps({"models": {"strong": model}, "routes": [{"name": "strong", "model": "strong"}]}))
    with kenroute_serve(log, ["--policy", alone]) as (server, _):
        found = asyncio.run(waits(server, {"not learning": lambda: asyncio.sleep(10)}))

    async def until(words):
        while words not in log.read_text():
            await asyncio.sleep(0.05)

    async def reload():
        process.send_signal(signal.SIGHUP)
        await until("reloaded")
        await asyncio.sleep(5)

    options = ["--baseline", "strong", "--model", "cheap", "--url", url, "--prices", prices, "--budget", 100]
    with kenroute_serve(log, [*options, "--learn", folder / "state"]) as (server, process):
        phases = {"sampling": lambda: until("tuning on"), "a tune": lambda: until("serving policy-")}
        found |= asyncio.run(waits(server, phases | {"a swap": lambda: asyncio.sleep(5), "a reload": reload}))
        process.terminate()
        process.wait()
    with kenroute_serve(log, ["--policy", folder / "state/policy-1.yaml"]) as (server, _):
        found |= asyncio.run(waits(server, {"its policy, not learning": lambda: asyncio.sleep(10)}))
    for name, rows in found.items():
        is_routing = name in ("a swap", "a reload", "its policy, not learning")
        usual = np.median(found["its policy, not learning" if is_routing else "not learning"][:, 0])
        middle, slowest = np.quantile(rows[:, 0], [0.5, 1])
        print(
            f"{name}: {len(rows)} requests, {(rows[:, 1] != 200).sum()} failed; median {middle:.2f} s, "
            f"slowest {slowest:.2f} s, which is {slowest / usual:.2f} times the usual",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay", type=float, default=0.3)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()

    def answer(request):
        is_wrong = request.body["model"] == "cheap" and "integral" in request.question
        return Say("-1" if is_wrong else request.question.split()[-1], delay=given.delay)

    for _ in range(given.runs):
        with Upstream(answer, keep=False) as provider, tempfile.TemporaryDirectory() as folder:
            one_run(Path(folder), provider.url)


if __name__ == "__main__":
    main()
