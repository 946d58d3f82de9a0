"""Reloading a policy, and feedback over HTTP."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support.upstream import Say, Upstream
from tests.serving.harness import ASK, command, serving, until
from tests.support.tiers import write_policy


def test_sighup_swaps_the_policy_under_a_request_and_a_bad_file_leaves_it(tmp_path):
    go = threading.Event()
    with Upstream(Say("old", hold=go)) as old, Upstream("new") as new, ThreadPoolExecutor() as callers:
        policy = write_policy(tmp_path, {"only": old.url})
        with command(tmp_path, "--policy", policy) as client:
            under_way = callers.submit(client.chat)
            assert old.arrived.wait(10)
            write_policy(tmp_path, {"only": new.url})
            client.process.send_signal(signal.SIGHUP)
            until(lambda: "reloaded" in client.log.read_text())
            assert client.chat().choices[0].message.content == "new"
            go.set()
            assert under_way.result().choices[0].message.content == "old"
            policy.write_text("routes: [")
            client.process.send_signal(signal.SIGHUP)
            until(lambda: "not reloaded" in client.log.read_text())
            assert client.chat().choices[0].message.content == "new"
            assert len([sample for sample in client.samples() if sample.name == "kenroute_policy_info"]) == 1


@pytest.fixture
def logging(tmp_path):
    with Upstream(Say("ok", usage=(100, 5), cache=(60, 0))) as tier:
        policy = write_policy(tmp_path, {"only": tier.url}, operations={"log": "log.jsonl"})
        with serving(policy) as client:
            yield client


def test_feedback_takes_the_id_of_a_reply_in_any_api(tmp_path, logging):
    ids = [
        logging.chat().id,
        logging.openai.responses.create(model="any", input="Hi").id,
        logging.anthropic.messages.create(**ASK, max_tokens=9).id,
    ]
    for reply_id in ids:
        assert logging.http.post("/v1/feedback", json={"id": reply_id, "score": 0.25}).status_code == 200
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(line["id"], line["score"]) for line in lines[3:]] == [(line["id"], 0.25) for line in lines[:3]]
    assert logging.metric("kenroute_model_tokens_total", model="only-model", route="only", kind="cached") == 180


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"[]", 400), (b"{", 400), (b'{"score": 1}', 400), (b'{"id": "%s"}' % (b"a" * 32), 400), (b" " * 70_000, 413)],
    ids=range(5),
)
def test_bad_feedback_gets_an_error_in_the_apis_form(logging, body, status):
    response = logging.http.post("/v1/feedback", content=body)
    assert response.status_code == status and response.json()["error"]["message"]
