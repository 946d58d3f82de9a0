"""Keys, limits, clients that leave, loading and draining."""

import gc
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.support.upstream import Say, Stall, Upstream, dead_url
from kenroute.calls import Call
from kenroute.messages.queries import Query
from kenroute.records import Result
from kenroute.serving.settings import digest_of, key_digest
from tests.serving.harness import ASK, command, serving, until
from tests.support.commands import kenroute
from tests.support.tiers import write_policy

KEY = "a-key-for-this-test"


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for variable in ("KENROUTE_API_KEY", "RAY_ADDRESS"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def idle(tmp_path):
    return write_policy(tmp_path, {"only": dead_url()})


def raw_request(client, body, length=None):
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=30)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_a_key_guards_all_but_health(tmp_path):
    with Upstream() as tier, serving(write_policy(tmp_path, {"t": tier.url}), key=KEY, key_digest=digest_of(KEY)) as c:
        assert c.chat().choices and "authorization" not in tier.requests[0].headers
        for wrong in ("", "Bearer", "Bearer wrong", KEY, f"Basic {KEY}"):
            headers = {"authorization": wrong}
            replies = [c.http.post(path, json=ASK, headers=headers) for path in ("/v1/chat/completions", "/v1/decide")]
            replies += [c.http.get(path, headers=headers) for path in ("/v1/models", "/v1/models/m", "/metrics")]
            assert {(r.status_code, r.json()["error"]["code"]) for r in replies} == {(401, "invalid_api_key")}
            assert c.http.get("/health", headers=headers).json() == {"status": "ready"}
        assert tier.count == 1


def test_a_drain_reads_left_streams_for_their_usage(tmp_path, monkeypatch):
    limits = {"max_cost_per_period": 100, "ledger": "spend.json"}
    with Upstream(Say(delay=1.5)) as tier, serving(write_policy(tmp_path, {"t": tier.url}, limits=limits)) as client:
        with raw_request(client, json.dumps(ASK | {"stream": True}).encode()):
            until(lambda: tier.count)
        drained = threading.Event()
        monkeypatch.setattr("kenroute.Router.close", lambda *_: drained.set())
        client.server.stop()
        assert drained.wait(10)
        until(lambda: "open" not in (tmp_path / "spend.json").read_text(), 0.5)
    assert max(json.loads((tmp_path / "spend.json").read_text())["spent"].values()) == pytest.approx(0.02)


def test_without_a_key_a_web_page_cannot_call(idle):
    with serving(idle) as client:
        response = client.http.post("/v1/decide", json=ASK, headers={"origin": "null"})
    assert response.status_code == 403 and "KENROUTE_API_KEY" in response.text


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid"])
@pytest.mark.parametrize("more", [[], ["--replicas", 2]])
def test_another_address_needs_a_key(idle, monkeypatch, host, more):
    monkeypatch.setattr("kenroute.serving.server.listen", lambda *_: pytest.fail("it went on to listen"))
    monkeypatch.setenv("KENROUTE_API_KEY", " ")
    done = kenroute("serve", "--policy", idle, "--host", host, *more)
    assert done.code == 2 and "KENROUTE_API_KEY" in done.err


def test_loopback_needs_no_key_but_a_running_cluster_does():
    assert [key_digest(host) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    with pytest.raises(ValueError, match="KENROUTE_API_KEY"):
        key_digest("127.0.0.1", on_cluster=True)


def test_reasons_not_to_start(tmp_path, idle, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = kenroute("serve", "--policy", idle, "--port", taken.getsockname()[1])
    assert done.code == 2 and "--port" in done.err
    done = kenroute("serve", "--policy", idle, "--replicas", 3, "--max-replicas", 2)
    assert done.code == 2 and "below --replicas" in done.err
    keyless = write_policy(tmp_path, {"only": {"url": dead_url(), "api_key_env": "UNSET_TIER_KEY"}})
    done = kenroute("serve", "--policy", keyless, "--port", 0)
    assert done.code == 1 and "UNSET_TIER_KEY" in done.err and "ready" not in done.err
    for module in ("kenroute.cli.serve", "kenroute.router.operations.cluster"):
        monkeypatch.setattr(f"{module}.find_spec", lambda name: None)
    for more, extra in (([], "serve"), (["--replicas", 1], "ray")):
        done = kenroute("serve", "--policy", idle, *more)
        assert done.code == 1 and f"kenroute[{extra}]" in done.err


def test_health_waits_for_the_models(idle, monkeypatch):
    loaded = threading.Event()
    monkeypatch.setattr("kenroute.Router.load", lambda router: loaded.wait())
    with serving(idle, ready=False) as client:
        health, reply = client.http.get("/health"), client.post()
        assert (health.status_code, health.json()) == (503, {"status": "loading"})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        loaded.set()
        until(lambda: client.http.get("/health").status_code == 200)


def test_a_large_body_gets_413_and_a_slow_one_408(idle):
    with serving(idle, max_body_bytes=1000, upload_seconds=0.2) as client:
        with raw_request(client, b"", length=10**12) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        chunked = client.http.post("/v1/decide", content=iter([b" " * 600] * 2))
        assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, "request_too_large")
        assert client.post(user="u" * 3_000_000).status_code == 413
        with raw_request(client, b"{", length=10) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 408")
        assert client.http.post("/v1/decide", content=json.dumps(ASK).ljust(1000)).status_code == 200


def test_a_full_queue_gets_429_and_its_requests_all_run_at_once(tmp_path):
    go, size = threading.Event(), 48  # more than any default thread pool
    with (
        Upstream(Say(hold=go)) as tier,
        ThreadPoolExecutor(size) as pool,
        serving(write_policy(tmp_path, {"t": {"url": tier.url, "concurrency": 64}}), max_queue=size) as client,
    ):
        held = [pool.submit(client.post) for _ in range(size)]
        until(lambda: tier.count == size)
        full = client.post()
        assert (full.status_code, full.json()["error"]["code"]) == (429, "queue_full")
        assert (full.headers["retry-after"], full.headers["x-should-retry"]) == ("1", "true")
        assert client.http.get("/health").status_code == 200
        go.set()
        assert {future.result().status_code for future in held} == {200} == {client.post().status_code}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(tmp_path, stream):
    with (
        Upstream(Stall()) as small,
        Upstream() as large,
        serving(write_policy(tmp_path, {"small": small.url, "large": large.url}, ["small"])) as client,
    ):
        with raw_request(client, json.dumps(ASK | {"stream": stream}).encode()):
            assert small.arrived.wait(30)
        assert small.dropped.wait(30)
        until(lambda: client.metric("kenroute_errors_total", type="Cancelled"))
        assert client.metric("kenroute_http_responses_total", status="499") == 1
        assert client.metric("kenroute_queue_length") == large.count == 0


def test_eight_requests_with_a_budget_for_one(tmp_path):
    limits = {"max_cost_per_period": 0.25, "period": "month", "ledger": "spend.json"}
    with Upstream(Say(usage=(10, 50))) as tier, ThreadPoolExecutor(8) as pool:
        policy = write_policy(tmp_path, {"t": tier.url}, limits=limits, generation={"max_tokens": 50})
        with serving(policy) as client:
            replies = list(pool.map(lambda _: client.post(), range(8)))
        assert sorted(reply.status_code for reply in replies) == [200] + [429] * 7
        with serving(policy) as restarted:
            refused = restarted.post()
    assert refused.json()["error"]["type"] == "insufficient_quota" and int(refused.headers["retry-after"]) > 0
    assert tier.count == 1


def test_requests_leave_nothing_behind(tmp_path):
    def alive():
        gc.collect()
        return sum(type(one) in (Call, Query, Result) for one in gc.get_objects())

    with Upstream(keep=False) as tier, serving(write_policy(tmp_path, {"t": tier.url})) as client:
        before = alive()
        for number in range(100):
            client.post(stream=number % 2 == 0, n=1 + (number % 10 == 0))
        assert tier.count == 90 and alive() - before < 10


def test_requests_that_outlast_the_drain_are_told_to_retry(tmp_path):
    with (
        Upstream(Stall()) as tier,
        ThreadPoolExecutor(1) as pool,
        serving(write_policy(tmp_path, {"t": tier.url}), drain_seconds=0, keep_alive_seconds=0.01) as client,
    ):
        plain, stream = pool.submit(client.post), client.chat(stream=True)
        until(lambda: tier.count == 2)
        client.server.stop()
        with pytest.raises(openai.APIError, match="try again"):
            list(stream)
        assert (plain.result().status_code, plain.result().headers["x-should-retry"]) == (503, "true")


def test_sigterm_drains(tmp_path):
    go = threading.Event()
    with Upstream(Say("Bram Stoker", hold=go)) as tier, ThreadPoolExecutor(2) as pool:
        policy = write_policy(tmp_path, {"t": tier.url}, operations={"log": "log.jsonl"})
        with command(tmp_path, "--policy", policy, env={"KENROUTE_API_KEY": KEY}) as client:
            assert client.http.get("/v1/models", headers={"authorization": ""}).status_code == 401
            plain = pool.submit(client.chat)
            streamed = pool.submit(lambda: list(client.chat(stream=True)))
            until(lambda: tier.count == 2)
            client.process.send_signal(signal.SIGTERM)
            until(lambda: "draining 2 requests" in client.log.read_text())
            with pytest.raises((openai.APIConnectionError, openai.InternalServerError)):
                client.chat()
            go.set()
            assert plain.result().choices[0].message.content == "Bram Stoker"
            assert streamed.result()[-1].kenroute["answer"] == "Bram Stoker"
            assert client.process.wait(30) == 0
    logged = (tmp_path / "log.jsonl").read_text()
    assert len(logged.splitlines()) == 2 and KEY not in logged + client.log.read_text()
    assert "Traceback" not in client.log.read_text()
