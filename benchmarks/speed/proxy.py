"""What `kenroute serve` adds to a hosted model's call, beside LiteLLM's proxy. Exits 1 if a target is missed.

    python -m benchmarks.speed.proxy --litellm PATH_OF_THE_LITELLM_COMMAND [--only cpu|threads|waits] [--json FILE]

cpu: both servers, and a bare relay that parses nothing, pass requests to one tier that answers after 200 ms.
They take turns, and each turn's CPU time is divided by its requests.
 threads: the threads of a process in which 16, then 200, `aask` calls wait for that tier.
waits: 16 clients share a tier that takes 1 s and is given 4 calls at a time.

LiteLLM can fetch its price table when it starts, so the script moves into a network namespace with no way out.
That needs Linux, `unshare` and `ip`.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import httpx
import psutil

from benchmarks.support.servers import answers, isolate, running
from benchmarks.support.timing import report_targets
from kenroute import Router

ANSWER = "Dracula was written by Bram Stoker and published in 1897."
KEY = "sk-a-key-for-this-benchmark"
CLIENTS = (16, 200)
CASES = {  # clients, whether it is streamed, whether it is large
    "short": (16, False, False),
    "short, streamed": (16, True, False),
    "100,000 tokens and 50 tools, streamed": (16, True, True),
}
CPU_SHARE = 0.1
MORE_THREADS = 4  # for 200 calls, over those for 16
SLOWEST_WAIT = 1.5


async def read_message(reader):
    """The first line and the body of one HTTP message. A client library would cost more CPU than the servers do."""
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines if line)
    if "transfer-encoding" not in headers:
        return first, await reader.readexactly(int(headers.get("content-length", 0)))
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readline()
    return first, body


def tier_reply(stream):
    head = {"id": "chatcmpl-1", "created": 1, "model": "tier"}
    usage = {"prompt_tokens": 12, "completion_tokens": 10, "total_tokens": 22}
    if stream:
        choices = [{"delta": {"content": f"{word} "}} for word in ANSWER.split()]
        choices.append({"delta": {}, "finish_reason": "stop"})
        chunks = [{"choices": [{"index": 0, **choice}]} for choice in choices] + [{"choices": [], "usage": usage}]
        events = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
        kind, body = "text/event-stream", "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    else:
        choice = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
        whole = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        kind, body = "application/json", json.dumps(whole)
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def run_tier(listener, seconds):
    replies = {stream: tier_reply(stream) for stream in (False, True)}

    async def talk(reader, writer):
        try:
            while True:
                _, body = await read_message(reader)
                await asyncio.sleep(seconds)
                writer.write(replies[bool(re.search(rb'"stream": ?true', body))])
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def serve():
        await (await asyncio.start_server(talk, sock=listener, backlog=2048)).serve_forever()

    asyncio.run(serve())


@contextmanager
def tier(seconds):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        process = multiprocessing.get_context("spawn").Process(target=run_tier, args=(listener, seconds))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            process.kill()


@contextmanager
def proxy(command, port, health, folder, **variables):
    words, url = [*command, "--host", "127.0.0.1", "--port", port], f"http://127.0.0.1:{port}{health}"
    with (
        httpx.Client(trust_env=False) as client,
        running(words, Path(folder, f"{port}.log"), lambda: answers(client, url), os.environ | variables) as process,
    ):
        yield port, psutil.Process(process.pid)


def write_policy(folder, url, concurrency):
    price = {"input_per_million": 1, "output_per_million": 2}
    model = {"url": url, "name": "tier", "price": price, "concurrency": concurrency}
    policy = {"cost_unit": "usd", "models": {"tier": model}, "routes": [{"name": "only", "model": "tier"}]}
    path = Path(folder, "policy.yaml")
    path.write_text(json.dumps(policy))
    return path


def kenroute_server(folder, url, concurrency):
    command = [sys.executable, "-m", "kenroute", "serve", "--policy", write_policy(folder, url, concurrency)]
    return proxy(command, 8001, "/health", folder, KENROUTE_API_KEY=KEY)


def litellm_server(folder, url, command):
    model = {"model": "openai/tier", "api_base": url, "api_key": "unused"}
    model |= {"input_cost_per_token": 1e-6, "output_cost_per_token": 2e-6}
    config = Path(folder, "litellm.yaml")
    config.write_text(json.dumps({"model_list": [{"model_name": "tier", "litellm_params": model}]}))
    variables = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MASTER_KEY": KEY, "LITELLM_LOG": "ERROR"}
    return proxy([command, "--config", config], 8002, "/health/liveliness", folder, **variables)


def relay_server(folder, url):
    return proxy([sys.executable, "-m", "benchmarks.support.relay", url], 8003, "/health", folder)


@cache
def agents_request():
    """The fields of an agent's request of 100,000 tokens, 50 tools among them, up to its last message."""
    words = "Return the value of each item in the list, or None if the path has no such name.\n"
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string", "description": words} for n in range(5)}}
    tools = [{"name": f"tool_{n}", "description": words * 4, "parameters": schema} for n in range(50)]
    turns = [{"role": "system", "content": words * 150}, {"role": "user", "content": "Fix the tests."}]
    for n in range(60):
        call = {"id": f"call_{n}", "type": "function", "function": {"name": "tool_1", "arguments": f'{{"p0": "{n}"}}'}}
        turns += [{"role": "assistant", "content": None, "tool_calls": [call]}]
        turns += [{"role": "tool", "tool_call_id": call["id"], "content": f"{n} — {words * 68}"}]
    offered = json.dumps([{"type": "function", "function": tool} for tool in tools])
    return f'"tools": {offered}, "messages": {json.dumps(turns)[:-1]}, '


async def load(port, clients, each, stream=False, is_large=False):
    """Every client sends `each` requests, one after another. Gives the seconds that each request took."""

    async def client(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        waits = []
        for turn in range(each):
            message = {"role": "user", "content": f"Who wrote Dracula? ({number}, {turn})"}
            opening = agents_request() if is_large else '"messages": ['
            body = f'{{"model": "tier", "stream": {json.dumps(stream)}, {opening}{json.dumps(message)}]}}'
            head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\n"
            start = time.perf_counter()
            writer.write(f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            status, reply = await read_message(reader)
            waits.append(time.perf_counter() - start)
            if " 200 " not in status or b"1897" not in reply:
                raise RuntimeError(f"port {port} answered {status}: {reply[:500]!r}")
        writer.close()
        return waits

    return [wait for waits in await asyncio.gather(*map(client, range(clients))) for wait in waits]


def cpu_ms_a_request(server, clients, requests, *form):
    port, process = server

    def spent():
        return sum(sum(one.cpu_times()[:2]) for one in [process, *process.children(recursive=True)])

    before = spent()
    count = len(asyncio.run(load(port, clients, -(-requests // clients), *form)))
    time.sleep(0.2)  # for what a server does after its reply, such as logging the cost
    return (spent() - before) * 1000 / count


def spread(values):
    return {"median": round(statistics.median(values), 3), "range": [round(min(values), 3), round(max(values), 3)]}


def cpu(options, folder):
    report, targets = {}, {}
    with ExitStack() as stack:
        url = stack.enter_context(tier(0.2))
        servers = {"kenroute": stack.enter_context(kenroute_server(folder, url, max(CLIENTS)))}
        servers["relay"] = stack.enter_context(relay_server(folder, url))
        if options.litellm:
            servers["litellm"] = stack.enter_context(litellm_server(folder, url, options.litellm))
        for case, (clients, *form) in CASES.items():
            requests = max(options.requests, 2 * clients)
            times = {name: [] for name in servers}
            for server in servers.values():
                cpu_ms_a_request(server, clients, clients, *form)  # opens connections and finishes imports
            for _ in range(options.rounds):
                for name, server in servers.items():
                    times[name].append(cpu_ms_a_request(server, clients, requests, *form))
            report[case] = {f"{name}_ms": spread(values) for name, values in times.items()}
            for name in servers.keys() - {"kenroute"}:
                ratios = [ours / theirs for ours, theirs in zip(times["kenroute"], times[name], strict=True)]
                report[case][f"over_{name}"] = spread(ratios)
            if options.litellm:
                share = report[case]["over_litellm"]["median"]
                targets[f"{case}: at most {CPU_SHARE} of LiteLLM's CPU time"] = share <= CPU_SHARE
            print(f"  measured {case}: {json.dumps(report[case])}", file=sys.stderr, flush=True)
    return report, targets


def threads(options, folder):
    async def most_threads(router, calls):
        asking = asyncio.gather(*(router.aask(f"Who wrote book {number}?") for number in range(calls)))
        most = 0
        while not asking.done():
            most = max(most, psutil.Process().num_threads())
            await asyncio.sleep(0.02)
        assert {result.answer for result in asking.result()} == {ANSWER}
        return most

    with tier(1) as url, Router(write_policy(folder, url, max(CLIENTS))) as router:
        few, many = (asyncio.run(most_threads(router, calls)) for calls in CLIENTS)
    report = {f"{CLIENTS[0]} calls": few, f"{CLIENTS[1]} calls": many}
    return report, {f"at most {MORE_THREADS} more threads for {CLIENTS[1]} calls": many <= few + MORE_THREADS}


def waits(options, folder):
    with tier(1) as url, kenroute_server(folder, url, 4) as (port, _):
        seconds = asyncio.run(load(port, 16, 4))
    median, slowest = statistics.median(seconds), max(seconds)
    report = {"requests": len(seconds), "median_seconds": round(median, 2), "slowest_seconds": round(slowest, 2)}
    return report, {f"the slowest wait is at most {SLOWEST_WAIT} times the median": slowest <= SLOWEST_WAIT * median}


def measured(options):
    for part in (cpu, threads, waits):
        if options.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                report, targets = part(options, folder)
            yield part.__name__, report, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--litellm", help="the litellm command, from an environment that has litellm[proxy]")
    parser.add_argument("--only", choices=["cpu", "threads", "waits"])
    parser.add_argument("--rounds", type=int, default=3, help="turns of each server in each case")
    parser.add_argument("--requests", type=int, default=160, help="in a turn; each client sends at least two")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    isolate()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]

    report_targets(measured(options), options.json)


if __name__ == "__main__":
    main()
