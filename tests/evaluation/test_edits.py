"""Tuning or sweeping again into a folder whose policy the user has edited."""

import json

import pytest
import yaml

from benchmarks.support.synthetic import make_run
from benchmarks.support.upstream import Upstream
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation import calibrate, sweep, tune, writing
from kenroute.evaluation.reports import report
from kenroute.policies.loading import load_policy
from kenroute.storage import is_unchanged
from tests.evaluation.logs.test_tune import PRICES, graded_rows, log, number
from tests.evaluation.test_sweep import TWO_ROUTES

URL = "http://127.0.0.1:9/mine/v1"
LIMITS = {"max_cost_per_period": 5, "ledger": "spend.json"}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda found: {})


def tuned(tmp_path, best="big", out="out", **options):
    rows = graded_rows(tmp_path, {name: lambda n, name=name: name == best for name in ("big", "small")}, 12)
    tune(rows, out=tmp_path / out, prices=PRICES, **options)
    return load_policy(tmp_path / out / "policy.yaml")


def edit(folder, big=None, **blocks):
    path = folder / "policy.yaml"
    plain = yaml.safe_load(path.read_text()) | blocks
    if big:
        plain["models"]["big"] |= big
    path.write_text(text := "# a remark of my own\n" + yaml.safe_dump(plain))
    return text


def without_receipts(folder):
    for path in list(folder.rglob(".*")):
        path.unlink()
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


@pytest.mark.parametrize("is_old", [False, True])
def test_edits_outlast_any_number_of_runs(tmp_path, is_old):
    out = tmp_path / "out"
    tuned(tmp_path)
    text = edit(out, {"url": URL, "api_key_env": "MY_KEY"}, limits=LIMITS, operations={"log": "log.jsonl"})
    if is_old:
        without_receipts(out)
        (out / "mistakes.csv").write_text("my remarks")
    for best in ("big", "big", "small", "big"):
        policy = tuned(tmp_path, best)
        assert list(policy.models) == [best]
        assert (policy.limits.max_cost_per_period, policy.operations.log) == (5, out / "log.jsonl")
        if best == "big":
            assert (policy.models["big"].url, policy.models["big"].api_key_env) == (URL, "MY_KEY")
    assert [path.read_text() for path in out.glob("policy.yaml.*")] == [text]
    assert not is_old or (out / "mistakes.csv.1.bak").read_text() == "my remarks"
    assert not [path for path in out.rglob("*") if path.is_file() and path.stat().st_mode & 0o077]

    out.rename(tmp_path / "moved")
    assert tuned(tmp_path, out="moved").limits.ledger == tmp_path / "moved/spend.json"
    edit(tmp_path / "moved", limits={})
    assert tuned(tmp_path, out="moved").limits.max_cost_per_period is None


def test_a_new_url_is_newer_than_the_edit_and_gets_no_old_key(tmp_path):
    tuned(tmp_path)
    edit(tmp_path / "out", {"url": URL, "api_key_env": "MY_KEY"})
    tuned(tmp_path)
    model = tuned(tmp_path, url="http://127.0.0.1:9/other/v1").models["big"]
    assert (model.url, model.api_key_env) == ("http://127.0.0.1:9/other/v1", None)


def test_an_edited_url_and_price_come_before_the_placeholder_and_the_logs_costs(tmp_path):
    def again(rows, logged, **options):
        asked = [{"question": f"What is twice {n}?", "answer": str(2 * n)} for n in range(rows)]
        for n, row in enumerate(asked[:logged]):
            big = {"correct": True, "cost": n + 1, "input_tokens": 10, "output_tokens": 5}
            row["outcomes"] = {"big": big, "small": big | {"correct": False}}
        for row in asked[logged:]:
            row["outcomes"] = {"small": big | {"correct": False}}
        (tmp_path / "q.json").write_text(json.dumps(asked))
        tune(tmp_path / "q.json", out=tmp_path / "out", budget=9, **options)
        return load_policy(tmp_path / "out/policy.yaml").models["big"]

    again(30, 30, url="http://127.0.0.1:9/staging/v1")
    with Upstream(lambda request: str(2 * number(request))) as mine:
        edit(tmp_path / "out", {"url": mine.url, "price": PRICES["big"]})
        for logged in (32, 31):
            model = again(32, logged)
            assert (model.url, model.price.input_per_million) == (mine.url, 100)
    assert mine.count == 1


def test_an_edited_url_comes_before_the_logs_maker(tmp_path):
    rows = graded_rows(tmp_path, {"gpt-5.5": lambda n: True, "gpt-5.6-luna": lambda n: False}, 12)
    tune(rows, out=tmp_path / "out", url="http://127.0.0.1:9/staging/v1")
    path = tmp_path / "out/policy.yaml"
    path.write_text(path.read_text().replace("staging", "mine"))
    for _ in range(2):
        tune(rows, out=tmp_path / "out")
        model = load_policy(path).models["gpt-5.5"]
        assert (model.url, model.api_key_env) == (URL, None)


def test_new_prompts_go_to_the_edited_url(tmp_path):
    def doubled(request):
        return str(2 * number(request))

    with Upstream(doubled) as first, Upstream(doubled) as second:
        options = {"out": tmp_path / "out", "models": ["small"], "url": first.url, "prices": PRICES, "budget": 9}
        tune(log(tmp_path, 30), **options)
        path = tmp_path / "out/policy.yaml"
        path.write_text(path.read_text().replace(first.url, second.url))
        tune(log(tmp_path, 32), **options)
    assert (first.count, second.count) == (30, 2)


def test_the_route_that_shadow_mode_serves_stays(tmp_path):
    tuned(tmp_path)
    edit(tmp_path / "out", operations={"log": "log.jsonl", "shadow": "big"})
    policy = tuned(tmp_path, "small")
    assert ([route.name for route in policy.routes], policy.operations.shadow) == (["small", "big"], "big")


@pytest.mark.parametrize("change", [{"generation": {"system": "Be kind."}}, {"big": {"name": "other"}}])
def test_an_edit_that_cannot_be_carried_stops_the_command(tmp_path, change):
    tuned(tmp_path)
    text = edit(tmp_path / "out", **change)
    with pytest.raises(InputError, match="cannot take over"):
        tuned(tmp_path)
    assert (tmp_path / "out/policy.yaml").read_text() == text


def test_edits_survive_a_stop_just_before_the_policy_is_replaced(tmp_path, monkeypatch):
    tuned(tmp_path)
    edit(tmp_path / "out", limits=LIMITS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(writing, "save_policy", lambda *given: 1 / 0)
        tuned(tmp_path, "small")
    assert tuned(tmp_path, "small").limits.max_cost_per_period == 5


def test_a_sweep_with_no_new_policy_leaves_the_old(tmp_path):
    run, out = make_run(tmp_path / "r", 25, policy=TWO_ROUTES), tmp_path / "out"
    sweep(run, out=out, match=True)
    text = edit(out, limits={"deadline_seconds": 9})
    assert any("from an earlier sweep" in note for note in sweep(run, out=out)["notes"])
    with pytest.raises(KenrouteError, match="no policy was written"):
        sweep(run, out=out, min_accuracy=0.99)
    assert (out / "policy.yaml").read_text() == text
    sweep(run, out=out, max_cost="60%")
    assert load_policy(out / "policy.yaml").limits.deadline_seconds == 9


def test_an_older_profile_is_kept_beside_the_new(tmp_path):
    run, path = make_run(tmp_path / "r", 40, width=2, skill=3, policy=TWO_ROUTES), tmp_path / "out/my.profile"
    calibrate(run, out=path)
    without_receipts(path.parent)
    calibrate(run, out=path)
    assert is_unchanged(path, "calibrate") and path.with_name("my.profile.1.bak").is_file()


def test_a_sweep_refuses_a_paid_model_with_no_price(tmp_path):
    tuned(tmp_path)
    manifest = json.loads((tmp_path / "out/run/run.json").read_text())
    del manifest["policy"]["models"]["small"]["price"]
    (tmp_path / "out/run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="no price is known for model 'small'"):
        sweep(tmp_path / "out/run", out=tmp_path / "report")
    assert sweep(tmp_path / "out/run", out=tmp_path / "report", prices=PRICES)["rows"] == 12


def test_a_deeply_nested_price_file_is_refused(tmp_path):
    (tmp_path / "prices.json").write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested"):
        tune(log(tmp_path), out=tmp_path / "out", prices=tmp_path / "prices.json")
