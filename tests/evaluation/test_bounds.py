"""`record` spends only what was given or accepted."""

import json
import signal
import threading
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from benchmarks.support.upstream import Say
from kenroute.cascades.spending.budget import Budget
from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.runs.sharding import Worker, shards
from tests.evaluation.test_record import doubled, rows, serve  # noqa: F401
from tests.support.commands import kenroute

SHORT = {"generation": {"max_tokens": 5}}
ROW = 15 * 11e-6  # what both routes cost on one row


@pytest.fixture
def setup(serve):  # noqa: F811
    return serve()


def test_paid_work_needs_a_bound_and_free_work_does_not(setup):
    data, policy = setup.files(rows(3))
    done = kenroute("record", data, "--policy", policy, "--out", setup.out)
    assert done.code == 2 and "--budget" in done.err
    with pytest.raises(InputError, match="nothing was spent"):
        setup.record(rows(3), budget=None, confirm=lambda cost: False)
    assert setup.calls == (0, 0)

    setup.record(rows(3))
    assert setup.record(rows(3), budget=None)["spent"] == 0
    with pytest.raises(InputError, match="--budget"):
        setup.record(rows(3), budget=None, judge="large")
    for model in setup.models.values():
        model["price"] = {"input_per_million": 0, "output_per_million": 0}
    assert setup.record(rows(4), budget=None, grader="contains")["rows"] == 4 and setup.calls == (4, 4)


def test_the_gates_probes_are_paid_work(setup):
    setup.record(rows(3))
    with pytest.raises(InputError, match="--budget"):
        setup.record(rows(3), budget=None, signals=["p_yes"])
    assert setup.calls == (3, 3)


def test_a_model_with_no_price_is_not_called(setup):
    del setup.models["large"]["price"]
    with pytest.raises(InputError, match="'large' has no price"):
        setup.record(rows(3), budget=None)
    assert setup.calls == (0, 0)


def test_an_accepted_estimate_is_a_cap(serve):  # noqa: F811
    billed, estimates = [], []

    def thinker(request):
        tokens = min(4000, request.body.get("max_tokens") or 4000)
        billed.append((10 + tokens) * 10e-6)
        return Say(doubled(request), usage=(10, tokens))

    setup = serve(large=thinker)
    summary = setup.record(rows(40), routes=["strong"], budget=None, confirm=lambda cost: not estimates.append(cost))
    assert estimates[0] < sum(billed) <= 1.5 * estimates[0] and summary["unfinished"]
    assert summary["spent"] == pytest.approx(sum(billed))
    assert any("it will stop at" in note for note in setup.notes)


def test_an_accepted_estimate_has_room_for_the_smallest_job(setup):
    summary = setup.record(rows(1), keys=SHORT, budget=None, confirm=lambda cost: True)
    assert not summary["unfinished"] and setup.calls == (1, 1)


def test_a_budget_does_not_start_again_with_the_month(setup, monkeypatch):
    monkeypatch.setattr(
        "kenroute.cascades.spending.budget._now", lambda: datetime(2030 + sum(setup.calls), 1, 1, tzinfo=UTC)
    )
    summary = setup.record(rows(40), keys=SHORT, budget=10 * ROW)
    assert 0 < setup.calls[1] <= 10 and summary["unfinished"]


def test_the_policys_own_limits_hold(setup):
    limits = {"max_cost_per_period": 10 * ROW, "ledger": "spend.json"}
    summary = setup.record(rows(40), keys=SHORT | {"limits": limits})
    assert 0 < summary["spent"] <= 10 * ROW and "max_cost_per_period" in setup.notes[-1]
    assert Budget(per_period=1, ledger=setup.folder / "spend.json").spent() == pytest.approx(summary["spent"])


def test_a_row_over_the_cap_of_a_request_fails_alone(setup):
    long = {"question": "What is 7 doubled? " + "Say. " * 2000, "answer": "14"}
    with pytest.raises(KenrouteError, match="strong failed on 1 row .*max_cost_per_request"):
        setup.record([long, *rows(3)], keys=SHORT | {"limits": {"max_cost_per_request": 0.02}})
    assert setup.calls == (4, 3)


def test_a_shard_keeps_to_its_allowance(setup):
    setup.record(rows(40), keys=SHORT, budget=0)
    run = Run.open(setup.out)
    worker = Worker(run.policy.to_dict(), ["direct", "strong"], [], [])
    done = worker.record(replace(shards(run, run.rows, 1)[0], allowance=10 * ROW))
    assert done.refusal and 0 < done.spent <= 10 * ROW


def test_grades_by_words_are_made_again(setup):
    setup.record(rows(2))
    run = Run.open(setup.out)
    with (setup.out / "journal.jsonl").open("a") as journal:
        journal.write(json.dumps({"kind": "grades", "grades": dict.fromkeys(run.grades, True)}) + "\n")
    assert setup.record(rows(2))["routes"]["direct"]["accuracy"] == 0.5


def test_an_interrupt_starts_no_more_calls_and_stores_those_in_flight(serve):  # noqa: F811
    is_first = threading.Lock()

    def interrupting(request):
        if request.question == rows(40)[20]["question"] and is_first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return Say(doubled(request), usage=(10, 5), delay=0.05)

    setup = serve(large=interrupting)
    setup.models["large"]["concurrency"] = 2
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        setup.record(rows(60), routes=["strong"])
    assert 20 < len(Run.open(setup.out).drafts["strong"]) == setup.calls[1] < 60
