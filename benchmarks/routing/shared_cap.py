"""The bill of two replicas under one cap, each in a network namespace of its own, with one Redis between them.

python -m benchmarks.routing.shared_cap [--requests 2000] [--cap 20] [--seeds 1 2 3]

The script moves into a namespace with no way out. That needs Linux, `unshare`, `nsenter`, `ip` and redis-server.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import httpx

from benchmarks.support.biller import PRICE, Biller
from benchmarks.support.servers import isolate, redis_server, running
from benchmarks.support.upstream import Upstream

HUB, KEY = "10.77.0.1", "benchmark"
_HOSTS = count(2)  # an earlier replica's connections may linger under its address


def run(command):
    subprocess.run(command.split(), check=True)


@contextmanager
def replica(number, folder, policy, state):
    """Gives its URL. It has its own network and its own folder."""
    log, address = folder / f"{number}.log", f"10.77.0.{next(_HOSTS)}"
    with running(["unshare", "--net", "sh", "-c", "echo apart; exec sleep 3600"], log, log.read_text) as holder:
        inside = f"nsenter --target {holder.pid} --net"
        run(f"ip link add end{holder.pid} master hub up type veth peer name eth0 netns {holder.pid}")
        run(f"{inside} ip address add {address}/24 dev eth0")
        run(f"{inside} ip link set eth0 up")
        (folder / str(number)).mkdir()
        (path := folder / str(number) / "policy.yaml").write_text(json.dumps(policy))
        serve = [sys.executable, "-m", "kenroute", "serve", "--host", address, "--policy", path, "--state", state]
        env = {"PATH": os.environ["PATH"], "KENROUTE_API_KEY": KEY}
        with running([*inside.split(), *serve], log, lambda: "ready at" in log.read_text(), env):
            yield f"http://{address}:8000/v1/chat/completions"


def bill_under(cap, requests, seed):
    dice, biller = random.Random(seed), Biller(delay=0.02)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(redis_server(folder, 6379, "--bind", HUB, "--protected-mode", "no"))
        provider = stack.enter_context(Upstream(biller, keep=False, host=HUB))
        policy = {
            "models": {"a": {"url": provider.url, "name": "a-model", "price": PRICE}},
            "routes": [{"name": "a", "model": "a"}],
            "limits": {"max_cost_per_period": cap, "period": "month"},
        }
        urls = [stack.enter_context(replica(number, folder, policy, f"redis://{HUB}")) for number in (1, 2)]
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        client = stack.enter_context(
            httpx.Client(headers={"x-api-key": KEY}, limits=limits, timeout=120, trust_env=False)
        )

        def ask(url, thinking):
            body = {"messages": [{"role": "user", "content": f"think {thinking}, say 20"}], "max_tokens": 4096}
            return httpx.URL(url).host, client.post(url, json=body).status_code

        lengths = [round(dice.lognormvariate(6.5, 1)) for _ in range(requests)]
        with ThreadPoolExecutor(32) as callers:
            outcomes = Counter(callers.map(ask, urls * requests, lengths))
    return biller.bill, outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--cap", type=float, default=20.0, help="in dollars")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    isolate()
    run("ip link add hub up address 02:00:00:00:00:01 type bridge")  # or it would change with its ports
    run(f"ip address add {HUB}/24 dev hub")
    for seed in given.seeds:
        bill, outcomes = bill_under(given.cap, given.requests, seed)
        print(f"seed {seed}: ${bill:.4f}, {bill / given.cap:.2%} of the cap; {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
