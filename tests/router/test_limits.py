"""Rate limits, cool-downs, reservations and timeouts, under several callers at once."""

import asyncio
import json
import threading
import time
from collections import defaultdict

import pytest

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import KenrouteError, Router
from kenroute.calls import Call
from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.budget import Budget, Reserved, Want
from kenroute.errors import BudgetError
from kenroute.models.remote.failures import RateLimited
from kenroute.models.remote.pacing import Pace
from tests.serving.harness import until
from tests.support.tiers import write_policy

CAP = {"max_cost_per_period": 5, "period": "month", "ledger": "spend.json"}
PRICE = {"input_per_million": 10, "output_per_million": 60}  # 4,096 tokens reserve a twentieth of the cap


def spent(folder):
    return max(json.loads((folder / "spend.json").read_text())["spent"].values())


def allowing(calls, seconds, says_when=True):
    times, lock = [], threading.Lock()

    def step(request):
        with lock:
            if len(times) >= calls and time.monotonic() - times[-calls] < seconds:
                return Fail(429, headers={"retry-after-ms": seconds * 1000} if says_when else {})
            times.append(time.monotonic())
        return request.question

    return step


@pytest.mark.parametrize("says_when", [True, False])
async def test_a_rate_limit_slows_a_burst_down(tmp_path, says_when):
    limiting, arrivals = allowing(4, 0.1, says_when), defaultdict(list)

    def step(request):
        arrivals[request.question].append(time.monotonic())
        return limiting(request)

    with Upstream(step) as server:
        router = Router(write_policy(tmp_path, {"a": server.url}))
        results = await asyncio.gather(*(router.aask(str(n)) for n in range(24)))
    assert [result.answer for result in results] == [str(n) for n in range(24)]
    # Each request that comes back has sat out a pause. With none named, it may have joined one near its end.
    gaps = 1 if says_when else 2
    for times in arrivals.values():
        assert all(later - earlier >= 0.099 for earlier, later in zip(times, times[gaps:], strict=False))


@pytest.mark.parametrize(("answer_ticks", "refusal_ticks"), [(1, 1), (5, 1)])
async def test_a_rate_limit_pauses_everyone_and_halves_the_calls(answer_ticks, refusal_ticks):
    """With no sockets, since the number of calls depends on the order in which replies arrive."""
    pace, calls, room, opens = Pace(32, cooldown=30, retries=2), 0, 0, 0.0

    async def caller(ticket):
        nonlocal calls, room, opens
        while True:
            async with pace.turn(Call(), ticket):
                sent = time.monotonic()
                if sent >= opens:
                    room, opens = 4, sent + 0.05
                calls, room = calls + 1, room - 1
                is_answered = room >= 0
                for _ in range(answer_ticks if is_answered else refusal_ticks):
                    await asyncio.sleep(0)
                if is_answered:
                    return pace.succeeded(sent)
                pace.limited(RateLimited("slow down", retry_after=0.05), sent)

    await asyncio.gather(*map(caller, range(24)))
    assert calls < 24 * 3  # pauses alone would make 84


def test_a_batch_waits_even_with_no_retries(tmp_path):
    with Upstream(allowing(4, 0.1)) as server:
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "retries": 0}}))
        router.ask("first")
        assert [result.answer for result in router.ask_many(map(str, range(20)))] == [str(n) for n in range(20)]


def test_one_bad_prompt_cools_down_alone(tmp_path):
    with Upstream(lambda request: Fail(500) if request.question == "bad" else "fine") as server:
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "retries": 0}}))
        for _ in range(6):
            with pytest.raises(KenrouteError):
                router.ask("bad")
        assert server.count == 3 and router.ask("good").answer == "fine"


def test_different_prompts_that_fail_cool_the_model_down_for_all(tmp_path):
    with Upstream(Fail(500)) as server:
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "retries": 0}}))
        errors = [router.ask_many([str(n)])[0] for n in range(5)]
    assert server.count == 3 and "cooling down" in str(errors[-1])


async def test_reservations_that_will_settle_are_waited_for(tmp_path):
    with Upstream(Say(delay=0.2)) as server:
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "price": PRICE}}, limits=CAP))
        results = await asyncio.gather(*(router.aask("Who?", max_tokens=4096) for _ in range(32)))
    assert server.peak <= 20 and spent(tmp_path) == pytest.approx(sum(result.cost.total for result in results))
    assert "open" not in json.loads((tmp_path / "spend.json").read_text())


async def test_what_is_left_of_a_cap_is_not_spent_on_an_answer_that_will_not_fit(tmp_path):
    with Upstream(Say(usage=(10, 15_000), delay=0.05)) as server:  # 0.90 each
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "price": PRICE}}, limits=CAP, version=2))
        results = await asyncio.gather(*(router.aask("Who?") for _ in range(32)), return_exceptions=True)
    assert server.count in (4, 5) and spent(tmp_path) == pytest.approx(0.9001 * server.count)
    assert sum(isinstance(one, BudgetError) for one in results) == 32 - server.count
    assert all(request.body["max_tokens"] >= 15_000 for request in server.requests)


async def test_another_process_reservation_is_waited_for_and_spent_money_is_not(tmp_path):
    ours, theirs = (Budget(None, 1, "month", tmp_path / "spend.json") for _ in range(2))
    held = (other := Account(theirs)).reserve(0.9)
    with pytest.raises(Reserved):
        await Account(ours).reserve_in_turn(Want(0.5, 0.5, 0.5), Call(deadline=time.monotonic() + 0.1))
    waiting = asyncio.create_task(Account(ours).reserve_in_turn(Want(0.5, 0.5, 0.5), Call()))
    other.settle(0.4, [held])
    await waiting
    with pytest.raises(BudgetError, match="next month"):
        await Account(ours).reserve_in_turn(Want(0.7, 0.7, 0.7), Call())
    assert ours.spent() == pytest.approx(0.9)


@pytest.mark.parametrize("verified", [[], ["a"]])
def test_a_stream_that_its_caller_left_is_booked_at_what_it_used(tmp_path, verified):
    may_end = threading.Event()
    with Upstream(Say("word " * 40, usage=(10, 2000), hold=may_end)) as server:
        tier = {"url": server.url, "price": PRICE}
        stream = Router(write_policy(tmp_path, {"a": tier}, verified, limits=CAP)).stream("Who?", max_tokens=4096)
        assert server.arrived.wait(5) and spent(tmp_path) > 0.24
        stream.close()
        may_end.set()
        assert until(lambda: spent(tmp_path) == pytest.approx(0.1201), 5)


@pytest.mark.parametrize("limits", [{}, {"max_cost_per_request": 5}])
def test_without_a_cap_for_the_period_a_stream_that_its_caller_left_is_closed(tmp_path, limits):
    with Upstream(Say("word " * 4000, gap=0.01)) as server:
        stream = Router(write_policy(tmp_path, {"a": {"url": server.url, "price": PRICE}}, limits=limits)).stream(
            "Who?"
        )
        assert server.arrived.wait(5)
        stream.close()
        assert server.dropped.wait(5)


def test_thinking_that_is_reported_apart_stops_at_the_cap(tmp_path):
    usage = {"prompt_tokens": 40, "completion_tokens": 10, "total_tokens": 950}
    reply = {"choices": [{"message": {"content": "ok"}}], "usage": usage}
    with Upstream(Fail(200, reply)) as server:
        tier = {"url": server.url, "price": {"input_per_million": 3, "output_per_million": 15}}
        router = Router(write_policy(tmp_path, {"a": tier}, limits=CAP | {"max_cost_per_period": 0.05}))
        assert [router.ask("Who?", max_tokens=1000).cost.total for _ in range(3)] == [pytest.approx(0.01377)] * 3
        with pytest.raises(BudgetError):
            router.ask("Who?", max_tokens=1000)


def test_a_timeout_is_for_silence_not_length(tmp_path):
    with Upstream(Say("word " * 60, gap=0.02)) as server:
        router = Router(write_policy(tmp_path, {"a": {"url": server.url, "timeout_seconds": 0.8}}))
        assert "".join(router.stream("Who?")) == "word " * 60
