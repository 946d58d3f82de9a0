import errno
import json
import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.synthetic import make_run, write_run
from kenroute import Router
from kenroute.cascades.needs import Reading
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation import calibrate, record
from kenroute.evaluation.fitting.selection import fit_profile
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Finding, Run
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key
from kenroute.storage import output
from tests.support.commands import kenroute

ONE_ROUTE = {"models": {"m": {"hf": "made-up/m"}}, "routes": [{"name": "direct", "model": "m"}]}


def by_name(summary):
    return {signal["signal"]: signal for signal in summary["signals"]}


def one_route(folder, signals, right):
    questions, work = [f"Question {n}?" for n in range(len(right))], {"answer:direct": np.ones(len(right))}
    return write_run(folder, ONE_ROUTE, questions, signals, {"direct": work}, {"direct": right})


def test_fits_every_head_and_says_what_is_chance(tmp_path):
    run, out = make_run(tmp_path / "r", 800), tmp_path / "p"
    summary = kenroute("calibrate", run, "--out", out, "--json").rows[0]
    found = by_name(summary)
    assert found["confidence"]["auroc"]["value"] > found["first_token_entropy"]["auroc"]["value"] > 0.6
    assert found["answer_confidence@direct"]["auroc"]["value"] > found["glu@direct"]["auroc"]["value"]
    assert all(signal["ece"] < 0.07 for signal in found.values() if signal["kind"] == "calibrated")
    assert "retrieval_score@docs" in summary["inputs"]["route_confidence@grounded"]
    assert "retrieval_score@docs" not in summary["inputs"]["confidence"]
    assert "internal_confidence" in summary["dropped"][0]["signals"]

    first = out.read_bytes()
    lines = kenroute("calibrate", run, "--out", out).out.splitlines()
    assert [line for line in lines if line.startswith("  internal_confidence")][0].endswith("no better than chance")
    assert "chance" not in [line for line in lines if line.startswith("  confidence")][0]
    assert out.read_bytes() == first and str(tmp_path).encode() not in first


def test_noise_stays_chance_even_with_repeats_and_wide_states(tmp_path):
    run = make_run(tmp_path / "r", 150, skill=0, width=200, repeats=3)
    table = tabulate(Run.open(run))
    assert (table.folds().reshape(3, -1) == table.folds()[:150]).all()
    areas = [s["auroc"]["value"] for s in calibrate(run, out=tmp_path / "p")["signals"] if s["kind"] != "raw"]
    # One AUROC on 150 questions has a standard error near 0.05; a repeat across folds would give nearly 1.
    assert max(areas) < 0.7 and np.mean(areas) < 0.56
    for key, values in fit_profile(table).left_out.items():
        assert np.corrcoef(values, table.routes[key.scope or "direct"].correct)[0, 1] < 0.25


def test_repeats_share_a_fold_however_they_are_written(tmp_path):
    questions = ["Who wrote Dracula?", " who  wrote DRACULA", "Who wrote Emma?"]
    run = write_run(tmp_path / "r", ONE_ROUTE, questions, {}, {"direct": {}}, {"direct": [True] * 3})
    groups = tabulate(Run.open(run)).groups
    assert groups[0] == groups[1] != groups[2]


@pytest.mark.parametrize(("cost", "kept"), [(0.01, True), (5.0, False)])
def test_a_useful_signal_must_earn_its_cost(tmp_path, cost, kept):
    rng = np.random.default_rng(0)
    right = rng.random(300) < 0.5
    signals = {
        Key("glu", "direct"): (right * 0.5 + rng.normal(size=300) - 9, {}),
        Key("proxy_logprob", "direct"): (right * 1.5 + rng.normal(size=300) - 9, {"proxy": np.full(300, cost)}),
    }
    inputs = calibrate(one_route(tmp_path / "r", signals, right), out=tmp_path / "p")["inputs"]
    assert inputs["answer_confidence@direct"] == ["glu@direct"] + ["proxy_logprob@direct"] * kept


@pytest.mark.parametrize("name", ["p_true", "bte"])  # on a tiny model, rauq only repeats the free signals
def test_a_dear_signal_is_recorded_fused_and_paid_for_in_service(tiny, tmp_path, write_policy, name):
    # The passes are nearly free beside the large route, so the signal need only help.
    models = {"m": {"hf": tiny()}, "large": {"hf": tiny(), "parameters": "1B"}}
    routes = [
        {"name": "direct", "model": "m", "verify": {"answer_confidence": {"at_least": 0}}},
        {"name": "strong", "model": "large"},
    ]
    gate, questions = {"profile": str(tmp_path / "p")}, [f"What is {n} and {'more ' * (n % 7)}?" for n in range(80)]
    policy = write_policy(models=models, routes=routes, gate=gate, generation={"max_tokens": 3})
    (data := tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": q, "answer": "no"}) for q in questions))
    record(data, out=tmp_path / "r", policy=policy, signals=[name])

    run, key, head = Run.open(tmp_path / "r"), Key(name, "direct"), Key("answer_confidence", "direct")
    values = np.array([run.reading(row, key).value for row in run.rows])
    grades = (values < np.median(values)).tolist()  # a random model is never right, so they are made up
    run.add_grades({run.grade_key(row, "direct"): grade for row, grade in zip(run.rows, grades, strict=True)})
    calibrate(run.folder, out=tmp_path / "p")

    profile, result = Profile.load(tmp_path / "p"), Router(policy).ask(questions[0])
    recorded = {one: run.reading(run.rows[0], one).value for one in profile.inputs(head)}
    assert key in recorded and f"{name}:direct" in result.cost.parts
    assert result.signals["answer_confidence"] == pytest.approx(profile.predict(head, recorded), abs=1e-3)


def test_the_decision_centre_is_found(tmp_path):
    rng = np.random.default_rng(0)
    right, maps = rng.random(300) < 0.5, rng.random((300, 6, 9)) / 2
    maps[:, 2, 4] += 0.3 * right
    summary = calibrate(one_route(tmp_path / "r", {Key("p_yes_map"): (maps, {})}, right), out=tmp_path / "p")
    assert summary["centre"] == {"position": 2, "layer": 4}
    assert by_name(summary)["searched centre"]["auroc"]["low"] > 0.7


def test_kl_signature_is_fitted_at_the_telling_temperature(tmp_path):
    pytest.importorskip("lightgbm")
    rng = np.random.default_rng(0)
    right, maps = rng.random(300) < 0.5, rng.random((300, 4, 4, 4))
    maps[:, 2, 1] += 0.4 * right[:, None]
    key, inputs = Key("kl_signature", "direct"), Key("kl_map", "direct")
    summary = calibrate(one_route(tmp_path / "r", {inputs: (maps, {})}, right), out=tmp_path / "p")
    assert by_name(summary)[str(key)]["auroc"]["low"] > 0.8
    profile = Profile.load(tmp_path / "p")
    assert (profile.heads[key].start, profile.heads[key].stop) == (32, 48)
    scores = np.array([profile.predict(key, {inputs: one}) for one in maps])
    assert scores[right].mean() > scores[~right].mean() + 0.4


def test_a_signal_on_some_rows_is_measured_and_not_fused(tmp_path):
    run, key = Run.open(make_run(tmp_path / "r", 200)), Key("proxy_glu", "strong")
    run.signals[key] = {}
    run.save_manifest()
    run.add([Finding(row.query, {key: Reading(run.grade(row, "strong") - 1.0)}) for row in run.rows[:50]])
    summary = calibrate(run.folder, out=tmp_path / "p")
    assert (by_name(summary)[str(key)]["rows"], by_name(summary)[str(key)]["auroc"]["value"]) == (50, 1.0)
    assert str(key) not in summary["inputs"]["answer_confidence@strong"]
    assert any(str(key) in note for note in summary["notes"])


@pytest.mark.parametrize(("rows", "ease", "why"), [(20, 0, "20 distinct questions"), (60, 30, "60 right and 0 wrong")])
def test_says_what_cannot_be_fitted(tmp_path, rows, ease, why):
    done = kenroute("calibrate", make_run(tmp_path / "r", rows, ease=ease), "--out", tmp_path / "p")
    assert done.code == 2 and why in done.err
    assert not (tmp_path / "p").exists()


def test_a_route_that_is_always_right_gets_a_constant(tmp_path):
    table = tabulate(Run.open(make_run(tmp_path / "r", 100)))
    strong = replace(table.routes["strong"], correct=np.ones(100, bool))
    fit = fit_profile(replace(table, routes={**table.routes, "strong": strong}))
    assert fit.profile.predict(Key("route_confidence", "strong"), {}) > 0.98
    assert Key("answer_confidence", "strong") not in fit.profile.heads and "constant" in fit.notes[0]


def test_a_failed_write_leaves_the_earlier_profile(tmp_path, monkeypatch):
    run, out = make_run(tmp_path / "r", 60), tmp_path / "p"
    with output(out, "calibrate") as draft:
        draft.write_text("earlier")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KenrouteError, match="No space left"):
        calibrate(run, out=out)
    assert out.read_text() == "earlier" and sorted(p.name for p in tmp_path.iterdir()) == [".p.kenroute", "p", "r"]


def test_a_missing_damaged_or_newer_run_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="there is no run"):
        calibrate(tmp_path / "r", out=tmp_path / "p")
    run = make_run(tmp_path / "r", 3)
    (run / "journal.jsonl").write_text("[1\n" + (run / "journal.jsonl").read_text())
    with pytest.raises(InputError, match="line 1 of journal.jsonl"):
        Run.open(run)
    (run / "run.json").write_text(json.dumps({"format": "kenroute-run", "version": 4}))
    with pytest.raises(InputError, match="format version 4"):
        Run.open(run)
