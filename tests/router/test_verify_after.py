"""A draft is tested at its first tokens, then stopped or streamed."""

from contextlib import ExitStack

import pytest

from benchmarks.support.upstream import Say, Upstream
from kenroute import Router
from kenroute.errors import PolicyError, RemoteError
from tests.support.tiers import PRICE, SURE

LONG = " ".join(["word"] * 400)
ANY = {"glu": {"at_least": -99}, "mean_logprob": {"at_least": -99}}


@pytest.fixture
def remote(write_policy):
    with ExitStack() as stack:

        def make(step, **route):
            small, large = stack.enter_context(Upstream(step)), stack.enter_context(Upstream("Stoker"))
            models = {n: {"url": s.url, "name": n, "price": PRICE} for n, s in (("small", small), ("large", large))}
            models["small"]["name"] = "gpt-4o"  # known not to start inside its thinking, so its first reply streams
            first = {"name": "small", "model": "small", "verify": SURE, "verify_after": 8} | route
            policy = write_policy(cost_unit="usd", models=models, routes=[first, {"name": "large", "model": "large"}])
            return stack.enter_context(Router(policy)), small

        yield make


def test_a_doomed_remote_draft_is_stopped_and_never_shown(remote):
    router, small = remote(Say(LONG, logprob=-3, gap=0.01, usage=(10, 400)))
    *text, result = router.events("Hi")
    assert text == ["Stoker"] and [step.outcome for step in result.steps] == ["rejected", "accepted"]
    assert small.dropped.wait(30) and result.usage.output_tokens < 30


def test_a_good_remote_draft_streams_and_says_how_much_was_checked(remote):
    router, _ = remote(Say(LONG, usage=(10, 400)))
    *text, result = router.events("Hi")
    assert "".join(text) == result.answer == LONG and len(text[0].split()) == 8 and len(text) > 100
    assert (result.verified, result.checked_tokens, result.cost.total) == (True, 8, pytest.approx(0.81))


def test_an_answer_that_ends_first_is_checked_whole(remote):
    assert remote(Say("Bram Stoker", usage=(10, 2)))[0].ask("Hi").checked_tokens == 2
    assert remote(Say("Mary Shelley", logprob=-3))[0].ask("Hi").route == "large"


def test_a_break_after_the_check_escalates_unless_text_has_gone_out(remote):
    router, _ = remote(Say(LONG, cut_after=30))
    result = router.ask("Hi")
    assert (result.route, result.verified, result.checked_tokens) == ("large", None, None)
    with pytest.raises(RemoteError):
        list(router.stream("Hi"))


def test_leaving_after_the_check_stops_the_model(remote):
    router, small = remote(Say(LONG, gap=0.01))
    next(iter(router.stream("Hi")))
    assert small.dropped.wait(30)


def test_a_signal_of_the_whole_answer_is_refused(remote):
    with pytest.raises(PolicyError, match="cut_off needs the whole answer"):
        remote("ok", verify={"cut_off": {"below": 1}})


def test_a_local_draft_is_judged_on_its_start_and_is_otherwise_the_same(tiny, write_policy):
    def ask(max_tokens=24, **route):
        routes = [{"name": "direct", "model": "m", "verify": ANY} | route]
        policy = write_policy(models={"m": {"hf": tiny()}}, generation={"max_tokens": max_tokens}, routes=routes)
        return Router(policy).ask("Who wrote Dracula?")

    whole, start, early = ask(), ask(6), ask(verify_after=6)
    assert (early.answer, early.cost.total) == (whole.answer, pytest.approx(whole.cost.total))
    assert (early.checked_tokens, whole.checked_tokens) == (6, 24)
    assert early.signals == pytest.approx(start.signals, abs=1e-5)
    stopped = ask(verify_after=6, verify={"mean_logprob": {"at_least": -1e-9}})
    assert (stopped.action, stopped.usage.output_tokens) == ("abstain", 6)
    assert stopped.cost.total == pytest.approx(start.cost.total)
