"""Tiers that fail, and spend caps, through the whole Router."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from benchmarks.support.upstream import Fail, Say, Stall, Upstream, dead_url
from kenroute import Router
from kenroute.errors import BudgetError, DeadlineError, PolicyError, RemoteError
from tests.support.tiers import write_policy

POOR = Say("Mary Shelley", logprob=-3)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *steps: stack.enter_context(Upstream(*steps))


def outcomes(result):
    return [step.outcome for step in result.steps]


def test_each_key_goes_to_its_own_url_and_nowhere_else(tmp_path, serve, monkeypatch, caplog):
    def echo(request):
        return Fail(401, {"error": {"message": f"refused: {request.headers['authorization']}"}})

    servers = {"a": serve(POOR), "b": serve(echo), "c": serve("Bram Stoker")}
    for name in servers:
        monkeypatch.setenv(f"KEY_{name}", f"sk-{name}-Zq81xWv0")
    tiers = {name: {"url": server.url, "api_key_env": f"KEY_{name}"} for name, server in servers.items()}
    limits = {"max_cost_per_period": 99, "ledger": "spend.json"}
    with caplog.at_level(logging.DEBUG):
        result = Router(write_policy(tmp_path, tiers, verified=["a"], limits=limits)).ask("Who wrote Dracula?")
    assert (result.answer, result.action) == ("Bram Stoker", "escalate")
    assert outcomes(result) == ["rejected", "failed", "accepted"] and result.cost.total == pytest.approx(0.04)
    for name, server in servers.items():
        assert [request.headers["authorization"] for request in server.requests] == [f"Bearer sk-{name}-Zq81xWv0"]
    files = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "Zq81xWv0" not in json.dumps(result.to_dict()) + caplog.text + files


def test_a_key_in_the_file_is_refused_without_being_shown(tmp_path):
    with pytest.raises(PolicyError, match="api_key_env") as caught:
        Router(write_policy(tmp_path, {"a": {"url": dead_url(), "api_key": "hunter2"}}))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("step", [None, Fail(500), Fail(429, headers={"retry-after": "3600"}), Stall()])
def test_a_failing_tier_falls_through_and_then_cools_down(tmp_path, serve, step):
    first = {"url": serve(step).url if step else dead_url(), "retries": 0, "timeout_seconds": 0.2}
    router = Router(write_policy(tmp_path, {"a": first, "b": serve("Bram Stoker").url}))
    results = [router.ask("Who?") for _ in range(4)]
    assert all(result.answer == "Bram Stoker" and outcomes(result) == ["failed", "accepted"] for result in results)
    assert ["cooling down" in results[n].steps[0].reason for n in (0, 3)] == [False, True]


@pytest.mark.parametrize(("step", "retryable"), [(Fail(401), False), (None, True)])
def test_a_rejected_draft_and_an_outage_give_an_error_not_an_abstention(tmp_path, serve, step, retryable):
    tiers = {"a": serve(POOR).url, "b": {"url": serve(step).url if step else dead_url(), "retries": 0}}
    with pytest.raises(RemoteError) as caught:
        Router(write_policy(tmp_path, tiers, verified=["a"])).ask("Who?")
    assert caught.value.retryable == retryable and "Shelley" not in str(caught.value)


def test_a_stream_shows_no_rejected_draft(tmp_path, serve):
    tiers = {"a": serve(POOR).url, "b": serve("Bram Stoker").url}
    stream = Router(write_policy(tmp_path, tiers, verified=["a"])).stream("Who?")
    assert list(stream) == ["Bram", " Stoker"] and stream.result.usage.output_tokens == 10


def test_a_stream_cut_part_way_is_not_continued_by_another_tier(tmp_path, serve):
    second, seen = serve("Bram Stoker"), []
    router = Router(write_policy(tmp_path, {"a": serve("ok", Say("Mary Shelley", cut_after=2)).url, "b": second.url}))
    router.ask("Who?")  # a model's first reply is not streamed
    with pytest.raises(RemoteError):
        for text in router.stream("Who?"):
            seen.append(text)
    assert seen == ["Mary"] and second.count == 0


def test_a_row_without_logprobs_fails_alone(tmp_path, serve):
    server = serve(lambda request: Say("Yes.", logprob=None if request.question == "odd" else -0.1))
    rows = Router(write_policy(tmp_path, {"a": server.url}, verified=["a"])).ask_many(["one", "odd", "two"])
    assert rows[0].verified and rows[2].verified and "log-probabilities" in str(rows[1])


def capped(folder, url, **tier):
    # With max_tokens at 256, one call's reservation is about 0.59.
    limits = {"max_cost_per_period": 1, "period": "month", "ledger": "spend.json"}
    return write_policy(folder, {"a": {"url": url, **tier}}, limits=limits)


def test_eight_parallel_requests_with_budget_for_one(tmp_path, serve):
    server = serve(Say(usage=(10, 256), delay=0.1))
    router = Router(capped(tmp_path, server.url))
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(router.ask, "Who?") for _ in range(8)]
    refusals = [one.exception() for one in asked if one.exception()]
    assert [one.result().cost.total for one in asked if not one.exception()] == [pytest.approx(0.522)]
    assert all(isinstance(error, BudgetError) and "next month" in str(error) for error in refusals)
    with pytest.raises(BudgetError):
        Router(capped(tmp_path, server.url)).ask("After a restart?")
    assert server.count == 1


def test_a_timed_out_attempt_counts_against_the_cap(tmp_path, serve):
    server = serve(Stall(), "too dear")
    with pytest.raises(BudgetError):
        Router(capped(tmp_path, server.url, timeout_seconds=0.3)).ask("Who?")
    assert server.count == 1


def test_a_timed_out_attempt_shows_in_the_cost(tmp_path, serve):
    policy = write_policy(tmp_path, {"a": {"url": serve(Stall(), "ok").url, "timeout_seconds": 0.5}})
    assert Router(policy).ask("Who?").cost.total > 0.512 + 0.02


def test_a_request_cap_passes_over_the_dear_route(tmp_path, serve):
    dear, free = serve(), {"url": serve("cheap").url, "price": {"input_per_million": 0, "output_per_million": 0}}
    router = Router(write_policy(tmp_path, {"a": dear.url, "b": free}, limits={"max_cost_per_request": 0.2}))
    result = router.ask("Who?")
    assert result.answer == "cheap" and "max_cost_per_request" in result.steps[0].reason and dear.count == 0
    assert router.ask("Who?", max_tokens=10).route == "a"


def test_the_deadline_covers_the_whole_request(tmp_path, serve):
    first, second, third = serve(Fail(500)), serve(Stall()), serve()
    tiers = {"a": {"url": first.url, "retries": 0}, "b": second.url, "c": third.url}
    with pytest.raises(DeadlineError) as caught:
        Router(write_policy(tmp_path, tiers, limits={"deadline_seconds": 1})).ask("Who?")
    assert caught.value.retryable and second.dropped.wait(5) and third.count == 0
