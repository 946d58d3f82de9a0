import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.synthetic import POLICY, make_run
from benchmarks.support.upstream import dead_url
from kenroute.cascades.needs import Draft, Reading, fixed
from kenroute.errors import InputError, KenrouteError, SignalError, TooLong, Unsupported
from kenroute.evaluation import calibrate, record, sweep
from kenroute.evaluation.reports import report
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Finding, Grading, Run
from kenroute.evaluation.search.candidates import arrange, candidates
from kenroute.evaluation.search.picking import Picker
from kenroute.evaluation.search.replay import replay
from kenroute.evaluation.search.search import Search, screened
from kenroute.evaluation.search.targets import Target
from kenroute.policies.loading import load_policy
from kenroute.policies.schema import Route
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key
from tests.support.commands import kenroute

TWO_ROUTES = POLICY | {"routes": [POLICY["routes"][0], POLICY["routes"][2]]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    hostile = '=SUM(A1) <script>alert("{seed}-{n}")</script>'
    return make_run(folder / "fit", 600), make_run(folder / "test", 600, seed=1, question=hostile)


@pytest.fixture(scope="module")
def picker(runs):
    return Picker(tabulate(Run.open(runs[0])), None, keep_routes=False)


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "draw", lambda found: {})


def test_the_search_agrees_with_the_serving_loop(tmp_path):
    run = Run.open(make_run(tmp_path / "r", 80))
    broken = {
        Key("retrieval_score", "docs"): Reading(SignalError("no")),
        Key("glu", "direct"): Reading(SignalError("no")),
    }
    run.add([Finding(str(n), dict([item])) for n, item in enumerate([*broken.items()] * 2)])
    run.add([Finding(str(n), {}, route, Draft(error=TooLong("no"))) for n, route in enumerate(run.routes, 10)])
    run.add([Finding("20", {}, "direct", Draft(" ", spent=fixed({"answer:direct": 1.0})))])
    run.add_grades({run.grade_key(run.rows[20], "direct"): False})
    table = tabulate(run)
    picker = Picker(table, None, keep_routes=False)
    predictions = picker.predictions(table, table.policy)
    either = [{"retrieval_score": {"below": 0.4}}, {"p_yes": {"at_least": 0.2, "below": 0.8}}]
    mixed = Route.model_validate(
        {"name": "direct", "model": "small", "when": {"any": either, "query_tokens": {"below": 30}}}
    )
    found = candidates(table, picker.profile, predictions, table.policy.routes)
    found.append(arrange(table, picker.profile, predictions, [mixed, table.policy.route("strong")]))
    search, rng = Search(table, predictions, found), np.random.default_rng(0)
    ends = np.cumsum([len(one) for one in found])
    assert len(found) > 50
    for candidate in [end - 1 - rng.integers(len(one)) for one, end in zip(found, ends, strict=True)] + [
        *range(ends[-1] - 9, ends[-1])
    ]:
        served, _ = replay(search.policy(candidate), picker.profile, table)
        expected = [served.cost.mean(), served.correct.mean(), (served.route >= 0).mean(), served.escalated.mean()]
        means = [column[candidate] for column in (search.cost, search.accuracy, search.answered, search.escalated)]
        assert means == pytest.approx(expected, rel=1e-5), search.policy(candidate).routes


@pytest.mark.parametrize(
    ("bounds", "least", "most"),
    [
        ({"min_accuracy": 0.5}, {"accuracy": 0.45}, {"cost": 0.065}),
        ({"max_cost": 0.04}, {"accuracy": 0.35}, {"cost": 0.044}),
        ({"escalate_share": 0.1}, {"accuracy": 0.35}, {"escalated": 0.15}),
        ({"max_abstain": 0.3}, {"precision": 0.63}, {"abstained": 0.375}),
        (
            {"min_accuracy": 0.45, "escalate_share": 0.2, "max_abstain": 0, "max_cost": 0.06},
            {"accuracy": 0.4},
            {"cost": 0.066, "escalated": 0.25, "abstained": 0},
        ),
    ],
)
def test_targets_are_met_on_new_rows(runs, picker, bounds, least, most):
    served, _ = replay(Target(**bounds).meeting(picker.search), picker.profile, tabulate(Run.open(runs[1])))
    figures = {
        "accuracy": served.correct.mean(),
        "precision": served.correct[served.route >= 0].mean(),
        "cost": served.cost.mean(),
        "escalated": served.escalated.mean(),
        "abstained": (served.route < 0).mean(),
    }
    assert all(figures[name] > bound for name, bound in least.items()), figures
    assert all(figures[name] <= bound for name, bound in most.items()), figures


def test_screening_keeps_a_contender_for_every_target(picker, monkeypatch):
    monkeypatch.setattr("kenroute.evaluation.search.search._SCREENING_ROWS", 300)
    table, predictions = picker.table, picker.fit.left_out
    found = screened(table, predictions, candidates(table, picker.profile, predictions, table.policy.routes))
    few = Search(table, predictions, found)
    assert len(few) < len(picker.search) / 4
    for target in (Target(max_cost=0.03), Target(escalate_share=0), Target(max_cost=0.07, max_abstain=0)):
        (best, met), (best_of_all, _) = target.pick(few), target.pick(picker.search)
        assert met and few.merit[best] > picker.search.merit[best_of_all] - 0.015


def test_a_route_that_does_not_pay_is_dropped(picker):
    table = picker.table
    useless = replace(table.routes["grounded"], correct=np.zeros(len(table), bool))
    search = Picker(replace(table, routes={**table.routes, "grounded": useless}), None, keep_routes=False).search
    assert [route.name for route in Target(max_cost=0.06).meeting(search).routes] == ["direct", "strong"]


def test_the_report_and_the_policy(runs, tmp_path):
    out, profile = tmp_path / "out", tmp_path / "p"
    calibrate(runs[0], out=profile)
    done = kenroute("sweep", runs[0], "--test", runs[1], "--profile", profile, "--out", out, "--max-cost", "45%")
    found = json.loads((out / "sweep.json").read_text())
    assert done.code == 0 and done.out.startswith(found["verdict"]) and found["pays"]
    assert f"costs {found['picks']['target']['cost_share']['value']:.0%} (" in found["verdict"]  # the written policy's
    assert found["cost_to_match"]["low"] < found["cost_to_match"]["value"] < found["cost_to_match"]["high"] < 1
    assert found["always"]["strong"]["gain"] == {"value": 0, "low": 0, "high": 0}
    assert set(found["frontier"]) == {"routed", "never_abstaining", "internal_confidence"}
    assert [part["rows"] for part in found["sets"].values()] == [300, 300]
    target, rows = found["picks"]["target"], found["policy"]["rows"]
    assert target["cost"]["value"] == pytest.approx(np.mean([row["cost"] for row in rows]))
    assert target["saving_per_1000"]["value"] == pytest.approx(
        1000 * (found["always"]["strong"]["cost"]["value"] - target["cost"]["value"])
    )

    page = (out / "report.html").read_text()
    assert page.count('src="data:image/png') == len(list(out.glob("*.png"))) == 5
    assert "&lt;script&gt;" in page and "<script" not in page and "http://" not in page and "https://" not in page
    with (out / "mistakes.csv").open(newline="") as file:
        assert [row["question"][:9] for row in csv.DictReader(file)] == ["'=SUM(A1)"] * 20

    moved = shutil.move(out, tmp_path / "moved")
    policy = load_policy(moved / "policy.yaml")
    assert kenroute("check", moved / "policy.yaml").code == 0
    assert policy.gate.profile.read_bytes() == profile.read_bytes()
    table = tabulate(Run.open(runs[1]))
    served, _ = replay(policy, Profile.load(policy.gate.profile), table)
    assert [[*table.routes, None][n] for n in served.route] == [row["route"] for row in rows]


def test_test_rows_play_no_part_in_the_choice(tmp_path, no_plots):
    fit = make_run(tmp_path / "fit", 150, policy=TWO_ROUTES)
    for seed, ease in ((1, 0), (2, 2)):
        test = make_run(tmp_path / f"test{seed}", 50, seed=seed, ease=ease, policy=TWO_ROUTES)
        sweep(fit, test=test, out=tmp_path / str(seed), min_accuracy=0.45)
    assert (tmp_path / "1/policy.yaml").read_text() == (tmp_path / "2/policy.yaml").read_text()
    overlapping = make_run(tmp_path / "more", 170, policy=TWO_ROUTES)
    found = sweep(fit, test=overlapping, out=tmp_path / "3")
    assert found["rows"] == 20 and "150 test rows repeat" in found["notes"][0]
    with pytest.raises(InputError, match="not fitted on"):
        sweep(fit, test=fit, out=tmp_path / "4")
    other = TWO_ROUTES | {"models": POLICY["models"] | {"large": {"hf": "made-up/other"}}}
    with pytest.raises(InputError, match="another model"):
        sweep(fit, test=make_run(tmp_path / "other", 20, seed=3, policy=other), out=tmp_path / "5")


def test_routing_on_noise_does_not_pay_even_with_a_profile_that_saw_the_rows(tmp_path, no_plots):
    run = make_run(tmp_path / "r", 200, skill=0, width=300, policy=TWO_ROUTES, repeats=2)
    calibrate(run, out=tmp_path / "p")
    found = sweep(run, out=tmp_path / "out", profile=tmp_path / "p")
    assert found["verdict"].startswith("Routing does not pay here") and found["held_out"] == "cross-fitted"
    assert not (tmp_path / "out/policy.yaml").exists()


@pytest.mark.parametrize(("rows", "ease"), [(20, 0), (40, 30), (40, -30)])
def test_few_rows_or_equal_grades_say_what_cannot_be_done(tmp_path, rows, ease):
    run = make_run(tmp_path / "r", rows, ease=ease, policy=TWO_ROUTES)
    done = kenroute("sweep", run, "--out", tmp_path / "out", "--max-error", 0.05)
    assert done.code == 1 and "cannot be certified" in done.err and "rows" in done.err
    found = json.loads((tmp_path / "out/sweep.json").read_text())
    assert "route direct" in found["notes"][0] and found["policy"] is None
    assert found["verdict"].startswith("Too few to tell")


def test_keep_routes_sets_only_numbers_and_needs_no_profile(tmp_path, no_plots):
    run = Run.open(make_run(tmp_path / "r", 200))
    run.add([Finding(row.query, {}, "grounded", Draft(error=Unsupported("no documents"))) for row in run.rows])
    sweep(run.folder, out=tmp_path / "out", escalate_share=0.5, keep_routes=True)
    policy = load_policy(tmp_path / "out/policy.yaml")
    assert policy.gate.profile is None and policy.routes[1:] == run.policy.routes[1:]
    threshold = policy.routes[0].verify.bounds["glu"].at_least
    assert 0.3 < (tabulate(run).signals[Key("glu", "direct")].values < threshold).mean() <= 0.5


@pytest.mark.parametrize("target", [{"max_cost": "80%"}, {"max_cost": "80%", "keep_routes": True}, {"max_error": 0.5}])
def test_an_abstaining_route_is_kept_as_written_and_counts_in_the_figures(tmp_path, no_plots, target):
    guard = {"name": "too-long", "abstain": True, "when": {"query_tokens": {"at_least": 35}}}
    runs = [make_run(tmp_path / str(seed), 300, seed=seed, policy=TWO_ROUTES) for seed in (0, 1)]
    for folder in runs:
        described = json.loads((folder / "run.json").read_text())
        described["policy"]["routes"].insert(0, guard)
        (folder / "run.json").write_text(json.dumps(described))
    found = sweep(runs[0], test=runs[1], out=tmp_path / "out", **target)
    assert load_policy(tmp_path / "out/policy.yaml").routes[0] == Route.model_validate(guard)
    is_long = tabulate(Run.open(runs[1])).signals[Key("query_tokens")].values[:, 0] >= 35
    assert {row["route"] for row, long in zip(found["policy"]["rows"], is_long, strict=True) if long} == {None}
    assert min(point["abstained"]["value"] for point in found["frontier"]["routed"]) >= is_long.mean() > 0


def test_a_target_out_of_reach_or_out_of_range(tmp_path, no_plots):
    run = make_run(tmp_path / "r", 25, policy=TWO_ROUTES)
    with pytest.raises(KenrouteError, match="The nearest has accuracy"):
        sweep(run, out=tmp_path / "out", min_accuracy=0.99)
    assert (tmp_path / "out/report.html").exists() and not (tmp_path / "out/policy.yaml").exists()
    for flag, value, fix in [
        ("--min-accuracy", 55, "0.55"),
        ("--max-cost", "cheap", "60%"),
        ("--max-cost", "nan", "0 or more"),
        ("--delta", 2, "0.1"),
    ]:
        done = kenroute("sweep", run, "--out", tmp_path / "out", flag, value)
        assert done.code == 2 and fix in done.err


def test_agreement_is_never_called_accuracy_nor_the_reference_certified(tmp_path, no_plots):
    run = Run.open(make_run(tmp_path / "r", 600, ease=1.5, skill=3, policy=TWO_ROUTES))
    agrees = [run.grade(row, "direct") for row in run.rows]
    run.grading = Grading(reference="strong")
    run.save_manifest()
    run.add_grades({run.grade_key(row, "direct"): grade for row, grade in zip(run.rows, agrees, strict=True)})
    printed = kenroute("calibrate", run.folder, "--out", tmp_path / "p").out
    assert "strong" not in {key.scope for key in Profile.load(tmp_path / "p").chances}
    done = kenroute("sweep", run.folder, "--out", tmp_path / "out", "--max-error", 0.3)
    assert done.code == 0, done.err
    printed += done.out
    texts = [path.read_text() for path in (tmp_path / "out").iterdir() if path.suffix != ".profile"]
    assert "agreement" in printed and not any("accura" in text.lower() for text in [printed, *texts])
    found = json.loads((tmp_path / "out/sweep.json").read_text())["policy"]
    assert found["certificate"]["excludes"] == "strong"
    assert found["certificate"]["answered"] == sum(row["route"] == "direct" for row in found["rows"]) > 50
    assert all(row["route"] for row in found["rows"])


def test_the_written_policy_serves_what_the_sweep_predicted(tiny, tmp_path, write_policy, no_plots):
    from kenroute import Router

    models = {"small": {"hf": tiny()}, "large": {"hf": tiny("qwen"), "parameters": "1B"}}
    routes = [
        {"name": "direct", "model": "small", "when": {"advantage": {"at_least": 0}}},
        {"name": "strong", "model": "large", "verify": {"answer_confidence": {"at_least": 0.5}}},
    ]
    policy = write_policy(models=models, routes=routes, gate={"layout": "shared"}, generation={"max_tokens": 3})
    questions = [f"What is {n} and {'more ' * (n % 7)}?" for n in range(60)]
    data, run = tmp_path / "q.jsonl", tmp_path / "r"

    data.write_text("\n".join(json.dumps({"question": question, "answer": "unknown"}) for question in questions))
    record(data, out=run, policy=policy)
    made = Run.open(run)  # a random model is never right, so its grades are made up
    made.add_grades({made.grade_key(row, "direct"): n % 7 < 3 for n, row in enumerate(made.rows)})
    made.add_grades({made.grade_key(row, "strong"): n % 7 < 5 for n, row in enumerate(made.rows)})
    rows = sweep(run, out=tmp_path / "out", escalate_share=0.6, max_abstain=0.3, keep_routes=True)["policy"]["rows"]
    results = Router.from_yaml(tmp_path / "out/policy.yaml").ask_many(questions)
    assert {"direct", "strong"} <= {row["route"] for row in rows}
    assert [result.route for result in results] == [row["route"] for row in rows]
    assert [result.cost.total for result in results] == pytest.approx([row["cost"] for row in rows], rel=1e-6)
    assert not any("profile" in warning for result in results for warning in result.warnings)


def test_a_third_model_chooses_between_two_logged_ones(tiny, tmp_path, write_policy, no_plots):
    def tier(name, price):
        return {"url": dead_url(), "name": name, "price": {"input_per_million": price, "output_per_million": price}}

    models = {"gate": {"hf": tiny()}, "weak": tier("w", 1), "strong": tier("s", 20)}
    routes = [{"name": name, "model": name} for name in ("weak", "strong")]
    policy = write_policy(cost_unit="usd", models=models, routes=routes, gate={"model": "gate"})
    rows = [
        {"question": f"What is {n} {'more ' * (n % 4)}?", "outcomes": {"weak": n % 4 < 2, "strong": True}}
        for n in range(60)
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert record(tmp_path / "q.jsonl", out=tmp_path / "r", policy=policy)["spent"] == 0
    found = sweep(tmp_path / "r", out=tmp_path / "out", escalate_share=0.55)
    assert (found["two_routes"][0]["by"], found["small"], found["large"]) == ("predicted gain", "weak", "strong")
    assert found["two_routes"][0]["apgr"]["low"] > 0.6
    assert found["picks"]["target"]["accuracy"]["value"] > 0.9 and "upper estimate" in found["notes"][0]


def test_a_threshold_that_was_chosen_for_cost_confers_no_verified(tmp_path):
    fitted, test = (tabulate(Run.open(make_run(tmp_path / str(seed), 600, seed=seed, ease=2))) for seed in (0, 1))
    picker = Picker(fitted, None, keep_routes=False)

    def marked(**keys):
        routes = [Route.model_validate(POLICY["routes"][0] | {"when": {}} | keys), picker.table.policy.routes[-1]]
        return picker.marked(picker.table.policy.changed(routes=tuple(routes))).routes[0]

    loose = {"answer_confidence": {"at_least": 0.13}}
    route = marked(verify=loose)
    level = route.verified_if.bounds["answer_confidence"].at_least
    verified = picker.predictions(test, test.policy)[Key("answer_confidence", route.name)] >= level
    assert level >= 0.8 and test.routes[route.name].correct[verified].mean() > 0.85
    assert marked(verify={"glu": {"at_least": -1000}}).never_verified
    assert marked(verify=loose, verified_if=loose).verified_if.bounds["answer_confidence"].at_least == 0.13


@pytest.mark.parametrize("keys", [{}, {"never_verified": True}])
def test_the_search_agrees_with_the_loop_where_only_a_verified_answer_may_follow(picker, keys):
    direct, grounded, strong = (route.model_dump(exclude_unset=True) for route in picker.table.policy.routes)
    some = {"answer_confidence": {"at_least": 0.6}}
    routes = [
        grounded | {"when": {}, "verify": some, "if_rejected": "verified"},
        direct | {"when": {}, "verify": {}, "verified_if": some} | keys,
        strong,
    ]
    policy = picker.table.policy.changed(routes=tuple(map(Route.model_validate, routes)))
    looped, simulated = (picker.tried(policy, picker.table, by_loop=way).outcomes for way in (True, False))
    assert (looped.route == simulated.route).all() and len(set(looped.route)) == (2 if keys else 3)
    np.testing.assert_allclose(looped.cost, simulated.cost)
