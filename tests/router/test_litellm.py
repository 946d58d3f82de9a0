"""The routing plug-in, on contexts with the fields of LiteLLM's RoutingContext."""

from types import SimpleNamespace

import pytest

from benchmarks.support.upstream import dead_url
from kenroute import register_signal
from kenroute.errors import PolicyError
from kenroute.integrations.litellm import RoutingPlugin
from kenroute.signals.registry import REGISTRY
from tests.support.tiers import write_policy

GROUP = ["openai/small-model", "azure/small-model", "openai/large-model", "openai/not-small-model"]


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTRY, "words", None)  # so that it is removed afterwards
    register_signal("words", lambda query: len(query.text.split()), needs="query")
    routes = [
        {"name": "short", "model": "small", "when": {"words": {"below": 3}}},
        {"name": "long", "model": "large", "when": {"words": {"below": 6}}},
    ]
    model = {"url": dead_url(), "api_key_env": "A_KEY_THAT_ONLY_THE_GATEWAY_HAS"}
    return write_policy(tmp_path, {"small": model, "large": model}, routes=routes)


async def run(plugin, text, candidates=GROUP, **metadata):
    messages = [{"role": "user", "content": text}]
    return await plugin.run(
        SimpleNamespace(structured_messages=messages, candidate_models=list(candidates), signals={}, metadata=metadata)
    )


@pytest.mark.parametrize(
    ("text", "kept", "route"),
    [("Hi", GROUP[:2], "short"), ("Who wrote Dracula?", GROUP[2:3], "long"), ("word " * 9, GROUP[2:3], None)],
)
async def test_it_keeps_the_deployments_of_the_chosen_model(policy, text, kept, route):
    context = await run(RoutingPlugin(policy), text)
    assert (context.candidate_models, context.signals["kenroute"]["route"]) == (kept, route)


async def test_without_a_decision_the_last_route_takes_the_request(policy, caplog):
    context = await run(RoutingPlugin(policy), " ")
    assert context.candidate_models == GROUP[2:3] and "the query is empty" in caplog.text


async def test_a_group_with_other_names_is_left_alone_unless_they_are_given(policy, caplog):
    plugin, group = RoutingPlugin(policy), ["azure/mine", "openai/large-model"]
    assert [(await run(plugin, "Hi", group)).candidate_models for _ in range(2)] == [group, group]
    assert caplog.text.count("no deployment of 'small-model'") == 1
    named = RoutingPlugin(policy, deployments={"small": "azure/mine"})
    assert (await run(named, "Hi", group)).candidate_models == ["azure/mine"]
    with pytest.raises(PolicyError, match="did you mean 'small'"):
        RoutingPlugin(policy, deployments={"smal": "azure/mine"})


def test_a_policy_that_verifies_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="route 'small' has `verify`"):
        RoutingPlugin(write_policy(tmp_path, {"small": dead_url(), "large": dead_url()}, ["small"]))


async def test_a_route_that_abstains_gives_way_to_the_last_model(tmp_path):
    guard = {"name": "guard", "abstain": True, "when": {"prompt_bytes": {"at_least": 1}}}
    routes = [guard, {"name": "small", "model": "small"}]
    context = await run(RoutingPlugin(write_policy(tmp_path, {"small": dead_url()}, routes=routes)), "Hi")
    assert (context.candidate_models, context.signals["kenroute"]["action"]) == (GROUP[:2], "abstain")


async def test_after_a_failure_the_next_route_steps_in(policy):
    plugin, group = RoutingPlugin(policy), GROUP[1:3]
    failed = [{"model": group[0], "exception_type": "RateLimitError"}]
    assert (await run(plugin, "Hi", group, previous_models=failed)).candidate_models == group[1:]
    assert (await run(plugin, "Hi", group)).candidate_models == group[1:]  # for a while
    cooling = [{"model": None, "exception_type": "ValueError"}]
    assert (await run(RoutingPlugin(policy), "Hi", group, previous_models=cooling)).candidate_models == group[1:]


def test_a_policy_that_needs_to_see_tools_is_refused(tmp_path):
    routes = [{"name": "a", "model": "small", "when": {"structured": {"below": 1}}}]
    with pytest.raises(PolicyError, match="no tools"):
        RoutingPlugin(write_policy(tmp_path, {"small": dead_url()}, routes=routes))
