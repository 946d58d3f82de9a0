"""A route with `abstain: true`."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.support.upstream import Fail, Upstream
from kenroute import Router
from kenroute.errors import InputError, PolicyError, RemoteError, Unsupported
from kenroute.evaluation.recording import record
from kenroute.evaluation.runs.run import Run
from kenroute.integrations.litellm import RoutingPlugin
from kenroute.policies.documents_first import documents_first
from kenroute.policies.loading import load_policy
from kenroute.signals.signal import Key
from tests.support.commands import kenroute
from tests.support.tiers import write_policy

GUARD = {"name": "too-long", "abstain": True, "when": {"prompt_bytes": {"at_least": 20}}}
ANSWER = {"name": "a", "model": "a"}
LONG = "Who founded the town of Veldmark?"


@pytest.fixture
def server():
    with Upstream("Millers") as running:
        yield running


@pytest.fixture
def policy(tmp_path, server):
    return lambda *routes, **keys: write_policy(tmp_path, {"a": server.url}, routes=list(routes), **keys)


def test_it_generates_nothing_and_ends_the_walk(policy, server):
    with Router(policy(GUARD, ANSWER)) as router:
        result = router.ask(LONG, max_tokens=500)
        assert (result.action, result.route, result.answer) == ("abstain", None, "I don't know.")
        assert [(step.route, step.outcome) for step in result.steps] == [("too-long", "accepted")]
        assert router.decide(LONG).action == "abstain" and server.count == 0
        assert (router.ask("Who?").action, router.ask(LONG, route="a").answer) == ("answer", "Millers")
        with pytest.raises(InputError, match="'too-long' abstains"):
            router.ask("Who?", route="too-long")


def test_it_hides_neither_an_outage_nor_a_query_that_no_route_can_take(tmp_path, policy):
    with Upstream(Fail(503)) as down:
        path = write_policy(tmp_path, {"a": {"url": down.url, "retries": 0}}, routes=[ANSWER, GUARD])
        with Router(path) as router, pytest.raises(RemoteError):
            router.ask(LONG)
    with Router(policy(GUARD, ANSWER | {"retriever": "d"}, retrievers={"d": {}})) as router, pytest.raises(Unsupported):
        router.ask("Who?")


@pytest.mark.parametrize(
    ("routes", "keys", "words"),
    [
        ([GUARD], {}, "every route abstains"),
        ([GUARD | {"model": "a"}, ANSWER], {}, "remove `model`"),
        ([GUARD | {"when": {}}, ANSWER], {}, "give it a `when`"),
        ([GUARD | {"when": {"advantage": {"below": 0}}}, ANSWER], {}, "gives none"),
        ([{"name": "a"}], {}, "'model' is missing"),
        ([GUARD, ANSWER], {"operations": {"log": "log.jsonl", "shadow": "too-long"}}, "'too-long' abstains"),
        ([GUARD, ANSWER], {"operations": {"audit": {"share": 1, "route": "too-long"}}}, "'too-long' abstains"),
    ],
)
def test_what_it_cannot_do_is_refused(policy, routes, keys, words):
    with pytest.raises(PolicyError, match=words):
        load_policy(policy(*routes, **keys))


def test_documents_do_not_pass_one_at_the_head(policy):
    arranged = documents_first(load_policy(policy(GUARD, ANSWER)))
    assert [route.name for route in arranged.routes] == ["too-long", "a+docs", "a"]
    assert documents_first(arranged) is arranged


def test_check_lists_it():
    assert "unknown-code: abstain; when coverage" in kenroute("check", "default").out


async def test_the_plug_in_falls_back_to_a_route_with_a_model(tmp_path, server):
    routes = [GUARD, ANSWER, {"name": "b", "model": "b"}]
    plugin = RoutingPlugin(write_policy(tmp_path, {"a": server.url, "b": server.url}, routes=routes))
    names = [spec.model_name for spec in plugin.router.policy.models.values()]
    messages = [{"role": "user", "content": LONG}]
    context = await plugin.run(
        SimpleNamespace(candidate_models=names, structured_messages=messages, signals={}, metadata={})
    )
    assert (context.candidate_models, context.signals["kenroute"]["action"]) == (names[1:], "abstain")


def test_a_run_keeps_its_signals_and_no_answers(tmp_path, policy):
    (data := tmp_path / "q.jsonl").write_text(json.dumps({"question": LONG, "answer": "Millers"}))
    guard = GUARD | {"when": {"structured": {"at_least": 1}}}
    summary = record(data, out=tmp_path / "run", policy=policy(ANSWER, guard), budget=9, reference=True)
    assert list(summary["routes"]) == ["a"] and Run.open(tmp_path / "run").readings[Key("structured")]
