"""Load on `kenroute serve`, all on loopback. Exits 1 if a target is missed.

    python -m benchmarks.speed.load [--only failures|throughput] [--model NAME] [--json FILE]

failures: rounds of 1,000 requests from 32 clients, half of them streamed, through two scripted tiers. The large one
fails a fifth of its calls. Each reply must be the whole expected answer, an abstention or a well-formed error.
throughput: a real local model with the gate and verification on and 32-token answers, for 1 client and for 16.
During both, another process polls /health, and the server's resident memory is read after each round.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.support.servers import served
from benchmarks.support.timing import TOPICS, report_targets
from benchmarks.support.upstream import Fail, Raw, Say, Stall, Upstream

TOKENS = 32
HUNG_SECONDS = 30
HEALTH_MS = 100
SPEED_UP = 3
GROWTH = 0.05  # of resident memory, from the end of the first round to the end of the last
GOOD = {"small model's answer", "large model's answer", "abstention", "error", "error in the stream"}


def poll_health(port, pipe):
    connection, times = http.client.HTTPConnection("127.0.0.1", port, timeout=HUNG_SECONDS), []
    pipe.send("polling")
    while not pipe.poll(0.05) or not times:
        start = time.perf_counter()
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        times.append((time.perf_counter() - start) * 1000 if response.status == 200 else float("inf"))
    pipe.send(times)


@contextmanager
def watching_health(client, report):
    """In a process of its own, so that the load's threads do not slow the stopwatch."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=poll_health, args=(client.base_url.port, theirs), daemon=True).start()
    theirs.close()
    ours.recv()
    yield
    ours.send("stop")
    times = sorted(ours.recv())
    report["health_ms"] = {
        "polls": len(times),
        "median": round(statistics.median(times), 1),
        "p99": round(times[int(0.99 * len(times))], 1),
        "max": round(times[-1], 1),
    }


def answer_to(question, tier):
    return f"The {tier} tier gives its whole answer to question {question.split()[1]} in one sentence."


def verdict(client, number):
    """What one request came to. Of every ten, three suit the small tier and one fits neither."""
    kind = "easy" if number % 10 < 3 else "long" if number % 10 == 3 else "hard"
    question, stream = f"{kind} {number} " + "padding " * 400 * (kind == "long"), number // 10 % 2 == 0
    body = {"messages": [{"role": "user", "content": question}], "stream": stream}
    start, content = time.monotonic(), b""
    try:
        with client.stream("POST", "/chat/completions", json=body, timeout=HUNG_SECONDS) as response:
            for piece in response.iter_bytes():
                content += piece
                if time.monotonic() - start > HUNG_SECONDS:  # keep-alives would hold off the client's timeout
                    return "hung"
        if response.status_code != 200:
            error = json.loads(content)["error"]
            whole = error["message"] and error["type"] and "x-should-retry" in response.headers
            return "error" if whole and kind == "hard" else "wrong error"
        if stream:
            *events, last = [event[6:] for event in content.split(b"\n\n") if event.startswith(b"data: ")]
            if last != b"[DONE]":
                error = json.loads(last)["error"]
                return "error in the stream" if error["message"] and kind == "hard" else "wrong error"
            choices = [json.loads(event)["choices"][0] for event in events]
            text, finish = "".join(c["delta"].get("content", "") for c in choices), choices[-1]["finish_reason"]
        else:
            choice = json.loads(content)["choices"][0]
            text, finish = choice["message"]["content"], choice["finish_reason"]
    except httpx.TimeoutException:
        return "hung"
    except (httpx.HTTPError, ValueError, LookupError, TypeError):
        return "malformed"
    tier = "small" if kind == "easy" else "large"
    expected, name = ("I don't know.", "abstention") if kind == "long" else (answer_to(question, tier), None)
    return (name or f"{tier} model's answer") if (text, finish) == (expected, "stop") else "wrong text"


def failures(options):
    dice, calls = random.Random(0), []

    def small(request):
        return Say(answer_to(request.question, "small"), logprob=-0.1 if request.question.startswith("easy") else -3)

    def large(request):
        text = answer_to(request.question, "large")
        calls.append(fails := dice.random() < 0.2)
        if not fails:
            return Say(text, delay=0.02)
        cut = Say(text, cut_after=4) if request.body.get("stream") else Raw([b'{"cho'], "application/json", cut=True)
        limited = Fail(429, headers={"retry-after": "0"})
        return dice.choice(
            [Fail(500), Fail(502, "<html>Bad gateway</html>"), limited, Stall(), cut, Raw([b"data: {\n\n"])]
        )

    with Upstream(small, keep=False) as cheap, Upstream(large, keep=False) as dear:
        price = {"input_per_million": 1, "output_per_million": 1}
        shaky = {"retries": 1, "timeout_seconds": 2, "context_tokens": 500, "cooldown_seconds": 1}
        policy = {
            "cost_unit": "usd",
            "models": {
                "small": {"url": cheap.url, "name": "small", "price": price},
                "large": {"url": dear.url, "name": "large", "price": price, **shaky},
            },
            "routes": [
                {"name": "direct", "model": "small", "verify": {"mean_logprob": {"at_least": -0.5}}},
                {"name": "strong", "model": "large"},
            ],
            "operations": {"log": "decisions.jsonl"},
        }
        report = {"requests": options.requests, "clients": options.clients, "rounds": [], "resident_mib": []}
        with served(policy) as (client, process), watching_health(client, report):
            for _ in range(options.rounds):
                start, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
                with ThreadPoolExecutor(options.clients) as pool:
                    counts = Counter(pool.map(lambda number: verdict(client, number), range(options.requests)))
                report["rounds"].append(
                    {"seconds": round(time.perf_counter() - start, 1), **dict(counts.most_common())}
                )
                report["resident_mib"].append(round(process.memory_info().rss / 2**20, 1))
            report["server_cpu_ms_a_request"] = round((sum(process.cpu_times()[:2]) - cpu) * 1000 / options.requests, 1)
    report["large_tier"] = {"calls": len(calls), "failed": sum(calls)}
    sound = all(set(one) - {"seconds"} <= GOOD for one in report["rounds"])
    return report, {"every reply is a whole answer, an abstention or a well-formed error; none hung": sound}


def throughput(options):
    route = {"name": "direct", "model": "small"}
    route |= {"when": {"internal_confidence": {"at_least": 0}}, "verify": {"glu": {"at_least": -1e9}}}  # always hold
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    report = {"model": options.model, "per_second": {"1": [], "16": []}, "resident_mib": []}
    topics, lengths = TOPICS.split(), Counter()

    def ask(number):
        question = f"Write a long essay, number {number + 1}, on the history of {topics[number % len(topics)]}."
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": TOKENS}
        reply = client.post("/chat/completions", json=body, timeout=300).raise_for_status().json()
        return reply["usage"]["completion_tokens"]

    def rate(clients):
        count, first, start = clients * options.each, lengths.total(), time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            lengths.update(pool.map(ask, range(first, first + count)))
        return round(count / (time.perf_counter() - start), 3)

    with served({"models": {"small": {"hf": model}}, "routes": [route]}) as (client, process):
        ask(0)  # fills the caches of the fixed prompts
        with watching_health(client, report):
            for _ in range(options.rounds):
                for clients, rates in report["per_second"].items():
                    rates.append(rate(int(clients)))
                report["resident_mib"].append(round(process.memory_info().rss / 2**20, 1))
    ratios = [round(many / one, 2) for one, many in zip(*report["per_second"].values(), strict=True)]
    report |= {"speed_up": ratios, "answers_by_length": dict(lengths)}
    return report, {
        f"every answer has {TOKENS} tokens": set(lengths) == {TOKENS},
        f"16 clients get at least {SPEED_UP} times the throughput of one (median)": statistics.median(ratios)
        >= SPEED_UP,
    }


def measured(options):
    for part in (failures, throughput):
        if options.only not in (None, part.__name__):
            continue
        report, targets = part(options)
        first, *_, last = report["resident_mib"]
        targets[f"/health always answers within {HEALTH_MS} ms"] = report["health_ms"]["max"] <= HEALTH_MS
        targets[f"memory grows by under {GROWTH:.0%} after the first round"] = last < first * (1 + GROWTH)
        yield part.__name__, report, targets


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["failures", "throughput"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="at least 2, to compare memory")
    parser.add_argument("--requests", type=int, default=1000, help="in each round of failures")
    parser.add_argument("--clients", type=int, default=32, help="in failures")
    parser.add_argument("--each", type=int, default=2, help="requests from each client in each round of throughput")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.rounds < 2 or min(options.requests, options.clients, options.each) < 1:
        parser.error("give at least 2 rounds, and 1 or more of everything else")

    report_targets(measured(options), options.json)


if __name__ == "__main__":
    main()
