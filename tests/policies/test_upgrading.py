"""Policies that earlier releases wrote open whole, and their certificates hold."""

import shutil
from pathlib import Path

import pytest

from benchmarks.support.upstream import Upstream
from kenroute import Router
from kenroute.errors import TooLong
from kenroute.models.backend import Identity
from kenroute.policies.loading import load_policy, parse_policy
from kenroute.router.binding import bind_profile

FORMATS = Path(__file__).parents[1] / "formats"
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def certificate_of(policy):
    return bind_profile(policy, lambda model: Identity(f"made-up/{model}")).certificate


def test_a_version_2_policy_keeps_the_hash_that_seals_rest_on():
    assert load_policy(FORMATS / "policy-v2.yaml").hash == "1f8185effdd5e32b"


def test_a_version_1_certificate_holds_and_survives_being_passed_on():
    policy = load_policy(FORMATS / "certified-v1" / "policy.yaml")
    claims = certificate_of(policy)
    assert policy.version == 2
    assert (claims["max_error"], claims["rows"], claims["answered"], claims["wrong"]) == (0.25, 500, 326, 67)
    assert certificate_of(parse_policy(policy.to_dict(), Path.cwd())) == claims


@pytest.mark.parametrize(("old", "new"), [("0.5878", "0.1"), ("wrong: 67", "wrong: 6")])
def test_an_edit_to_a_version_1_file_voids_its_certificate(tmp_path, old, new):
    path = Path(shutil.copytree(FORMATS / "certified-v1", tmp_path / "copy")) / "policy.yaml"
    path.write_text(path.read_text().replace(old, new))
    assert certificate_of(load_policy(path)) is None


def test_what_version_1_implied_is_written_out(write_policy, tiny):
    with Upstream("four") as server:
        models = {"small": {"hf": tiny()}, "large": {"url": server.url, "name": "large", "parameters": "70B"}}
        path = write_policy(version=1, models=models, routes=[{"name": name, "model": name} for name in models])
        with Router(path) as router:
            result = router.ask("What is two and two?", tools=[TOOL])
        body = server.requests[0].body
    assert [step.outcome for step in result.steps] == ["skipped", "accepted"]
    assert (body["max_tokens"], body["temperature"], result.cost.unit) == (256, 0, "tflop")


def test_tools_that_no_hosted_route_can_take_are_an_error_and_no_abstention(write_policy, tiny):
    with Upstream() as server:
        large = {"url": server.url, "name": "large", "parameters": "70B", "context_tokens": 300}
        models = {"small": {"hf": tiny()}, "large": large}
        path = write_policy(version=1, models=models, routes=[{"name": name, "model": name} for name in models])
        with Router(path) as router, pytest.raises(TooLong):
            router.ask("two " * 60, tools=[TOOL])


def test_under_version_1_a_langchain_model_keeps_its_own_limit(write_policy):
    path = write_policy(version=1, models={"large": {}}, routes=[{"name": "strong", "model": "large"}])
    policy = load_policy(path, supplied=["large"])
    assert policy.generation_of(policy.routes[0]).max_tokens is None
