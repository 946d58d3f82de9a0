"""A hand-written pool keeps a conversation where its cache is."""

import pytest

from benchmarks.support import agents
from benchmarks.support.caching import Hosted, priced, served
from benchmarks.support.upstream import Fail
from kenroute import Router

PRICES = {"cheap": priced(1.8), "strong": priced(3.0)}


@pytest.fixture
def pool(write_policy):
    """The cheap route takes a conversation only from its third step on."""
    steps = agents.conversation("c", 0, [40_000 + 1000 * step for step in range(5)], [10] * 5, 0)
    with Hosted(PRICES, agents.coder) as host:
        models = {name: {"url": host.url, "name": name, "price": PRICES[name], "retries": 0} for name in PRICES}
        size = Router(
            write_policy(
                version=2,
                models=models,
                routes=[{"name": "a", "model": "cheap", "when": {"prompt_bytes": {"at_least": 0}}}],
            )
        )
        least = size.decide(steps[2][1]["messages"], tools=agents.TOOLS).signals["prompt_bytes"]
        cheap = {"name": "cheap", "model": "cheap", "when": {"prompt_bytes": {"at_least": least}}}
        yield host, steps, write_policy(version=2, models=models, routes=[cheap, {"name": "strong", "model": "strong"}])


def test_it_stays_while_moving_would_cost_more(pool):
    host, steps, policy = pool
    results = [result for _, result in served(policy, host.provider, [steps])]
    assert [result.route for result in results] == ["strong"] * 5
    assert "has this conversation in its cache" in results[2].steps[0].reason


def test_it_moves_once_the_cache_has_run_out(pool):
    host, steps, policy = pool
    late = [(at + 600 * (step >= 3), request) for step, (at, request) in enumerate(steps)]
    assert [result.route for _, result in served(policy, host.provider, [late])] == ["strong"] * 3 + ["cheap"] * 2


def test_a_failure_moves_it(pool):
    host, steps, policy = pool
    answer = host.steps[0]
    host.steps[0] = lambda r: Fail(500) if r.body["model"] == "strong" and len(r.body["messages"]) > 6 else answer(r)
    assert [result.route for _, result in served(policy, host.provider, [steps])] == ["strong"] * 3 + ["cheap"] * 2


def test_another_conversation_is_not_held(pool):
    host, steps, policy = pool
    other = agents.conversation("d", 25, [50_000] * 2, [1, 1], 0)[1:]
    assert [result.route for _, result in served(policy, host.provider, [steps[:2], other])][-1] == "cheap"
