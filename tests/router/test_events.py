"""The one stream under every way of asking, and what waiting costs."""

import asyncio
import json
import threading
from contextlib import ExitStack

import pytest

from benchmarks.support.upstream import Fail, Say, Stall, Upstream
from kenroute import Decision, InputError, Result, Router
from kenroute.errors import Cancelled, DeadlineError, RemoteError
from kenroute.policies.loading import load_policy
from kenroute.records import ToolCall
from tests.support.tiers import write_policy

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *steps: stack.enter_context(Upstream(*steps))


@pytest.fixture
def open_router(tmp_path):
    with ExitStack() as stack:
        yield lambda *tiers, **keys: stack.enter_context(Router(write_policy(tmp_path, *tiers, **keys)))


def test_text_then_tool_calls_then_the_result(serve, open_router):
    router = open_router({"one": serve(Say("I look", tool_calls=[("look", "{}")])).url})
    events = router.events("Hi", tools=TOOLS)
    *text, call, result = events
    assert "".join(text) == "I look" and isinstance(call, ToolCall) and call.name == "look"
    assert result is events.result and result.request_id == events.request_id


async def test_without_stream_the_text_comes_whole_and_a_decision_has_none(serve, open_router):
    router = open_router({"one": serve("Bram Stoker").url})
    assert [event async for event in router.events("Hi")][:-1] == ["Bram", " Stoker"]
    assert [event async for event in router.events("Hi", stream=False)][:-1] == ["Bram Stoker"]
    assert [type(event) async for event in router.events("Hi", decide_only=True)] == [Decision]


def test_a_rejected_draft_is_never_an_event(serve, open_router):
    tiers = {"small": serve(Say("Mary Shelley", logprob=-3)).url, "large": serve("Stoker").url}
    *text, result = open_router(tiers, ["small"]).events("Hi")
    assert text == ["Stoker"] and result.route == "large"


def test_a_failure_is_raised_where_the_stream_is_read(serve, open_router):
    events = open_router({"one": {"url": serve(Fail(500)).url, "retries": 0}}).events("Hi")
    with pytest.raises(InputError, match="not finished"):
        _ = events.result
    with pytest.raises(RemoteError):
        list(events)


def test_closing_stops_the_model_and_is_logged(tmp_path, serve):
    server = serve(Stall())
    with Router(write_policy(tmp_path, {"one": server.url}, operations={"log": "log.jsonl"})) as router:
        stream = router.stream("Hi")
        assert server.arrived.wait(30)
        stream.close()
        with pytest.raises(Cancelled):
            list(stream)
        assert server.dropped.wait(30)
    line, bill = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert line["error"]["type"] == "Cancelled" and (bill["kind"], bill["id"]) == ("bill", line["id"])


async def test_waiting_for_a_url_holds_no_thread(serve, open_router):
    go = threading.Event()
    server = serve(Say(hold=go))
    router = open_router({"one": {"url": server.url, "concurrency": 64}})
    asking = asyncio.gather(*(router.aask(str(number)) for number in range(40)))
    async with asyncio.timeout(30):
        while server.count < 40:
            await asyncio.sleep(0.01)
    ours = [thread.name for thread in threading.enumerate() if thread.name == "kenroute-work"]
    go.set()
    assert len(await asking) == 40 and len(ours) < 4


async def test_ask_works_inside_a_running_loop_as_in_a_notebook(serve, open_router):
    assert open_router({"one": serve("Stoker").url}).ask("Hi").answer == "Stoker"


def test_a_row_is_not_late_because_its_batch_went_first(serve, open_router):
    tier = {"url": serve(Say(delay=0.15)).url, "concurrency": 1}
    results = open_router({"one": tier}, limits={"deadline_seconds": 1.5}).ask_many(["Hi"] * 14)
    assert [type(result) for result in results] == [Result] * 14
    assert all(0.15 <= result.cost.seconds < 1.5 for result in results)


def test_one_slow_row_fails_alone(serve, open_router):
    server = serve(lambda request: Stall() if request.question == "slow" else "ok")
    results = open_router({"one": server.url}, limits={"deadline_seconds": 1.5}).ask_many(["a", "slow", "b"])
    assert [type(result) for result in results] == [Result, DeadlineError, Result]


def test_the_rows_of_a_batch_wait_for_different_models_at_the_same_time(serve, open_router):
    large_was_asked = threading.Event()

    def small(request):
        return Say("poor", logprob=-3) if request.question == "hard" else Say("good", hold=large_was_asked)

    def large(request):
        large_was_asked.set()
        return "better"

    tiers = {"small": serve(small).url, "large": serve(large).url}
    results = open_router(tiers, ["small"], limits={"deadline_seconds": 20}).ask_many(["easy", "hard"])
    assert [result.answer for result in results] == ["good", "better"]


def test_timeout_and_retries_leave_the_hash_alone(tmp_path, serve):
    server = serve(Fail(500), Stall(), "ok")
    policy = load_policy(write_policy(tmp_path, {"one": server.url}))
    with Router(policy, timeout=1.5, max_retries=0) as router:
        with pytest.raises(RemoteError):
            router.ask("Hi")
        with pytest.raises(DeadlineError):
            router.ask("Hi")
        assert router.ask("Hi").policy_hash == policy.hash


def test_with_documents_the_result_and_the_log_name_the_same_policy(tmp_path, serve, open_router):
    router = open_router({"one": serve("27").url}, operations={"log": "log.jsonl"})
    result = router.ask("How many days of leave?", documents=["Employees get 27 days of leave."])
    assert result.route == "one+docs"
    assert result.policy_hash == json.loads((tmp_path / "log.jsonl").read_text())["policy_hash"] == router.policy.hash
