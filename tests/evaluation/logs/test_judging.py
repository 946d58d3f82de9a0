import json
from collections import Counter

import pytest

from benchmarks.support.upstream import Upstream
from kenroute.evaluation import recording, sweep, tune
from kenroute.models.prices import listing_of
from kenroute.policies.loading import load_policy
from kenroute.records import Usage
from tests.evaluation.logs.test_tune import PRICES, graded_rows, log, no_plots, number, question, routes, write  # noqa: F401


@pytest.fixture(autouse=True)
def no_embedder(monkeypatch):
    monkeypatch.setattr(recording, "_if_embeddable", lambda keys, *_: [k for k in keys if k != recording.EMBEDDING])


def judged(tmp_path, big, models, rows=120):
    """Each model is a function from a row's number to how far its answer is off."""
    calls = Counter()

    def reply(request):
        calls[model := request.body["model"]] += 1
        if model != "judge":
            return f"As {model} sees it, the answer is {2 * number(request) + models[model](number(request))}."
        case = json.loads(request.question.rpartition("\n\n")[0])
        right = f" {2 * int(case['conversation'][0]['content'][14:-1])}."
        first, second = (case[side].endswith(right) for side in "AB")
        return "tie" if first == second else "A" if first else "B"

    notes, prices = [], PRICES | dict.fromkeys(models, PRICES["small"])
    data = log(tmp_path, rows, answer=lambda n: f"The answer is {2 * n + big(n)}.")
    with Upstream(reply) as server:
        options = {"models": list(models), "judge": "judge", "url": server.url, "prices": prices, "budget": 99}
        found = tune(data, out=tmp_path / "out", on_note=notes.append, **options)
        paid = server.count
        tune(data, out=tmp_path / "out", **options)
    assert server.count == paid
    return found, calls, notes


def test_wins_make_up_for_losses_and_equal_answers_are_judged_once(tmp_path):
    def off(n):
        return n % 10 == 0

    found, calls, _ = judged(tmp_path, lambda n: n % 5 == 1, {"small": off, "twin": off})
    assert found["always"]["small"]["gain"]["value"] == pytest.approx(0.1)
    assert (found["changes"]["better"], found["changes"]["worse"]) == (24, 12)
    assert calls["judge"] == 36 + 24 and routes(tmp_path / "out") in (["small"], ["twin"])
    assert "changes judged quality by +10.0" in found["verdict"]


def test_losses_are_taken_only_as_far_as_asked(tmp_path):
    judged(tmp_path, lambda n: 0, {"small": lambda n: n % 25 == 0})
    assert routes(tmp_path / "out") == ["big"]
    found = sweep(tmp_path / "out/run", out=tmp_path / "less", max_loss=6)
    assert routes(tmp_path / "less") == ["small"] and found["target"]["max_loss"] == 6
    assert "Up to 6 points may be given up" in (tmp_path / "less/report.html").read_text()


def test_a_hopeless_candidate_is_dropped_early(tmp_path):
    found, calls, notes = judged(tmp_path, lambda n: 0, {"small": lambda n: 0, "poor": lambda n: 1}, 300)
    assert calls["small"] == found["rows"] == 300 and calls["poor"] < 100
    assert any(note.startswith("poor is dropped") and "mostly worse" in note for note in notes)


def test_inverted_json_does_not_pass(tmp_path):
    data = log(tmp_path, answer=lambda n: '{"approve_refund": false, "is_fraud": true}')
    with Upstream('{"approve_refund": true, "is_fraud": false}') as server:
        found = tune(data, out=tmp_path / "out", models=["small"], url=server.url, prices=PRICES, budget=9)
    assert found["always"]["small"]["agreement"]["value"] == 0 and routes(tmp_path / "out") == ["big"]


def test_a_model_that_was_shut_down_is_not_recommended(tmp_path):
    notes, always = [], dict.fromkeys(("gpt-5.5", "gpt-5.6-luna", "gpt-5-nano"), lambda n: True)
    found = tune(graded_rows(tmp_path, always), out=tmp_path / "out", on_note=notes.append)
    assert "gpt-5-nano" not in found["always"] and any("shut down on 2026-12-11" in note for note in notes)


@pytest.mark.parametrize("discount", [1, 0.7])
def test_an_earlier_price_is_no_discount(tmp_path, discount):
    listing, usages = listing_of("gemini-3.8-flash"), [Usage(100 + n, 50 + n * n) for n in range(20)]
    then = next(price for price in listing.prices() if price != listing.price())

    def row(n, usage):
        tokens = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        flash = {"correct": True, "cost": discount * then.of(usage), **tokens}
        return {"question": question(n), "outcomes": {"gemini-3.8-flash": flash, "big": {"correct": False, **tokens}}}

    found = tune(write(tmp_path / "r.jsonl", map(row, range(20), usages)), out=tmp_path / "out", prices=PRICES)
    price = load_policy(tmp_path / "out/policy.yaml").models["gemini-3.8-flash"].price
    expected = listing.price() if discount == 1 else price
    assert found["always"]["gemini-3.8-flash"]["cost"]["value"] == pytest.approx(
        sum(map(expected.of, usages)) / 20, rel=1e-3
    )
    assert price is None if discount == 1 else price.input_per_million == pytest.approx(0.7 * then.input_per_million)


def test_a_far_worse_single_model_is_not_advised_over_the_policy(tmp_path):
    rows = graded_rows(tmp_path, {"small": lambda n: n % 4 == 0, "big": lambda n: True}, 150)
    verdict = tune(rows, out=tmp_path / "out", prices=PRICES, max_cost="60%")["verdict"]
    assert "no single one does as well" in verdict or "use small alone, as the policy does" in verdict
