import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.populations import WORLDS, population, simulate
from benchmarks.support.synthetic import make_run
from kenroute.errors import PolicyError
from kenroute.evaluation import calibrate, sweep
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.certifying import answers_needed, certified, p_value, passing, upper_bound, why_not
from kenroute.evaluation.search.targets import Target, Unmet
from kenroute.messages.queries import parse_query
from kenroute.models.backend import Identity
from kenroute.policies.loading import load_policy
from kenroute.router.binding import bind_profile
from kenroute.signals.profile import Profile


def test_the_binomial_test_by_hand():
    assert [p_value(n, k, 0.1) for n, k in [(21, 0), (22, 0), (100, 5), (100, 6), (0, 0)]] == pytest.approx(
        [0.109419, 0.098477, 0.057577, 0.117156, 1], abs=1e-6
    )
    assert upper_bound(100, 5, 0.1) == pytest.approx(0.090771, abs=1e-6)
    assert passing([(30, 0), (60, 2), (80, 6), (120, 6)], 0.1, 0.1) == 2  # it never resumes after a failure


def test_says_how_many_rows_it_would_take():
    assert [answers_needed(0, *pair) for pair in [(0.1, 0.1), (0.1, 0.05), (0.05, 0.05)]] == [22, 29, 59]
    needed = answers_needed(0.05, 0.1, 0.1)
    passed = [p_value(needed, k, 0.1) <= 0.1 for k in np.random.default_rng(0).binomial(needed, 0.05, 1000)]
    assert 0.77 < np.mean(passed) < 0.87
    assert f"about {4 * needed} rows" in why_not(40, 20, 1, 0.1, 0.1)
    assert "no number of rows would do" in why_not(40, 20, 5, 0.1, 0.1)


def test_it_holds_and_has_power(tmp_path):
    _, unsafe, safe = (population(world, tmp_path / str(n), 5000) if n else None for n, world in enumerate(WORLDS))
    assert sum(simulate(unsafe, seed) is not None for seed in range(30)) <= 4
    results = [result for seed in range(20) if (result := simulate(safe, seed))]
    assert len(results) >= 16 and sum(error > 0.1 for error, _ in results) <= 3


def test_repeats_are_not_evidence(tmp_path):
    table = tabulate(Run.open(make_run(tmp_path / "r", 20, ease=30, repeats=10)))
    with pytest.raises(Unmet, match="gave 10 answers"):
        certified(table, None, Target(max_error=0.1, keep_routes=True), [])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certified")
    run, test = make_run(folder / "r", 1000, skill=2), make_run(folder / "t", 600, skill=2, seed=1)
    calibrate(run, out=folder / "p")
    found = sweep(run, test=test, profile=folder / "p", out=folder / "out", max_error=0.25, max_cost="90%")
    return folder, found


def test_the_certifying_rows_are_used_for_nothing_else(written):
    folder, found = written
    claims = found["policy"]["certificate"]
    assert (claims["rows"], claims["grader"]) == (500, "contains") and claims["upper_bound"] <= 0.25
    assert found["picks"]["target"]["error"]["low"] < 0.25 and found["picks"]["target"]["abstained"]["value"] < 0.6
    assert len(Profile.load(folder / "out/policy.profile").questions) == 500
    assert "the given profile has seen these rows" in found["notes"][0]


@pytest.mark.parametrize("edit", ["nothing", "threshold", "claim", "profile", "model"])
def test_any_edit_voids_it(written, tmp_path, edit):
    out = shutil.copytree(written[0] / "out", tmp_path / "out")
    changes = {"threshold": ("at_least: 0.", "at_least: 0.0"), "claim": ("max_error: 0.25", "max_error: 0.05")}
    text = (out / "policy.yaml").read_text()
    (out / "policy.yaml").write_text("# A comment is no edit.\n" + text.replace(*changes.get(edit, ("", ""))))
    if edit == "profile":
        replace(Profile.load(out / "policy.profile"), grader="exact").save(out / "policy.profile")
    policy = load_policy(out / "policy.yaml")
    profile = bind_profile(policy, lambda model: Identity("other" if edit == "model" else f"made-up/{model}"))
    if edit == "nothing":
        assert profile.certificate["max_error"] == 0.25 and profile.query_caveats(parse_query("Hi")) == ()
    elif edit == "model":
        with pytest.raises(PolicyError, match="another gate model|another model"):
            profile.query_caveats(parse_query("Hi"))
    else:
        assert profile.certificate is None
        assert "the certificate is void" in profile.query_caveats(parse_query("Hi"))[0]
