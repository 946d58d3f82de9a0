"""Second opinions, on loopback servers."""

import json
import threading

import pytest

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import Router
from kenroute.errors import KenrouteError, PolicyError
from tests.support.tiers import write_policy

AGREES = {"agreement": {"at_least": 1}}
ROUTES = [
    {"name": "cheap", "model": "a", "second_opinions": ["b"], "verify": AGREES},
    {"name": "other", "model": "b"},
]


@pytest.fixture
def pool(tmp_path):
    opened = []

    def make(step, routes=ROUTES, **keys):
        opened.append(server := Upstream(step))
        tiers = {name: {"url": server.url, "name": name, "retries": 0} for name in "abc"}
        opened.append(router := Router.from_yaml(write_policy(tmp_path, tiers, routes=routes, **keys)))
        return router, server

    yield make
    for one in reversed(opened):
        one.close()


def by_model(**steps):
    return lambda request: steps[request.body["model"]]


def test_opinions_are_asked_at_the_same_time_and_billed(pool):
    both = threading.Barrier(2, timeout=20)

    def step(request):
        both.wait()
        return '{"reasoning": "6 x 7", "answer": "42"}' if request.body["model"] == "a" else r"So \boxed{42}."

    router, server = pool(step, ROUTES[:1])
    result = router.ask("What is 6 x 7?")
    assert (result.route, result.verified, result.signals["agreement"]) == ("cheap", True, 1.0)
    assert result.cost.parts == {"answer:cheap": 0.02, "answer:b": 0.02} and result.usage.output_tokens == 10
    assert server.requests[0].body["messages"] == server.requests[1].body["messages"]


def test_a_later_route_reuses_the_opinion_and_only_its_text_is_streamed(pool):
    router, server = pool(by_model(a="Lyon", b="Paris"))
    stream = router.stream("What is the capital of France?")
    assert "".join(stream) == "Paris"
    assert (stream.result.route, stream.result.cost.total, server.count) == ("other", 0.04, 2)


def test_an_earlier_draft_is_a_free_opinion_and_agreement_is_a_share(pool):
    last = {"name": "third", "model": "c", "second_opinions": ["a", "b"], "verify": {"agreement": {"at_least": 0.5}}}
    router, server = pool(by_model(a="Lyon", b="Paris", c="It is Paris."), [ROUTES[0], last])
    result = router.ask("What is the capital of France?")
    assert (result.route, result.signals["agreement"], server.count) == ("third", 0.5, 3)


def test_a_route_with_another_prompt_is_asked_anew(pool):
    router, server = pool(by_model(a="1", b="2"), [ROUTES[0], ROUTES[1] | {"generation": {"system": "Think."}}])
    assert router.ask("One or two?").route == "other" and server.count == 3


@pytest.mark.parametrize(("theirs", "route"), [({"b": 2, "a": 1}, "cheap"), ({"a": 1, "b": 3}, "other")])
def test_tool_calls_are_compared_by_their_arguments(pool, theirs, route):
    calls = {"a": {"a": 1, "b": 2}, "b": theirs}
    router, _ = pool(by_model(**{m: Say(None, tool_calls=[("add", json.dumps(c))]) for m, c in calls.items()}))
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    assert router.ask("Add them", tools=tools).route == route


def test_an_opinion_that_is_down_is_an_outage_and_not_a_disagreement(pool):
    steps = by_model(a="Paris", b=Fail(500), c="Paris!")
    router, server = pool(steps, [*ROUTES, {"name": "last", "model": "c"}])
    result = router.ask("What is the capital of France?")
    assert [step.outcome for step in result.steps] == ["failed", "failed", "accepted"] and server.count == 3
    with pytest.raises(KenrouteError, match="agreement cannot be computed"):
        pool(steps, ROUTES[:1])[0].ask("What is the capital of France?")


def test_shadow_mode_reuses_the_served_answer_as_an_opinion(pool, tmp_path):
    router, server = pool(by_model(a="Paris", b="Paris"), operations={"shadow": "other", "log": "log.jsonl"})
    assert router.ask("What is the capital of France?").route == "other"
    router.close()
    assert json.loads((tmp_path / "log.jsonl").read_text())["shadow"]["route"] == "cheap" and server.count == 2


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"second_opinions": ["bb"]}, "did you mean 'b'"),
        ({"second_opinions": ["a"]}, "asked twice"),
        ({"second_opinions": []}, r"second_opinions: \[other\]"),
        ({"verify_after": 8}, "whole answer"),
    ],
)
def test_a_wrong_use_is_refused_with_its_fix(pool, keys, fix):
    with pytest.raises(PolicyError, match=fix):
        pool("ok", [ROUTES[0] | keys])
