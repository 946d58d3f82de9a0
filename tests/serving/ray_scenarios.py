"""What test_ray.py runs inside its network namespace. Nothing imports Ray before the isolation is confirmed."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NOT_ISOLATED = 77


def confirm_isolation(outer_namespace):
    def leave(why):
        print(f"Ray was not started: {why}", file=sys.stderr)
        sys.exit(NOT_ISOLATED)

    if not outer_namespace.startswith("net:") or os.readlink("/proc/self/ns/net") == outer_namespace:
        leave("this is not a network namespace of the test's own")
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        leave(f"the namespace has other interfaces: {others}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    routes = json.loads(subprocess.run(["ip", "-json", "route", "show", "table", "all"], capture_output=True).stdout)
    if outward := [route for route in routes if route.get("dev") != "lo" or route.get("table") != "local"]:
        leave(f"the namespace has routes: {outward}")


def replicas(folder, policy):
    from tests.serving.harness import ASK, command, until

    options = ("--policy", policy, "--replicas", 1, "--max-replicas", 2, "--max-queue", 8)
    with command(folder, *options, env={"KENROUTE_API_KEY": "a-key"}, seconds=400) as client:
        expected = client.chat().choices[0].message.content
        assert expected == "".join(chunk.choices[0].delta.content or "" for chunk in client.chat(stream=True))
        assert expected == client.openai.responses.create(model="any", input=ASK["messages"]).output_text
        assert expected == client.anthropic.messages.create(**ASK, max_tokens=8).content[0].text
        assert client.http.get("/health").json() == {"status": "ready"}
        assert client.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
        assert client.post(n=2).json()["error"]["param"] == "n"

        answers, stop, working = [], threading.Event(), {}
        retrying = client.openai.with_options(max_retries=2)

        def keep_asking():
            while not stop.is_set():
                reply = retrying.chat.completions.create(**ASK)
                answers.append(reply.choices[0].message.content)

        def seen(count, metric="kenroute_actions_total"):
            """Each scrape reaches one replica, whose label ends in its process id."""
            for asker in askers:
                if asker.done():
                    asker.result()
            for sample in client.samples():
                if sample.name == metric:
                    working[int(sample.labels["replica"].rpartition("-")[2])] = time.monotonic()
            return len(working) >= count

        with ThreadPoolExecutor(7) as pool:
            askers = [pool.submit(keep_asking) for _ in range(7)]
            try:
                until(lambda: seen(2), 300)
                os.kill(next(iter(working)), signal.SIGKILL)
                at_kill = len(answers)
                until(lambda: len(answers) > at_kill + 20 or any(asker.done() for asker in askers), 120)
            finally:
                stop.set()
        for asker in askers:
            asker.result()
        assert set(answers) == {expected}
        print(f"{len(answers)} answers, {at_kill} of them before the kill", flush=True)
        until(lambda: seen(3, "kenroute_policy_info"), 600)  # its replacement

        with ThreadPoolExecutor(1) as pool:
            last = pool.submit(client.chat, max_tokens=200)
            until(lambda: last.done() or client.metric("kenroute_queue_length"))
            client.process.send_signal(signal.SIGTERM)
            assert last.result().choices[0].finish_reason in ("stop", "length")
        assert client.process.wait(120) == 0, client.log.read_text()


def ports(folder):
    """Every port is on loopback, or refuses a call that lacks Ray's token."""
    import grpc

    from benchmarks.support.upstream import Upstream
    from tests.serving.harness import command
    from tests.support.tiers import write_policy

    with Upstream("ok") as model:
        options = ("--policy", write_policy(folder, {"a": model.url}), "--replicas", 1)
        with command(folder, *options, env={"RAY_AUTH_MODE": "disabled"}, seconds=400) as client:
            assert client.chat().choices[0].message.content == "ok"
            listing = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
            print(listing, flush=True)
            for line in listing.splitlines():
                host, _, port = line.split()[3].rpartition(":")
                if "127.0.0.1" in host or host == "[::1]":
                    continue
                with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                    error = channel.unary_unary("/ray.serve.ASGIService/HandleRequest").future(b"", 20).exception()
                assert error and error.code() == grpc.StatusCode.UNAUTHENTICATED, (line, error)


def reloaded(folder):
    from benchmarks.support.upstream import Upstream
    from tests.serving.harness import command, until
    from tests.support.tiers import write_policy

    with Upstream("old") as old, Upstream("new") as new:
        policy = write_policy(folder, {"a": old.url}, operations={"log": "log.jsonl"})
        with command(folder, "--policy", policy, "--replicas", 1, seconds=400) as client:
            assert client.http.post("/v1/feedback", json={"id": client.chat().id, "score": 1}).status_code == 200
            write_policy(folder, {"a": new.url})
            client.process.send_signal(signal.SIGHUP)
            until(lambda: client.chat().choices[0].message.content == "new", 300)


def sharded(folder, policy):
    import numpy as np

    from kenroute.evaluation.runs.run import Run
    from tests.support.commands import kenroute

    data = folder / "questions.jsonl"
    data.write_text(
        "".join(json.dumps({"question": f"What is {n % 11} {'and ' * (n % 11)}?"}) + "\n" for n in range(14))
    )

    def record(name, *more):
        done = kenroute("record", data, "--policy", policy, "--out", folder / name, "--reference", *more)
        assert done.code == 0, done.err
        return Run.open(folder / name)

    plain = record("plain")
    record("sharded", "--limit", 3)  # so that the workers also have something to resume
    run = record("sharded", "--ray-workers", 2)
    assert run.rows == plain.rows and run.grades == plain.grades and len(run.rows) == 14
    assert run.readings.keys() == plain.readings.keys() and len(plain.readings) > 5
    for route in ("direct", "strong"):
        assert len(run.drafts[route]) == 11
        for query, draft in plain.drafts[route].items():
            assert (run.drafts[route][query].tokens, run.drafts[route][query].text) == (draft.tokens, draft.text)
    for key, readings in plain.readings.items():
        for query, reading in readings.items():
            value = run.readings[key][query].value
            if isinstance(reading.value, Exception):
                assert str(value) == str(reading.value)
            else:
                np.testing.assert_allclose(value, reading.value, atol=1e-4, rtol=1e-4, err_msg=str(key))
    assert sum("draft" in entry for entry in run.journal.entries()) == 22  # none was generated twice


def paid(folder):
    from benchmarks.support.upstream import Upstream
    from tests.support.commands import kenroute
    from tests.support.tiers import write_policy

    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": f"Is it {n}?", "answer": "ok"}) + "\n" for n in range(60)))
    with Upstream() as server:
        limits = {"max_cost_per_request": 0.2, "max_cost_per_period": 9, "ledger": "spend.json"}
        policy = write_policy(folder, {"only": server.url}, generation={"max_tokens": 10}, limits=limits)
        words = ["record", data, "--policy", policy, "--out", folder / "run", "--ray-workers", 2]
        assert kenroute(*words).code == 2 and server.count == 0
        done = kenroute(*words, "--budget", 0.8)
    spent = max(json.loads((folder / "spend.json").read_text())["spent"].values())
    assert done.code == 0 and "unfinished" in done.err, done.err
    assert 0.5 < spent <= 0.8 + 1e-9 and abs(spent - 0.02 * server.count) < 1e-9, (spent, server.count)


if __name__ == "__main__":
    confirm_isolation(sys.argv[1])
    for number in (signal.SIGTERM, signal.SIGALRM):  # a namespace's first process ignores signals with no handler
        signal.signal(number, lambda *_: os._exit(1))
    signal.alarm(900)
    {"replicas": replicas, "ports": ports, "reloaded": reloaded, "sharded": sharded, "paid": paid}[sys.argv[2]](
        *map(Path, sys.argv[3:])
    )
