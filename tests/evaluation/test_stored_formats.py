"""Never write the samples again: every later release must read them as their own release wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from scipy.special import expit

from kenroute.errors import SignalError, TooLong
from kenroute.evaluation.runs.run import Run
from kenroute.policies.certificate import Certificate
from kenroute.policies.fingerprints import route_fingerprint, signal_fingerprint
from kenroute.records import Usage
from kenroute.signals.profile import FORMAT, Profile
from kenroute.signals.signal import Key

FORMATS = Path(__file__).parents[1] / "formats"


def test_a_version_1_run():
    run = Run.open(FORMATS / "run-v1")
    first, second = run.rows
    assert (first.question, first.answers, first.set) == ("What colour is a zib?", ["blue"], "zibs")
    assert [[run.grade(row, route) for route in run.routes] for row in run.rows] == [
        [True, None, True],
        [None, False, None],
    ]
    direct = run.draft(first, "direct")
    assert (direct.text, direct.tokens, direct.usage, sum(direct.work.values())) == ("Blue", (7, 2), Usage(9, 2), 0.75)
    assert list(run.draft(first, "strong").work.values()) == [4.0]
    assert run.draft(second, "grounded").sources[0].score == 0.75
    assert isinstance(run.draft(second, "strong").error, TooLong)
    values = {str(key): run.reading(first, key).value for key in run.signals}
    assert (values["first_token_entropy"], values["glu@direct"]) == (1.5, -0.125)
    assert (values["first_token_state"].sum(), values["logprob_shape@direct"].sum()) == (780, 15)
    assert isinstance(values["retrieval_score@docs"], SignalError)
    assert run.seconds["q1"] == {"prompt": 0.25}


def test_fingerprints_are_those_of_version_1():
    """If this fails, users' runs and profiles would be refused, or a default prompt has really changed."""
    run = Run.open(FORMATS / "run-v1")
    assert run.routes == {route.name: route_fingerprint(run.policy, route, None) for route in run.policy.routes}
    assert run.signals == {key: signal_fingerprint(run.policy, key, None) for key in run.signals}


@pytest.mark.parametrize("name", ["profile-v1.profile", "profile-v2.profile", "certified-v1/policy.profile"])
def test_a_profile_is_saved_as_it_was_read(tmp_path, name):
    Profile.load(FORMATS / name).save(tmp_path / "again")
    with safe_open(FORMATS / name, "numpy") as old, safe_open(tmp_path / "again", "numpy") as new:
        assert json.loads(new.metadata()[FORMAT]) == json.loads(old.metadata()[FORMAT])


def test_a_version_1_profile_and_seal():
    profile = Profile.load(FORMATS / "profile-v1.profile")
    entropy, maps = Key("first_token_entropy"), Key("kl_map", "direct")
    assert profile.predict(Key("confidence"), {entropy: np.e**3 - 1}) == pytest.approx(expit(0.5 - 1))
    signature = [profile.predict(Key("kl_signature", "direct"), {maps: np.eye(8)[n].reshape(2, 2, 2)}) for n in (1, 5)]
    assert signature == pytest.approx(expit([-1, 1]))
    assert profile.predict(Key("expected_cost", "direct"), {Key("query_tokens"): 2}) == 1.125
    assert (profile.grader, profile.traits, profile.questions.tolist()) == ("contains", ("history",), [1, 2])
    assert profile.quantiles[Key("confidence")].tolist() == [0, 0.5, 1]
    assert profile.signals[entropy]["layout"] == "shared" and profile.routes["direct"]["model"] == "made-up/small"
    certificate = Certificate(max_error=0.1, delta=0.1, grader="contains", rows=50, answered=30, wrong=0)
    assert certificate.seal_for("policy", profile.fingerprint) == "v1-af3561a6e90dd62a"


def test_a_version_2_profile():
    profile = Profile.load(FORMATS / "profile-v2.profile")
    cost = profile.predict(Key("expected_cost", "strong"), {Key("prompt_bytes"): 3.0})
    assert cost == pytest.approx(0.25 + 0.5 * 3 + 0.125 * np.exp(2) * (1 + 3))
    assert profile.predict(Key("rival_confidence", "cheap@strong"), {Key("agreement", "cheap"): 1.0}) == pytest.approx(
        expit(2)
    )


def test_a_version_2_run():
    run = Run.open(FORMATS / "run-v2")
    (row,) = run.rows
    early = run.draft(row, "early")
    assert (early.text, early.checked) == ("It is quite blue", (5, 2))
    assert early.usage == Usage(10, 7, cached_tokens=4, reasoning_tokens=3)
    assert early.work == pytest.approx({"answer:early": 0.0164, "rest:early": 0.004})
    costs = {route: sum(run.draft(row, route).work.values()) for route in run.routes}
    assert costs == pytest.approx({"early": 0.0204, "early+whole": 0.0204, "agreed": 0.0204, "flash": 0.0085})
    assert [run.reading(row, Key("mean_logprob", route)).value for route in ("early", "early+whole")] == [
        -0.375,
        -0.625,
    ]
    assert all(run.grade(row, route) for route in run.routes)
    for route in run.policy.all_routes:
        assert route_fingerprint(run.policy, route, None).items() <= run.routes[route.name].items()


def test_a_version_3_run():
    run = Run.open(FORMATS / "run-v3")
    first, second = run.rows
    assert [message["content"] for message in second.messages] == ["What colour is a zib?", "Red", "Are you sure?"]
    assert (first.conversation, second.time, second.settings) == ("zibs", 30, {"temperature": 0.5})
    assert run.draft(second, "strong").usage.cached_tokens == 1800
    assert run.grading.counts_wins and {run.grade_key(row, "cheap") for row in run.rows} == run.wins
