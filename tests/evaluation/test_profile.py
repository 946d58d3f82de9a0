import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.support.synthetic import POLICY, make_run
from kenroute.cascades.plan import Plan
from kenroute.errors import PolicyError
from kenroute.evaluation import calibrate
from kenroute.evaluation.runs.run import Run
from kenroute.messages.queries import parse_query
from kenroute.models.backend import Identity
from kenroute.policies.loading import parse_policy
from kenroute.router.binding import bind_profile
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key

SURE = {"at_least": 0.5}
PLAIN = parse_query("Who wrote Dracula?")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    calibrate(make_run(folder / "r", 200), out=folder / "p")
    profile = Profile.load(folder / "p")
    signals = {key: {**parts, "gate precision": "float32"} for key, parts in profile.signals.items()}
    replace(profile, signals=signals).save(folder / "p")
    return folder


def bound(folder, edit=lambda plain: None, identity=None, **conditions):
    plain = copy.deepcopy(POLICY)
    plain["gate"]["profile"] = "p"
    plain["routes"][0] |= conditions or {"when": {"confidence": SURE}}
    edit(plain)
    policy = parse_policy(plain, folder)
    profile = bind_profile(policy, identity)
    Plan(policy, profile)
    return profile


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (
            lambda p: p["models"].update(small={"hf": "made-up/other"}),
            "another gate model .made-up/small, now made-up/other",
        ),
        (lambda p: p["gate"].update(layout="paper"), "another layout"),
        (lambda p: p.update(signals={"first_token_entropy": {"prompt": {"system": "Hi"}}}), "another probe prompt"),
    ],
)
def test_another_model_layout_or_probe_is_refused_only_where_it_is_read(folder, edit, named):
    with pytest.raises(PolicyError, match=named):
        bound(folder, edit)
    assert bound(folder, edit, when={"p_yes": SURE}).query_caveats(PLAIN) == ()


def test_another_large_model_matters_only_to_its_own_heads(folder):
    def edit(plain):
        plain["models"]["large"] = {"hf": "made-up/other"}

    assert bound(folder, edit).query_caveats(PLAIN) == ()
    with pytest.raises(PolicyError, match="route_confidence@strong was fitted with another model"):
        bound(folder, edit, when={"advantage": {"at_least": 0}})
    with pytest.raises(PolicyError, match="the profile has no route_confidence@new"):
        bound(folder, lambda plain: plain["routes"][2].update(name="new"), when={"advantage": {"at_least": 0}})


def test_lesser_changes_warn_and_unread_models_are_not_looked_up(folder):
    asked = []

    def identity(model):
        asked.append(model)
        return Identity(f"made-up/{model}", precision="int8")

    def edit(plain):
        plain["retrievers"]["docs"] = {"top_k": 9}

    (line,) = bound(folder, edit, identity, when={"advantage": {"at_least": 0}}).query_caveats(PLAIN)
    assert "another gate precision (float32, now int8)" in line and "another top_k" in line
    assert asked == ["small"]


def test_what_a_caller_brings_is_a_caveat(folder):
    profile = bound(folder)
    query = parse_query([("system", "Be French."), ("user", "Hi")], ["a passage"], temperature=0.7)
    (line,) = profile.query_caveats(query)
    assert line.endswith("system prompt, documents, sampling settings")
    assert profile.query_caveats(parse_query("Hi", temperature=0)) == ()


def test_a_query_unlike_the_fitted_ones_is_flagged(folder, tmp_path):
    profile, key, run = bound(folder), Key("confidence"), Run.open(make_run(tmp_path / "r", 200, seed=1))
    rows = [{one: run.reading(row, one).value for one in profile.inputs(key)} for row in run.rows]
    assert not any(profile.caveats(key, values) for values in rows)
    assert "query_tokens" in profile.caveats(key, rows[0] | {Key("query_tokens"): 3000.0})[0]
    median = np.median([profile.predict(key, values) for values in rows])
    assert profile.quantiles[key][35] < median < profile.quantiles[key][65]


def test_a_missing_damaged_or_newer_profile_is_refused_by_name(folder, tmp_path):
    with pytest.raises(PolicyError, match="there is no profile"):
        Profile.load(tmp_path / "p")
    (tmp_path / "p").write_bytes((folder / "p").read_bytes()[:-100])
    with pytest.raises(PolicyError, match="damaged"):
        Profile.load(tmp_path / "p")
    save_file({}, tmp_path / "p", metadata={"kenroute-profile": json.dumps({"version": 3})})
    with pytest.raises(PolicyError, match="format version 3"):
        Profile.load(tmp_path / "p")
