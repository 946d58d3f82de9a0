"""Limits come before the work, and one caller's load leaves the others their share."""

import base64
import gzip
import itertools
import json
import socket

import pytest

from benchmarks.support.upstream import Fail, Raw, Upstream, event
from kenroute.messages.bodies import MAX_DEPTH, MAX_VALUES
from kenroute.recent import Recent
from kenroute.serving import exchange
from kenroute.serving.apis.stored import Stored
from tests.serving.harness import ASK, serving, until
from tests.support.tiers import write_policy

PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/decide"]


@pytest.fixture
def alone(tmp_path):
    with Upstream("ok") as provider, serving(write_policy(tmp_path, {"a": provider.url})) as client:
        client.provider = provider
        yield client


def respond(client, input, **fields):
    return client.http.post("/v1/responses", json={"input": input, **fields})


def test_the_largest_group_forgets_what_was_used_longest_ago():
    recent = Recent(3500)
    recent.put("small", "s", 10)
    recent.put("another's", "o", 1000, owner="other")
    for name in "ab":
        recent.put(name, name, 1000)
    recent.get("a")
    recent.put("c", "c", 1000)
    recent.put("too large", "x", 3501)
    kept = [recent.get(name) for name in ("small", "another's", "a", "b", "c", "too large")]
    assert kept == ["s", "o", "a", None, "c", None]


@pytest.mark.parametrize(("is_chain", "turns"), [(True, 12), (False, 200)])
def test_large_turns_leave_the_responses_of_others(is_chain, turns):
    stored, previous = Stored(max_bytes=64_000), None
    stored.put("resp_other", None, ["Hi"], [], "one address")
    for number in range(turns):
        stored.put(f"resp_{number}", previous, ["x" * 2000], [], "one address")
        previous = f"resp_{number}" if is_chain else None
    assert stored.expanded("resp_other", []) == (["Hi"], [])
    assert len(stored.expanded(f"resp_{turns - 1}", [])[0]) == (turns if is_chain else 1)


def test_what_references_name_is_measured_before_it_is_put_back(alone):
    alone.provider.steps = ["word " * 12_000]
    item = respond(alone, "Say much.").json()["output"][0]["id"]
    refused = respond(alone, [{"id": item}] * 20_000)
    assert refused.status_code == 400 and "bytes of stored items" in refused.text


def test_a_providers_own_id_names_nothing_here_and_goes_back_to_it(tmp_path):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "private"}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}
    with Upstream(Fail(200, {"output": [thought, said]})) as provider:
        policy = write_policy(tmp_path, {"a": {"url": provider.url, "api": "responses"}})
        with serving(policy) as client:
            question = {"role": "user", "content": "Who?"}
            first = respond(client, [question]).json()
            assert respond(client, [question, {"id": "rs_1"}, question]).status_code == 400
            assert respond(client, [question], previous_response_id=first["id"]).status_code == 200
    assert provider.requests[-1].body["input"][1] == thought


@pytest.mark.parametrize("path", PATHS)
def test_a_body_of_a_costly_shape_is_refused(alone, path):
    def post(field, **options):
        return alone.http.post(path, content=b'{"messages": [], "x": %s}' % field, **options)

    for value in (b"[]", b"0", b'""'):
        assert post(b"[%s]" % b",".join([value] * (3 * MAX_VALUES))).status_code == 413
    for depth in (MAX_DEPTH + 1, 900, 100_000):
        assert "levels deep" in post(b"[" * depth + b"]" * depth).text
    packed = alone.http.post(path, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})
    assert packed.status_code == 415 and alone.provider.count == 0


def test_brackets_and_commas_in_text_count_for_nothing(alone):
    text = '\\"[{,' * (MAX_VALUES + MAX_DEPTH) + "\\"
    assert alone.post(messages=[{"role": "user", "content": text}]).status_code == 200
    assert alone.provider.requests[-1].question == text


def test_state_is_not_multiplied_by_calls_that_share_an_id(alone):
    state = json.dumps({"calls": {"a": {"signature": "s" * 1000}}}).encode()
    thought = {"type": "reasoning", "encrypted_content": "kenroute1." + base64.urlsafe_b64encode(state).decode()}
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    assert respond(alone, [{"role": "user", "content": "Who?"}, thought, *[call] * 100]).status_code == 200
    assert json.dumps(alone.provider.requests[-1].body).count("s" * 1000) == 1


@pytest.mark.parametrize("field", ["tools", "documents", "stop"])
def test_long_lists_are_refused(alone, field):
    refused = alone.post(**{field: [{} if field == "tools" else "a"] * 10_001})
    assert refused.status_code == 400 and "the limit is 10,000" in refused.text


@pytest.mark.parametrize("sends_all", [True, False])
def test_a_client_that_never_reads_or_never_sends_loses_its_place_at_the_deadline(tmp_path, sends_all):
    flood = Raw(itertools.repeat(event({"content": "word " * 20_000}), 200))
    body = json.dumps(ASK | {"stream": True}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: here\r\ncontent-length: %d\r\n\r\n" % len(body)
    with Upstream(lambda request: flood if request.body.get("stream") else "ok") as provider:
        policy = write_policy(tmp_path, {"a": provider.url}, limits={"deadline_seconds": 2})
        with serving(policy, max_queue=1, upload_seconds=600) as client, socket.socket() as idle:
            idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            idle.connect(("127.0.0.1", client.port))
            idle.sendall(head + body * sends_all)
            until(lambda: client.metric("kenroute_queue_length"))
            assert until(lambda: not client.metric("kenroute_queue_length"))
            assert client.post().status_code == 200


def test_only_what_holds_or_names_many_bytes_is_read_on_a_thread(alone, monkeypatch):
    threads, in_thread = [], exchange.in_thread
    monkeypatch.setattr(exchange, "in_thread", lambda work: threads.append(work) or in_thread(work))
    short = respond(alone, "Hi").json()["id"]
    assert respond(alone, "More", previous_response_id=short).status_code == 200 and not threads
    long = respond(alone, "word " * 20_000, metadata={"note": " " * 2**20}).json()["id"]
    assert respond(alone, "More", previous_response_id=long).status_code == 200 and len(threads) == 2
