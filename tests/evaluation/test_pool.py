"""From a log of hosted models to a policy, and that policy served from a server that replays other rows."""

import json

import numpy as np
import pytest

from benchmarks.support.made_up_pool import make_pool
from benchmarks.support.replay import Replay
from benchmarks.support.upstream import Say, Upstream, dead_url
from kenroute import Router
from kenroute.errors import InputError, KenrouteError, PolicyError
from kenroute.evaluation import calibrate, record, sweep
from kenroute.evaluation.reports import report
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.picking import Picker
from kenroute.evaluation.search.targets import Target
from kenroute.policies.loading import load_policy
from kenroute.signals.signal import Key


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda found: {})


def recorded(folder, rows, prices, url=None, routes=None, **options):
    folder.mkdir(exist_ok=True)
    url = url or dead_url()
    models = {name: {"url": url, "name": name, "price": price, "retries": 0} for name, price in prices.items()}
    routes = routes or [{"name": name, "model": name} for name in models]
    (folder / "pool.yaml").write_text(json.dumps({"version": 2, "models": models, "routes": routes}))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = record(
        folder / "rows.jsonl", out=folder / "run", policy=folder / "pool.yaml", **{"budget": 1000} | options
    )
    return folder / "run", summary


@pytest.mark.parametrize("kind", ["logprobs", "opinions", "prompt"])
def test_the_sweep_finds_what_pays_and_serving_keeps_its_promise(tmp_path, monkeypatch, kind):
    if kind != "prompt":  # these prompts say nothing, so the time of embedding them is saved
        monkeypatch.setattr("kenroute.evaluation.runs.keys._EMBEDDED_ROWS", 1000)
    (tuning, prices), (serving, _) = make_pool(kind, 500), make_pool(kind, 100, seed=1)
    replay = Replay(serving, prices)
    with Upstream(replay) as server:
        run, test = (recorded(tmp_path / str(len(rows)), rows, prices, server.url)[0] for rows in (tuning, serving))
        found = sweep(run, test=test, out=tmp_path / "out", max_cost="55%", match=True)
        assert server.count == 0 and found["large"] == "model-3"
        router = Router.from_yaml(tmp_path / "out/policy.yaml")
        results = router.ask_many([row["question"] for row in serving])

        promised = found["policy"]["rows"]
        assert [result.route for result in results] == [row["route"] for row in promised]
        assert [result.cost.total for result in results] == pytest.approx([row["cost"] for row in promised])
        assert sum(result.cost.total for result in results) == pytest.approx(replay.bill)
        assert len({(request.question, request.body["model"]) for request in server.requests}) == server.count
        calls = found["picks"]["target"]["calls"]
        assert calls == {name: sum(r.body["model"] == name for r in server.requests) / 100 for name in prices}

        replay.down = {"model-3"}
        spared = router.ask_many([row["question"] for row in serving])
        assert "model-3" in {row["route"] for row in promised}
        assert all(result.route not in (None, "model-3") for result in spared)
        router.close()

    pick = found["picks"]["target"]
    assert pick["cost_share"]["value"] < 0.7 and pick["gain"]["value"] > -0.05
    assert found["gain_over_mixing"]["value"] > 0.01
    # An earlier route's draft is a free opinion, so only the first route's show what is worth paying for.
    assert ("second_opinions" in pick["routes"][0]) == (kind == "opinions"), pick["routes"]
    assert any("logprobs" in request.body for request in server.requests) == (kind == "logprobs")
    if kind == "prompt":
        assert sum(calls.values()) < 1.1


def test_every_design_does_in_the_loop_what_the_search_counted(tmp_path):
    rows, prices = make_pool("opinions", 99, models=5)
    for number, row in enumerate(rows):
        for outcome in row["outcomes"].values():
            outcome["mean_logprob"] = -0.1 if outcome["correct"] or number % 3 == 0 else -0.5
    rows[0]["outcomes"]["model-0"]["answer"] = " "
    rows[1]["outcomes"]["model-1"] |= {"answer": None}
    rows[2]["outcomes"]["model-1"] |= {"answer": "", "tool_calls": [{"name": "f", "arguments": "{}"}]}
    del rows[3]["outcomes"]["model-0"]["mean_logprob"]
    table = tabulate(Run.open(recorded(tmp_path, rows, prices)[0]))
    picker = Picker(table, None, keep_routes=False)
    policies = {}
    for candidate in np.random.default_rng(0).permutation(len(picker.search))[:1000]:
        policy = picker.search.policy(candidate)
        policies[str([(r.name, r.second_opinions, r.signal_names) for r in policy.routes])] = policy
    assert sum(any(route.second_opinions for route in policy.routes) for policy in policies.values()) >= 3
    for policy, simulation in zip(policies.values(), picker.simulate(policies.values(), table), strict=True):
        served, counted = picker.replay(policy, table)[0], simulation.outcomes()
        assert served.route.tolist() == counted.route.tolist(), policy.routes
        assert served.cost == pytest.approx(counted.cost) and served.escalated.tolist() == counted.escalated.tolist()


def test_a_larger_pool_adds_few_candidates(tmp_path):
    counts = []
    for models in (6, 18):
        run, _ = recorded(tmp_path / str(models), *make_pool("opinions", 60, models))
        counts.append(Picker(tabulate(Run.open(run)), None, keep_routes=False).candidates)
    assert counts[1] < 2 * counts[0]


def test_the_expected_cost_follows_the_length_of_the_answer(tmp_path):
    rows, prices = make_pool("nothing", 90, models=2)
    for number, row in enumerate(rows):
        row["question"] += " Explain at length." * (number % 2)
        row["outcomes"]["model-1"]["output_tokens"] = 3000 if number % 2 else 100
    table = tabulate(Run.open(recorded(tmp_path, rows, prices)[0]))
    picker = Picker(table, None, keep_routes=False)
    expected = picker.predictions(table, table.policy)[Key("expected_cost", "model-1")]
    assert expected.mean() == pytest.approx(1, rel=0.05) and expected[1::2].mean() > 3 * expected[::2].mean()


def test_a_policys_own_opinions_are_recorded_calibrated_and_kept(tmp_path):
    rows, prices = make_pool("opinions", 80)
    first = {"name": "cheap", "model": "model-1", "second_opinions": ["model-0"]}
    routes = [first | {"verify": {"answer_advantage": {"at_least": 0}}}, {"name": "strong", "model": "model-3"}]
    run, summary = recorded(tmp_path, rows, prices, routes=routes)
    assert list(summary["routes"]) == ["cheap", "strong", "model-0"]
    assert "agreement@cheap" in calibrate(run, out=tmp_path / "p")["inputs"]["answer_confidence@cheap"]
    sweep(run, out=tmp_path / "out", max_cost="60%", keep_routes=True, profile=tmp_path / "p")
    path = tmp_path / "out/policy.yaml"
    assert [route.second_opinions for route in load_policy(path).routes] == [("model-0",), ()]
    Router.from_yaml(path).close()
    path.write_text(path.read_text().replace("name: model-0", "name: another"))
    with pytest.raises(PolicyError, match="another second opinion"):
        Router.from_yaml(path)


def test_prices_and_the_baseline_are_chosen_when_sweeping(tmp_path):
    rows, prices = make_pool("nothing", 20, models=2)
    rows[0]["outcomes"]["model-1"]["cost"] = 9.0
    run, _ = recorded(tmp_path, rows, prices)
    dearer = {"model-1": {"input_per_million": 1000, "output_per_million": 0}}
    found = sweep(run, out=tmp_path / "out", prices=dearer, baseline="model-0", match=True)
    assert found["large"] == "model-0" and found["always"]["model-1"]["cost"]["value"] == pytest.approx(0.6)
    assert found["policy"] and (tmp_path / "out/policy.yaml").exists()
    with pytest.raises(KenrouteError, match="alone and misses the target"):
        sweep(run, out=tmp_path / "out", max_cost=0, match=True)
    assert "no policy reaches" in (tmp_path / "out/policy.yaml").read_text()
    with pytest.raises(KenrouteError, match="no policy was written.*policy.yaml.* from an earlier sweep"):
        sweep(run, out=tmp_path / "out", max_cost=0, max_abstain=0)
    assert "no policy reaches" in (tmp_path / "out/policy.yaml").read_text()  # the earlier one stays
    for options, fix in [
        ({"baseline": "model-7"}, "did you mean"),
        ({"prices": {"modle-1": dearer["model-1"]}}, "did you mean 'model-1'"),
        ({"prices": {"model-1": {"input_per_million": 1}}}, "model-1.output_per_million"),
        ({"prices": tmp_path / "none.json"}, "cannot read .*none.json"),
    ]:
        with pytest.raises(InputError, match=fix):
            sweep(run, out=tmp_path / "out", **options)


def test_a_budget_is_kept_on_whole_rows_and_the_rest_resumes(tmp_path):
    prices = {name: {"input_per_million": 0, "output_per_million": 1} for name in "ab"}
    rows = [{"question": f"Say ok, {n}", "answer": "ok"} for n in range(40)]
    routes = [{"name": name, "model": name, "generation": {"max_tokens": 100}} for name in "ab"]
    with Upstream(Say("ok", usage=(1, 50))) as server:
        _, nothing = recorded(tmp_path, rows, prices, server.url, routes, budget=0)
        assert (server.count, nothing["unfinished"], nothing["estimate"]) == (0, 40, pytest.approx(0.008))
        _, part = recorded(tmp_path, rows, prices, server.url, routes, budget=0.002)
        assert 0.0018 < part["spent"] == pytest.approx(server.count * 50e-6) and part["spent"] <= 0.002
        assert 40 - part["unfinished"] == server.count // 2
        _, rest = recorded(tmp_path, rows, prices, server.url, routes, budget=1)
        assert (server.count, rest["unfinished"]) == (80, 0)


def test_a_certificate_is_refused_where_repeats_break_it(tmp_path):
    prices = {"a": {"input_per_million": 1, "output_per_million": 1}}
    rows = [{"question": f"Question {n}", "outcomes": {"a": n % 50 > 0}} for n in range(200)]
    run, _ = recorded(tmp_path, rows + rows[:1] * 100, prices)
    with pytest.raises(KenrouteError, match=r"with repeats counted, 34\.7%"):
        sweep(run, out=tmp_path / "out", max_error=0.1, max_abstain=0)
    run, _ = recorded(tmp_path, rows + rows[1:2] * 100, prices)
    certificate = sweep(run, out=tmp_path / "out", max_error=0.1, max_abstain=0)["policy"]["certificate"]
    assert certificate["covers"].startswith("distinct questions")
    assert certificate["error_with_repeats"] == pytest.approx(4 / 300, abs=1e-4)


def test_a_large_run_is_designed_on_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("kenroute.evaluation.search.picking._DESIGN_ROWS", 45)
    picker = Picker(tabulate(Run.open(recorded(tmp_path, *make_pool("opinions", 99))[0])), None, keep_routes=False)
    policy = picker.picks(Target(max_abstain=0))["match"]
    served = picker.replay(policy, picker.table)[0]
    assert served.cost.mean() < 0.8 * picker.table.baseline_cost and any(r.second_opinions for r in policy.routes)
    assert served.correct.mean() >= picker.table.routes["model-3"].correct.mean()
