"""`kenroute report` on a decision log."""

import gzip
import json
import random
from pathlib import Path

import pytest

from benchmarks.support.upstream import Say, Upstream
from kenroute import Router
from kenroute.learning.statement import statement_of
from kenroute.telling import unheard
from tests.support.commands import kenroute
from tests.support.tiers import write_policy

CHEAP = {"input_per_million": 100, "output_per_million": 200}  # a tenth of the large tier's


def served(folder, operations):
    def small_model(request):
        return {"easy": "Stoker", "wrong": "Shelley"}.get(request.question) or Say("no idea", logprob=-3)

    with Upstream(small_model) as small, Upstream("Stoker") as large:
        tiers = {"small": {"url": small.url, "price": CHEAP}, "large": large.url}
        operations = {"log": "log.jsonl", "log_text": True, **operations}
        with Router(write_policy(folder, tiers, ["small"], operations=operations)) as router:
            for question in ("easy", "easy", "wrong", "hard"):
                router.ask([("system", "You are a librarian. Today is 2027-01-04."), ("user", question)])
    return kenroute("report", folder / "log.jsonl", "--json").rows[0], 0.002 * small.count + 0.02 * large.count


def test_audits_give_the_quality_and_count_as_learning(tmp_path):
    found, bill = served(tmp_path, {"audit": {"share": 1}})
    assert (found["spent"], found["learning_cost"], found["baseline_cost"]) == pytest.approx((bill, 0.06, 0.08))
    assert found["quality"]["value"] == pytest.approx(-1 / 4) and found["paid_back"] is None
    assert [one["application"] for one in found["applications"]] == ["You are a librarian."]
    assert [(one["question"], one["served"], one["baseline"]) for one in found["worse"]] == [
        ("wrong", "Shelley", "Stoker")
    ]
    assert "Shelley" in (tmp_path / "report.html").read_text()


def test_with_no_comparison_the_quality_is_not_claimed(tmp_path):
    found, bill = served(tmp_path, {})
    assert found["spent"] == pytest.approx(bill) and found["paid_back"] and found["quality"] is None
    assert "quality is not known" in found["verdict"]


def test_shadow_mode_says_what_the_policy_would_have_cost(tmp_path):
    found, bill = served(tmp_path, {"shadow": "large"})
    assert (found["spent"], found["shadow_cost"]) == pytest.approx((bill, 0.028))
    assert found["quality"]["value"] == pytest.approx(-1 / 4)


def line(number, day, **fields):
    plain = {"kenroute_log": 1, "id": str(number), "time": f"2027-01-{day:02}T10:00:00+00:00", "kind": "ask"}
    return plain | {"finish_reason": "stop", "cost": {"total": 1}, "baseline": {"input": 1, "output": 2}, **fields}


def statement(folder, lines):
    (folder / "log.jsonl").write_text("".join(json.dumps(one) + "\n" for one in lines))
    return statement_of(folder / "log.jsonl", unheard)


def test_it_has_paid_back_only_since_the_last_day_in_the_red(tmp_path):
    lines = [line(day, day, audit={"gain": 0, "spent": spent}) for day, spent in enumerate([0, 5, 1.5, 0, 1], 1)]
    assert statement(tmp_path, lines)["paid_back"] == "2027-01-04"


def test_the_interval_covers_the_truth_where_bad_stretches_are_sampled_more(tmp_path):
    dice, covered = random.Random(0), 0
    for _ in range(40):
        lines = []
        for number in range(1000):
            share, worse = (1, 0.4) if number < 100 else (0.2, 0.05)
            audit = {"share": share, "audit": {"gain": -(dice.random() < worse)}} if dice.random() < share else {}
            lines.append(line(number, 1, **audit))
        quality = statement(tmp_path, lines)["quality"]
        covered += quality["low"] <= -0.085 <= quality["high"] and quality["high"] - quality["low"] < 0.12
    assert covered >= 35


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_was_saved_again_or_cut_short_gives_the_same_figures(tmp_path, encoding):
    lines, notes = [line(day, day) for day in (1, 2, 3)], []
    clean = statement(tmp_path, lines)
    damaged = [*map(json.dumps, lines), "", json.dumps(line(4, 4, time="soon")), '{"kenroute_log": 1, "id']
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress("\r\n".join(damaged).encode(encoding)))
    assert statement_of(tmp_path / "log.jsonl.gz", notes.append) == clean
    assert notes == ["left out 2 lines that could not be read"]


def test_a_log_of_version_1_claims_no_saving(tmp_path):
    sample = Path(__file__).parents[1] / "formats" / "decision-log-v1.jsonl"
    found = kenroute("report", sample, "--json", "--out", tmp_path / "page.html").rows[0]
    assert found["requests"] == found["unpriced"] > 0 and found["saved"] <= 0


def test_what_is_no_log_and_a_page_of_the_users_are_refused(tmp_path):
    (tmp_path / "other.jsonl").write_text('{"question": "Why?"}\n')
    assert "is no decision log" in kenroute("report", tmp_path / "other.jsonl").err
    assert "is no folder of" in kenroute("report", tmp_path).err
    statement(tmp_path, [line(1, 1)])
    (tmp_path / "report.html").write_text("mine")
    assert kenroute("report", tmp_path / "log.jsonl").code == 2 and (tmp_path / "report.html").read_text() == "mine"
