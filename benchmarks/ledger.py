"""The spend ledger against the bill that five strict stand-ins for hosted providers keep themselves.

    python -m benchmarks.ledger [--requests 2000] [--clients 32] [--seed 1] [--cap USD] [--stay]

Clients send mixed requests through `kenroute serve`: plain, streamed, with tools or JSON, with thinking and cached
prompts. The stand-ins fail some calls, and the clients leave some streams. The policy gives each model only a url, a
name and a key.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from tests.serving.harness import command
from tests.support.providers import KEY, PROVIDERS
from tests.support.upstream import Fail, Upstream

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
SYSTEMS = [f"You are helper {n}. " + "Keep to the handbook, and answer in plain words. " * 30 * n for n in range(1, 5)]
FAILURES = [
    Fail(500),
    Fail(503, headers={"retry-after": "0"}),
    Fail(429, headers={"retry-after-ms": "20"}),
    Fail(200, {"error": {"code": 502, "message": "Provider returned error"}}),
    Fail(400),
]


def mixed(number, dice):
    """A request's body, and the number of events after which its client leaves."""
    leaves = dice.random() < 0.1
    length = dice.randint(200, 400) if leaves else dice.randint(3, 60)
    question = f"{'left' if leaves else 'whole'} {number}: think {round(dice.lognormvariate(5.5, 0.8))}, say {length}"
    messages = [{"role": "system", "content": dice.choice(SYSTEMS)}, {"role": "user", "content": question}]
    body = {"model": "kenroute", "messages": messages, "stream": leaves or dice.random() < 0.4}
    if not leaves:
        # With 200 tokens the thinking often takes them all, and the empty draft escalates.
        body |= dice.choice([{}, {}, {"tools": [TOOL]}, {"response_format": {"type": "json_object"}}])
        body |= dice.choice([{}, {}, {"max_tokens": 4096}, {"max_tokens": 200}])
    if dice.random() < 0.7:
        body["model"] += f"/{dice.choice(PROVIDERS).provider}"
    return body, dice.randint(2, 20) if leaves else None


async def send(url, requests, clients):
    """The count of each outcome, and the cost that the replies to whole calls reported."""
    outcomes, reported, waiting = Counter(), {}, iter(requests)

    async def client(session):
        for body, patience in waiting:
            async with session.post(f"{url}/chat/completions", json=body) as response:
                lines = []
                async for line in response.content:
                    lines += [line.removeprefix(b"data: ")] if line.strip() else []
                    if len(lines) == patience:
                        response.close()
                        break
            outcomes["left" if len(lines) == patience else response.status] += 1
            for record in (json.loads(line)["kenroute"] for line in lines if b'"kenroute":' in line):
                reported[body["messages"][1]["content"]] = record["cost"]["total"]

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return outcomes, reported


def run(requests, clients, cap, seed):
    dice, providers = random.Random(seed), [kind(gap=0.002) for kind in PROVIDERS]
    with ExitStack() as stack:
        folder, models = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for provider in providers:

            def flaky(request, provider=provider):
                return dice.choice(FAILURES) if dice.random() < 0.08 else provider(request)

            url = stack.enter_context(Upstream(flaky, keep=False)).url
            models[provider.provider] = {"url": url, "name": provider.name, "api_key_env": "STAND_IN_KEY"}
        policy = {"version": 2, "models": models, "routes": [{"name": name, "model": name} for name in models]}
        policy["limits"] = {"max_cost_per_period": cap, "period": "month", "ledger": "spend.json"}
        (folder / "policy.yaml").write_text(json.dumps(policy))
        server = stack.enter_context(command(folder, "--policy", folder / "policy.yaml", env={"STAND_IN_KEY": KEY}))
        outcomes, reported = asyncio.run(send(server.url, requests, clients))
        time.sleep(1)  # for both sides to notice the last clients that left
        ledger = max(json.loads((folder / "spend.json").read_text())["spent"].values())
    bills = [bill for provider in providers for bill in provider.bills]
    return outcomes, ledger, bills, reported


def report(outcomes, ledger, bills, reported):
    total = sum(dollars for _, dollars, _ in bills)
    whole, booked = sum(dollars for question, dollars, _ in bills if question in reported), sum(reported.values())
    print(f"  {dict(outcomes)}; {len(bills)} billed calls")
    rows = [("the ledger", ledger, total), ("answered requests", booked, whole)]
    if outcomes["left"]:
        rows.append(("the rest", ledger - booked, total - whole))
    for name, ours, theirs in rows:
        print(f"  {name:18} ${ours:.6f}, billed ${theirs:.6f} ({ours / theirs - 1:+.3%})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("requests", 2000), ("clients", 32), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cap", type=float, default=1000.0, help="in dollars")
    parser.add_argument("--stay", action="store_true", help="no client leaves its stream")
    given = parser.parse_args()
    os.environ["NO_PROXY"] = "127.0.0.1"
    dice = random.Random(given.seed)
    requests = [mixed(number, dice) for number in range(given.requests)]
    if given.stay:
        requests = [(body, None) for body, _ in requests]
    report(*run(requests, given.clients, given.cap, given.seed))


if __name__ == "__main__":
    main()
