import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from kenroute.calls import Call
from kenroute.cascades.spending import budget as module
from kenroute.cascades.spending.account import Account, OverRequestCap
from kenroute.cascades.spending.budget import Budget, Want
from kenroute.errors import BudgetError, InputError

SAMPLE = Path(__file__).parents[1] / "formats" / "ledger-1.json"


@pytest.fixture
def clock(monkeypatch):
    now = [datetime(2030, 1, 31, 23, 30, tzinfo=UTC)]
    monkeypatch.setattr(module, "_now", lambda: now[0])
    return now


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "spend.json"


def granted(budget, amount):
    try:
        Account(budget).reserve(amount)
    except BudgetError:
        return False
    return True


def test_a_request_cap_counts_charges_reservations_and_refunds():
    budget = Budget(per_request=0.3)
    tab = Account(budget)
    tab.settle(0.1)
    held = tab.reserve(0.2)
    with pytest.raises(BudgetError, match="max_cost_per_request") as caught:
        tab.reserve(0.01)
    assert not caught.value.retryable
    tab.settle(0.05, [held])
    tab.reserve(0.15)
    tab.settle(5)
    tab.reserve(0)
    assert tab.total == pytest.approx(5.3) and granted(budget, 0.3)


@pytest.mark.parametrize("stored", [False, True])
def test_threads_cannot_overspend(clock, ledger, stored):
    budget = Budget(per_period=5, ledger=ledger if stored else None)
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: granted(budget, 1), range(32))) == 5
    assert budget.spent() == 5


def test_processes_cannot_overspend_and_a_crash_keeps_its_reservations(clock, ledger):
    script = f"""
import datetime, os, pathlib, sys
from kenroute.cascades.spending import account, budget
budget._now = lambda: {clock[0]!r}
shared, count = budget.Budget(per_period=60, ledger=pathlib.Path(sys.argv[1])), 0
print(flush=True)
input()
try:
    while True:
        account.Account(shared).reserve(1)
        count += 1
finally:
    os._exit(count)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", script, ledger], **pipes) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.write(b"\n")
        worker.stdin.close()
        worker.stdout.close()
    assert sum(worker.wait(60) for worker in workers) == 60
    assert not granted(Budget(per_period=60, ledger=ledger), 1)


@pytest.mark.parametrize(("period", "hours"), [("hour", 0.5), ("day", 13.5), ("month", 37.5)])
def test_a_period_cap_survives_a_restart_and_says_when_it_lifts(clock, ledger, period, hours):
    clock[0] = datetime(2030, 12, 30, 10, 30, tzinfo=UTC)
    Account(Budget(None, 1, period, ledger)).settle(0.8)
    restarted = Budget(None, 1, period, ledger)
    with pytest.raises(BudgetError, match="max_cost_per_period") as caught:
        Account(restarted).reserve(0.5)
    assert caught.value.retryable and caught.value.retry_after == hours * 3600
    clock[0] += timedelta(hours=hours)
    assert granted(restarted, 1)


def test_a_call_above_the_whole_cap_is_not_worth_retrying():
    tab = Account(Budget(per_period=1))
    with pytest.raises(BudgetError) as caught:
        tab.reserve(2)
    assert not caught.value.retryable and tab.total == 0


def test_a_refund_does_not_reach_the_next_period(clock, ledger):
    budget = Budget(None, 1, "day", ledger)
    late = Account(budget)
    held = late.reserve(1)
    clock[0] += timedelta(hours=1)
    Account(budget).settle(0.9)
    late.settle(0.1, [held])
    assert budget.spent() == 0.9


def test_the_version_1_sample_opens_whole(clock):
    assert [Budget(None, 1, period, SAMPLE).spent() for period in ("hour", "day", "month")] == [0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1, "un', "not a spend ledger"),
        ('{"version": 1, "unit": "usd", "spent": {"2030-01": NaN}}', "not a spend ledger"),
        (json.dumps({"version": 2}), "version 2"),
        (json.dumps({"version": 1, "unit": "tflop", "spent": {}}), "counts tflop"),
    ],
)
def test_a_ledger_that_cannot_be_read_stops_spending_and_is_left_alone(ledger, caplog, text, words):
    ledger.write_text(text)
    tab = Account(Budget(per_period=1, ledger=ledger))
    with pytest.raises(BudgetError, match=words):
        tab.reserve(0.1)
    tab.settle(0.1)
    assert words in caplog.text and ledger.read_text() == text


def test_without_a_period_cap_no_file_is_touched(ledger):
    tab = Account(Budget(ledger=ledger))
    tab.settle(2, [tab.reserve(9)])
    assert tab.total == 2 and list(ledger.parent.iterdir()) == []


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf")])
def test_amounts_that_would_defeat_a_cap_are_refused(amount):
    with pytest.raises(InputError):
        Account(Budget(1, 1)).reserve(amount)


def test_a_cap_without_a_period_never_starts_again(clock):
    budget = Budget(per_period=1, period=None)
    Account(budget).settle(0.8)
    clock[0] += timedelta(days=400)
    with pytest.raises(BudgetError, match="0.2 of the budget of 1 is left") as caught:
        Account(budget).reserve(0.5)
    assert not caught.value.retryable and granted(budget, 0.2) and budget.spent() == pytest.approx(1)


async def test_a_budget_within_another_is_counted_in_both():
    outer = Budget(per_request=0.5, per_period=1)
    inner = Budget(per_period=5, period=None, within=outer)
    tab = Account(inner)
    with pytest.raises(OverRequestCap):
        tab.reserve(0.6)
    held = await tab.reserve_in_turn(Want(0.1, 0.2, 3), Call())
    assert held.amount == 0.5
    tab.settle(0.4, [held])
    tab.settle(0.3)
    assert not granted(inner, 0.4)
    assert inner.spent() == outer.spent() == pytest.approx(0.7)
