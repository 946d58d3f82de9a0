"""A model behind a URL as the gate."""

import json
import math

import pytest

from benchmarks.support.upstream import Raw, Upstream
from kenroute import Router
from kenroute.errors import PolicyError
from kenroute.evaluation import record
from kenroute.evaluation.runs.run import Run
from kenroute.signals.signal import Key
from tests.support.commands import kenroute
from tests.support.tiers import PRICE

FILLER = {f"w{number}": 0.01 for number in range(18)}
KNOWS = {"p_yes": {"at_least": 0.7}}


def gate(chances):
    """A server that lists these first tokens for a probe, and otherwise answers."""

    def reply(request):
        if request.body.get("max_tokens") != 1:
            return "small's answer"
        top = [{"token": token, "logprob": math.log(p)} for token, p in chances.items()]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]} if top else None
        choice = {"message": {"content": next(iter(chances), "Yes")}, "finish_reason": "length", "logprobs": logprobs}
        body = {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 1}}
        return Raw([json.dumps(body).encode()], "application/json")

    return Upstream(reply)


@pytest.fixture
def policy(write_policy):
    with Upstream("large's answer") as large:

        def write(small, when=KNOWS, **keys):
            models = {n: {"url": s.url, "name": n, "price": PRICE} for n, s in (("small", small), ("large", large))}
            routes = [{"name": "small", "model": "small", "when": when}, {"name": "large", "model": "large"}]
            return write_policy(version=2, models=models, routes=routes, **keys)

        yield write


@pytest.mark.parametrize(
    ("chances", "p_yes", "route"),
    [
        ({"Yes": 0.6, "No": 0.2} | FILLER, 0.75, "small"),
        ({" No": 0.6, " Yes": 0.2} | FILLER, 0.25, "large"),
        ({"Yes": 0.79, "I": 0.03} | FILLER, 0.9875, "small"),  # No is at most as likely as the last one listed
    ],
)
def test_p_yes_decides_and_its_probe_is_billed_once(policy, tmp_path, chances, p_yes, route):
    limits = {"max_cost_per_period": 99, "ledger": "ledger.json"}
    with gate(chances) as small, Router(policy(small, limits=limits)) as router:
        result = router.ask("Who wrote Dracula?", max_tokens=9)
    assert (result.route, result.signals) == (route, {"p_yes": pytest.approx(p_yes)})
    assert small.requests[0].body["top_logprobs"] == 20
    assert result.cost.total == pytest.approx(0.032 + 0.02)
    assert "0.052" in json.dumps(
        json.loads((tmp_path / "ledger.json").read_text(), parse_float=lambda x: round(float(x), 6))
    )


def test_top_k_entropy_is_of_the_listed_tokens_alone(policy):
    with gate({f"w{number}": 0.02 for number in range(20)}) as small:
        decision = Router(policy(small, {"top_k_entropy": {"below": 3}})).decide("Who?")
    assert decision.signals == {"top_k_entropy": pytest.approx(math.log(20))} and small.count == 1


@pytest.mark.parametrize(
    ("chances", "when", "why"),
    [
        ({}, KNOWS, "gave no top_logprobs"),
        ({"The": 0.8} | FILLER, KNOWS, "neither Yes nor No"),
        ({"<think>": 0.8, "x": 0.01} | FILLER, {"top_k_entropy": {"below": 3}}, "thinking"),
        ({"Paris": 0.9}, {"top_k_entropy": {"below": 3}}, "20 are needed"),
    ],
)
def test_a_probe_that_tells_nothing_never_passes(policy, chances, when, why):
    with gate(chances) as small:
        result = Router(policy(small, when)).ask("Who?")
    assert result.route == "large" and why in result.steps[0].reason


def test_check_names_what_each_model_gives_and_the_rest_is_refused(policy):
    with gate({}) as small:
        assert "small gives: p_yes, top_k_entropy, mean_logprob" in kenroute("check", policy(small)).out
        with pytest.raises(PolicyError, match="internal_confidence needs hidden states.*p_yes and top_k_entropy"):
            Router(policy(small, {"internal_confidence": {"at_least": 0.5}}))


@pytest.mark.parametrize(("when", "probes"), [(KNOWS, 1), ({"prompt_bytes": {"below": 99}}, 0)])
def test_record_pays_only_for_the_probes_that_are_named(policy, tmp_path, when, probes):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Who?", "answer": "Stoker"}))
    with gate({"Yes": 0.6, "No": 0.2} | FILLER) as small:
        summary = record(rows, policy=policy(small, when), out=tmp_path / "run", budget=100)
    values = [reading.value for reading in Run.open(tmp_path / "run").readings[Key("p_yes")].values()]
    assert values == pytest.approx([0.75] * probes) and small.count == 1 + probes
    assert summary["spent"] == pytest.approx(0.04 + 0.032 * probes)


def test_a_local_model_gives_the_top_k_entropy_too(tiny, write_policy):
    when = {"top_k_entropy": {"at_least": 0}, "first_token_entropy": {"at_least": 0}}
    router = Router(write_policy(models={"m": {"hf": tiny()}}, routes=[{"name": "m", "model": "m", "when": when}]))
    signals = router.decide("Who?").signals
    assert 0 < signals["top_k_entropy"] <= math.log(20) < signals["first_token_entropy"]
