"""With a cap set, the provider's own bill stays under it."""

import asyncio
import json
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient

from benchmarks.support.biller import IMAGE, PRICE, STORED_FILE, Biller, asking, bill_under, file_of, pdf
from benchmarks.support.upstream import Fail, Raw, Say, Stall, Upstream, event
from kenroute import KenrouteError, Router
from kenroute.errors import BudgetError, DeadlineError, RemoteError
from tests.serving.harness import until
from tests.support.tiers import SURE, write_policy


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *steps: stack.enter_context(Upstream(*steps))


@pytest.fixture
def capped(tmp_path):
    def make(*servers, period=None, request=None, deadline=None, tier=(), **keys):
        limits = {"max_cost_per_request": request, "deadline_seconds": deadline}
        if period:
            limits |= {"max_cost_per_period": period, "period": "month", "ledger": "spend.json"}
        tiers = {name: {"url": s.url, "price": PRICE, **dict(tier)} for name, s in zip("ab", servers, strict=False)}
        return Router(write_policy(tmp_path, tiers, limits=limits, **keys))

    return make


def spent(folder):
    return max(json.loads((folder / "spend.json").read_text())["spent"].values())


async def test_mixed_traffic_uses_most_of_a_cap_and_no_more(tmp_path):
    bill, outcomes = await bill_under(4, tmp_path, requests=300, seed=1)
    assert 0.85 * 4 <= bill <= 4 and outcomes["BudgetError"] and outcomes["leaves"]


DEAR = {
    "thinking": "think 9000",
    "many pages in a small file": asking("Read", pdf(40)),
    "a large file": asking("Read", file_of(b"%PDF-1.4 " + bytes(600_000))),
    "a file by its id": asking("Read", STORED_FILE),
    "images": asking("Look", *[IMAGE] * 5),
    "a token for each byte": "ꙮ" * 30_000,
}


@pytest.mark.parametrize("query", DEAR.values(), ids=DEAR)
async def test_neither_cap_is_passed_by_many_dear_requests_at_once(serve, capped, query):
    for cap, most in (({"period": 1}, 1), ({"request": 0.05}, 0.05 * 12)):
        router = capped(serve(biller := Biller(delay=0.02)), **cap)
        await asyncio.gather(*(router.aask(query) for _ in range(12)), return_exceptions=True)
        assert biller.bill <= most


@pytest.mark.parametrize("fields", [{}, {"plugins": [{"id": "web"}]}])
def test_a_flat_fee_on_a_short_call_is_no_markup_on_long_ones(serve, capped, fields):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "cost": 0.02}
    searched = Fail(200, {"choices": [{"message": {"content": "ok"}}], "usage": usage})
    router = capped(serve(searched, "ok"), period=5, tier={"context_tokens": 128_000})
    router.ask("News?", extra_body=fields)
    assert router.ask("word " * 5000).answer == "ok"


def test_a_pdf_of_few_pages_fits_a_small_cap(serve, capped):
    assert capped(serve(Biller()), request=0.05).ask(asking("Read", pdf(2))).answer == "word "


def test_piled_up_accents_are_normalised_in_short_slices(serve, capped, monkeypatch):
    lengths = []
    spy = SimpleNamespace(normalize=lambda form, text: lengths.append(len(text)) or text)
    monkeypatch.setattr("kenroute.models.remote.billing.bounds.unicodedata", spy)
    capped(serve(), request=5).ask("a" + "\u0301\u0316" * 40_000)
    assert sum(lengths) > 80_000 and max(lengths) < 1000


def test_a_huge_limit_is_lowered_to_what_the_cap_allows(serve, capped):
    router = capped(server := serve(Biller()), request=1)
    assert router.ask("Hi", max_tokens=128_000).finish_reason == router.ask("Hi", max_tokens=60_000).finish_reason
    lowered, kept = (request.body["max_tokens"] for request in server.requests)
    assert 66_000 < lowered < 66_667 and kept == 60_000


@pytest.mark.parametrize("keys", [{}, {"request": 1, "tier": {"price": dict.fromkeys(PRICE, 0)}}])
def test_no_limit_is_sent_where_no_cap_needs_one(serve, capped, keys):
    capped(server := serve(), **keys).ask("Hi")
    assert set(server.requests[0].body) == {"model", "messages"}


async def test_a_call_that_is_read_on_keeps_its_slot(serve, capped):
    router = capped(server := serve(Say(delay=1)), period=50, tier={"concurrency": 1})
    for _ in range(3):
        with suppress(TimeoutError):
            await asyncio.wait_for(router.aask("Hi"), 0.25)
    assert server.count == 1


def test_a_limit_of_ours_comes_down_to_what_the_server_takes(serve, capped):
    def at_most_8192(request):
        too_large = {"error": {"message": "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"}}
        return Fail(400, too_large) if request.body["max_tokens"] > 8192 else "ok"

    router = capped(server := serve(at_most_8192), request=5)
    assert router.ask("Hi").answer == router.ask("Hi").answer == "ok"
    assert [request.body["max_tokens"] for request in server.requests] == [32768, 8192, 8192]
    assert router.ask("Hi", max_tokens=9000).answer == "ok"


BROKEN = {
    "no usage": {"usage": None},
    "dropped": {"cut_after": 1},
    "dropped after a running total": {"cut_after": 2, "usage_on_every_chunk": True, "usage": (9, 1)},
}


@pytest.mark.parametrize("say", BROKEN.values(), ids=BROKEN)
def test_a_reply_that_shows_no_final_usage_counts_in_full(serve, capped, say):
    router = capped(serve(biller := Biller(**say)), period=0.3, tier={"cooldown_seconds": 0})
    for _ in range(12):
        with suppress(KenrouteError):
            list(router.stream("think 3000, say 5", max_tokens=4096))
    assert 0.15 < biller.bill <= 0.3


def test_an_error_after_unseen_thinking_is_not_free(serve, capped, tmp_path):
    step = Raw([event({"role": "assistant"}), event(error={"message": "overloaded"})])
    with pytest.raises(RemoteError):
        list(capped(serve(step), period=5, tier={"retries": 0}).stream("Hi", max_tokens=1000))
    assert spent(tmp_path) > 0.015


def test_a_reply_after_the_deadline_is_booked_at_what_it_used(serve, capped, tmp_path):
    with pytest.raises(DeadlineError):
        capped(serve(biller := Biller(delay=0.6)), period=5, deadline=0.3).ask("think 900")
    assert until(lambda: spent(tmp_path) == pytest.approx(biller.bill), 5)


def test_a_draft_that_is_rejected_early_is_booked_with_its_thinking(serve, capped, tmp_path):
    routes = [{"name": "a", "model": "a", "verify": SURE, "verify_after": 4}, {"name": "b", "model": "b"}]
    biller = Biller(logprob=-3)
    result = capped(serve(biller), serve(biller), period=5, routes=routes).ask("think 2000, say 50")
    assert result.route == "b" and spent(tmp_path) == pytest.approx(biller.bill) == result.cost.total


def test_second_opinions_share_the_cap_of_their_request(serve, capped):
    agrees = {"agreement": {"at_least": 1}}
    routes = [{"name": "a", "model": "a", "second_opinions": ["b"], "verify": agrees}, {"name": "b", "model": "b"}]
    biller = Biller(delay=0.05)
    router = capped(serve(biller), serve(biller), request=0.1, routes=routes)
    assert router.ask("think 500", max_tokens=128_000).verified
    biller.bill = 0
    with suppress(KenrouteError):
        router.ask("think 90000")
    assert 0 < biller.bill <= 0.1


def test_second_opinions_get_equal_shares(serve, capped):
    agrees = {"agreement": {"at_least": 1}}
    routes = [{"name": "a", "model": "a", "second_opinions": ["b"], "verify": agrees}, {"name": "b", "model": "b"}]
    servers = serve(Biller(delay=0.05)), serve(Biller(delay=0.05))
    capped(*servers, request=0.1, routes=routes).ask("Hi")
    assert len({server.requests[0].body["max_tokens"] for server in servers}) == 1


def test_the_gates_probes_count_against_the_cap(serve, capped):
    routes = [{"name": "a", "model": "a", "when": {"p_yes": {"at_least": 0.7}}}, {"name": "b", "model": "b"}]
    biller = Biller()
    router = capped(serve(biller), serve(biller), period=0.1, routes=routes)
    router.ask_many(["ꙮ" * 2000] * 20)
    assert 0.05 < biller.bill <= 0.1


def limit_sent(serve, capped, query="Hi", tier=(), **settings):
    capped(server := serve(), request=0.3, tier=tier).ask(query, **settings)
    body = server.requests[0].body
    return body.get("max_tokens") or body["max_completion_tokens"]


def test_the_reservation_is_at_the_dearest_rates_that_the_request_can_meet(serve, capped):
    listed = {"name": "gpt-5.6-terra"}
    priority = limit_sent(serve, capped, tier=listed, extra_body={"service_tier": "priority"})
    assert priority < 0.6 * limit_sent(serve, capped, tier=listed)

    text = "word " * 4000  # 20,000 bytes
    writes = {"price": PRICE | {"cache_write_per_million": 3.75}}
    for_an_hour = [{"role": "user", "content": [{"type": "text", "text": text, "cache_control": {"ttl": "1h"}}]}]
    long = {"price": PRICE | {"long_context": {"above_tokens": 9000, "input_per_million": 6, "output_per_million": 30}}}
    assert limit_sent(serve, capped, text, writes) <= (300_000 - 20_000 * 3.75) / 15
    assert limit_sent(serve, capped, for_an_hour, writes) <= (300_000 - 20_000 * 6) / 15
    assert limit_sent(serve, capped, text, long) <= (300_000 - 20_000 * 6) / 30


def test_a_tier_raises_a_written_price_too(serve, capped):
    reply = {"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}
    server = serve(Fail(200, reply), Fail(200, reply | {"service_tier": "priority"}))
    router = capped(server, tier={"name": "gpt-5.6-terra"})
    assert router.ask("Hi").cost.total == pytest.approx(0.0045) and router.ask("Hi").cost.total > 0.007


def test_a_tool_that_the_provider_runs_may_fill_the_context(serve, capped):
    with pytest.raises(BudgetError):
        capped(serve(), request=0.5, tier={"context_tokens": 200_000}).ask("Hi", tools=[{"type": "web_search"}])


WRAPPERS = {
    "alone": lambda model: model,
    "with_retry": lambda model: model.with_retry(wait_exponential_jitter=False),
    "with_fallbacks": lambda model: model.with_fallbacks([model]),
    "a bound limit": lambda model: model.bind(max_completion_tokens=100_000),
}


def own_model(folder, model, cap):
    limits = {"max_cost_per_request": cap}
    policy = {"models": {"a": {"price": PRICE}}, "routes": [{"name": "a", "model": "a"}], "limits": limits}
    (folder / "policy.yaml").write_text(json.dumps(policy))
    return Router(folder / "policy.yaml", models={"a": model})


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_langchain_models_retries_are_under_the_cap(serve, tmp_path, wrap):
    biller = Biller()
    server = serve(lambda request: biller(request) and Stall())
    model = ChatOpenAI(model="large", base_url=server.url, api_key="made-up", max_retries=3, timeout=0.3)
    with pytest.raises(BudgetError):
        own_model(tmp_path, wrap(model), 0.1).ask("think 90000")
    assert 0 < biller.bill <= 0.1
    assert (model.max_retries, model.root_client.max_retries, model.max_tokens) == (3, 3, None)


async def test_a_langchain_model_is_still_retried_under_a_cap(serve, tmp_path):
    server = serve(Fail(503, headers={"retry-after": "0"}), "ok")
    async with DefaultAsyncHttpxClient() as client:
        model = ChatOpenAI(model="large", base_url=server.url, api_key="made-up", http_async_client=client)
        assert (await own_model(tmp_path, model, 0.1).aask("Hi")).answer == "ok" and server.count == 2


def test_a_langchain_model_writes_one_answer_under_a_cap(serve, tmp_path):
    server = serve()
    own_model(tmp_path, ChatOpenAI(model="large", base_url=server.url, api_key="made-up", n=4), 0.1).ask("Hi")
    assert server.requests[0].body["n"] == 1


def test_a_model_that_takes_no_limit_is_not_called_under_a_cap(tmp_path):
    with pytest.raises(BudgetError, match="takes no token limit"):
        own_model(tmp_path, RunnableLambda(lambda messages: pytest.fail("it was called")), 1).ask("Hi")


CUT = Say("Bram Stoker wrote", finish="length")


def test_a_draft_that_our_limit_cut_gives_way(serve, capped):
    router = capped(serve(CUT), serve("Bram Stoker"), request=5)
    result = router.ask("Who?")
    assert (result.route, result.finish_reason, result.steps[0].outcome) == ("b", "stop", "rejected")
    assert router.ask("Who?", max_tokens=3).route == "a"


def test_a_limit_that_the_policy_chose_is_meant(serve, capped):
    result = capped(serve(CUT), serve(), request=5, generation={"max_tokens": 3}).ask("Who?")
    assert (result.route, result.finish_reason) == ("a", "length")


def test_a_local_draft_gives_way_at_the_default_limit_and_not_at_the_policys(serve, tiny, tmp_path):
    models = {"small": {"hf": tiny()}, "large": {"url": serve("Stoker").url, "name": "large", "price": PRICE}}

    def ask(**small):
        routes = [{"name": "small", "model": "small", **small}, {"name": "large", "model": "large"}]
        (tmp_path / "policy.yaml").write_text(json.dumps({"models": models, "routes": routes}, default=str))
        result = Router(tmp_path / "policy.yaml").ask("Who wrote Dracula?")
        return result.route, result.finish_reason

    assert ask() == ("large", "stop")
    assert ask(generation={"max_tokens": 8}) == ("small", "length")


def test_a_cut_shows_where_no_route_can_follow(serve, capped):
    cut = replace(CUT, usage=(10, 600))
    last = capped(serve(cut), request=0.01, verified=["a"]).ask("Who?")
    out_of_money = capped(serve(cut), serve(), request=0.01).ask("Who?")
    stream = capped(serve(cut), serve(), request=5).stream("Who?")
    assert "".join(stream) == CUT.text
    for result in (last, out_of_money, stream.result):
        assert (result.answer, result.finish_reason) == (CUT.text, "length") and "cut off" in result.warnings[0]


def test_an_answer_to_a_cut_prompt_gives_way(serve, capped):
    stream = capped(serve(Say("Made up", usage=(4096, 5))), serve("Bram Stoker")).stream("word " * 25_000)
    assert "".join(stream) == "Bram Stoker" and stream.result.steps[0].outcome == "skipped"
