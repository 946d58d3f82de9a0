"""`kenroute serve` on a GGUF file beside llama-server on the same file and threads, interleaved, on loopback.

python -m benchmarks.gguf.speed FILE.gguf --llama-server PATH [--threads 2] [--rounds 3] [--only answer|clients|start]

kenroute gates each query by Internal Confidence in the shared layout and verifies by GLU; llama-server only answers.
Build llama-server from the llama.cpp that llama-cpp-python holds: builds differ several times over in speed.
"""

import argparse
import itertools
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.support.servers import answers, running, served
from benchmarks.support.timing import TOPICS

TOKENS, CLIENTS = 96, 8
SYSTEM = "You are a helpful assistant."
SHORT = "What is the capital of France?"
topics = itertools.cycle(TOPICS.split())


def policy(arguments: argparse.Namespace) -> dict:
    route = {"name": "direct", "model": "m", "when": {"internal_confidence": {"at_least": 0}}}
    route["verify"] = {"glu": {"at_least": -100}}
    model = {"gguf": str(arguments.file.absolute()), "threads": arguments.threads}
    return {"models": {"m": model}, "gate": {"layout": "shared"}, "routes": [route]}


@contextmanager
def llama_server(arguments: argparse.Namespace):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads {arguments.threads} --parallel {CLIENTS} --ctx-size 4096"
    command = [arguments.llama_server, "--model", arguments.file, *options.split()]
    with (
        tempfile.TemporaryDirectory() as folder,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False) as client,
        running(command, Path(folder, "log"), lambda: answers(client, "/health")) as process,
    ):
        yield client, process


def ask(client: httpx.Client, question: str, tokens: int) -> int:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    body = {"model": "kenroute", "messages": messages, "max_tokens": tokens, "temperature": 0}
    reply = client.post("/chat/completions", json=body, timeout=600)
    assert reply.is_success, reply.text
    return reply.json()["usage"]["completion_tokens"]


def seconds(client: httpx.Client, about: list[str]) -> float:
    """For one full-length answer on each topic, asked at once."""
    questions = [f"Write a long and detailed essay about {topic}, in five paragraphs." for topic in about]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(questions)) as pool:
        lengths = list(pool.map(lambda question: ask(client, question, TOKENS), questions))
    if lengths != [TOKENS] * len(about):
        print(f"  an answer ended early, so this time is scaled up: {lengths}")
    return (time.perf_counter() - start) * TOKENS * len(about) / sum(lengths)


def peak_gb(process) -> float:
    """Resident, mapped files included."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e9


def report(what: str, times: dict[str, list[float]]) -> None:
    for name, found in times.items():
        ratios = [ours / theirs for ours, theirs in zip(found, times["llama-server"], strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{what}, {name}: {statistics.median(found):.2f} s, {spread}", flush=True)


def compare(what: str, servers: dict, clients: int, rounds: int) -> None:
    times = {name: [] for name in servers}
    for number in range(rounds):
        about = list(itertools.islice(topics, clients))
        for name in list(servers)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(servers[name][0], about))
    report(what, times)
    print("  peak memory:", ", ".join(f"{name} {peak_gb(process):.2f} GB" for name, (_, process) in servers.items()))


def cold_starts(arguments: argparse.Namespace) -> None:
    """From launch to a whole 8-token answer, with the file in the page cache and past its one trial load."""
    times = {"llama-server": [], "kenroute ask": []}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.yaml")
        path.write_text(json.dumps(policy(arguments) | {"generation": {"system": SYSTEM, "max_tokens": 8}}))
        for _ in range(arguments.rounds):
            start = time.perf_counter()
            with llama_server(arguments) as (client, _):
                ask(client, SHORT, 8)
                times["llama-server"].append(time.perf_counter() - start)
            start = time.perf_counter()
            command = [sys.executable, "-m", "kenroute", "ask", SHORT, "--policy", path]
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            times["kenroute ask"].append(time.perf_counter() - start)
    report("cold start", times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--client-rounds", type=int, default=3)
    parser.add_argument("--only", action="append", choices=["answer", "clients", "start"])
    arguments = parser.parse_args()
    wanted = arguments.only or ["answer", "clients", "start"]
    if {"answer", "clients"} & set(wanted):
        with llama_server(arguments) as theirs, served(policy(arguments)) as ours:
            servers = {"llama-server": theirs, "kenroute": ours}
            for client, _ in servers.values():
                ask(client, SHORT, 2)
            if "answer" in wanted:
                compare("one answer", servers, 1, arguments.rounds)
            if "clients" in wanted:
                compare(f"{CLIENTS} answers at once", servers, CLIENTS, arguments.client_rounds)
    if "start" in wanted:
        cold_starts(arguments)


if __name__ == "__main__":
    main()
