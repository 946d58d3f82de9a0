"""RemoteBackend against servers on loopback that really misbehave."""

import asyncio
import gc
import itertools
import json
import logging
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from benchmarks.support.upstream import DONE, Fail, Raw, Say, Stall, Upstream, dead_url, event
from kenroute.calls import Call
from kenroute.concurrency import submit
from kenroute.errors import BudgetError, Cancelled, DeadlineError, InputError, RemoteError, TooLong, Unsupported
from kenroute.messages.queries import parse_query
from kenroute.models.backend import Capture, Generation, Prompt
from kenroute.models.remote import transport
from kenroute.models.remote.backend import RemoteBackend
from kenroute.models.remote.failures import RateLimited
from kenroute.models.remote.pacing import STRIKES
from kenroute.models.remote.spec import RemoteSpec
from kenroute.records import Usage
from tests.support.tiers import noting

KEY = "sk-made-up-4f9Qz7Lw/2Xv8Rb1Nc6"
NOW = {"retry-after": "0"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]


def prompt(query="Who wrote Dracula?", given=(), **fields):
    parsed = parse_query(query, **{"max_tokens": 20, "temperature": 0, **dict(given)})
    return Prompt(parsed.messages, parsed.settings, **fields)


def ask(backend, *arguments, **fields):
    return backend.generate([prompt(*arguments, **fields)])[0]


def within(seconds):
    return Call(deadline=time.monotonic() + seconds)


@pytest.fixture
def tier():
    opened = []

    def start(*steps, **keys):
        server = Upstream(*steps)
        backend = RemoteBackend(RemoteSpec(**{"url": server.url, "name": "large", **keys}))
        opened.extend([backend, server])
        return backend, server

    yield start
    for thing in opened:
        thing.close()


def test_the_request_carries_the_conversation_and_settings(tier):
    backend, server = tier("Bram Stoker", extra_body={"top_k": 5})
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    assert ask(backend, turns, {"stop": "\n", "seed": 0}) == Generation("Bram Stoker", "stop", Usage(10, 5))
    (request,) = server.requests
    sent = {"max_tokens": 20, "temperature": 0, "stop": ["\n"], "seed": 0, "top_k": 5}
    assert request.body == {"model": "large", "messages": turns, **sent}
    assert request.path == "/v1/chat/completions" and "authorization" not in request.headers


def test_a_reasoning_tier_renames_and_omits_fields(tier):
    backend, server = tier(max_tokens_field="max_completion_tokens", omit=["temperature"])
    ask(backend)
    assert set(server.requests[0].body) == {"model", "messages", "max_completion_tokens"}


@pytest.mark.parametrize("end", ["/", "/chat/completions", "?api-version=1"])
def test_spellings_of_the_url(tier, end):
    _, server = tier()
    backend, _ = tier(url=server.url + end)
    ask(backend)
    assert server.requests[0].path == "/v1/chat/completions" + end * end.startswith("?")


@pytest.mark.parametrize(
    "keys",
    [
        {"api_key": "hunter2"},
        {"api_key_env": "sk-hunter2"},
        {"api_key_env": "gsk_hunter2Aa81Bb72Cc63Dd54Ee"},
        {"url": "http://me:hunter2@localhost/v1"},
        {"url": "http://localhost/v1?api-key=hunter2"},
        {"extra_body": {"api_key": "hunter2"}},
    ],
)
def test_a_key_in_the_policy_is_refused_and_not_repeated(keys):
    with pytest.raises(ValidationError, match="api_key_env") as caught:
        RemoteSpec(**{"url": "http://localhost/v1", "name": "large", **keys})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("keys", [{"url": "localhost:80"}, {"url": "http://localhost:x"}, {"extra_body": {"n": 9}}])
def test_bad_specs(keys):
    with pytest.raises(ValidationError, match="base URL|sets 'n'"):
        RemoteSpec(**{"url": "http://localhost/v1", "name": "large", **keys})


@pytest.mark.parametrize(
    "step",
    [
        Fail(401, {"error": {"message": f"Incorrect API key provided: {KEY}."}}),
        Fail(401, {"error": f"bad key {KEY[:8]}****{KEY[-4:]}"}),
        Fail(400, f"<p>{'x ' * 142}Bearer {KEY}</p>"),
        Fail(500, json.dumps({"seen": KEY}).replace("/", "\\/")),
        Raw([event(error={"message": KEY})]),
        Raw([f"data: {KEY}\n\n".encode()]),
    ],
)
def test_an_echoed_key_reaches_no_error_or_log(tier, monkeypatch, caplog, step):
    monkeypatch.setenv("LARGE_KEY", KEY + "\n")
    backend, server = tier(step, api_key_env="LARGE_KEY", retries=0)
    with caplog.at_level(logging.DEBUG):
        error = ask(backend)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert isinstance(error, RemoteError)
    shown = "".join(traceback.format_exception(error)) + caplog.text
    assert not any(KEY[i : i + 8] in shown for i in range(len(KEY) - 7)) and KEY[-4:] not in shown


@pytest.mark.parametrize("value", ["", "two\nlines"])
def test_a_missing_or_broken_key_names_its_variable(tier, monkeypatch, value):
    monkeypatch.setenv("LARGE_KEY", value)
    backend, server = tier(api_key_env="LARGE_KEY")
    error = ask(backend)
    assert "LARGE_KEY" in str(error) and "lines" not in str(error) and not error.retryable and server.count == 0


def test_a_key_follows_no_redirect_and_no_proxy_on_loopback(tier, monkeypatch):
    _, elsewhere = tier()
    monkeypatch.setenv("LARGE_KEY", KEY)
    monkeypatch.setenv("http_proxy", elsewhere.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    backend, _ = tier(Fail(307, "", {"location": elsewhere.url + "/chat/completions"}), api_key_env="LARGE_KEY")
    assert "redirects are not followed" in str(ask(backend)) and elsewhere.count == 0


def test_retry_after_is_waited_out(tier):
    times = []

    def timed(step):
        return lambda request: times.append(time.monotonic()) or step

    backend, _ = tier(timed(Fail(429, headers={"retry-after-ms": "400"})), timed(Fail(503, headers=NOW)), "ok")
    assert ask(backend).text == "ok"
    assert times[1] - times[0] >= 0.4


@pytest.mark.parametrize("after", ["20", "date"])
def test_a_wait_past_the_deadline_fails_now_and_pauses_the_tier(tier, after):
    after = formatdate(time.time() + 20, usegmt=True) if after == "date" else after
    backend, server = tier(Fail(429, headers={"retry-after": after}))
    error = ask(backend, call=within(10))
    assert isinstance(error, RemoteError) and error.retryable and 10 < error.retry_after <= 20
    again = ask(backend, call=within(10))
    assert isinstance(again, RateLimited) and 10 < again.retry_after <= 20 and server.count == 1


@pytest.mark.parametrize(
    ("step", "calls", "words"),
    [
        (Fail(502, "<html><h1>Bad Gateway</h1></html>", NOW), 3, "HTTP 502 (Bad Gateway)"),
        (Fail(500, b"\xff\x00\x1b[2J", NOW), 3, "HTTP 500"),
        (Fail(500, headers={"x-should-retry": "false"}), 1, "HTTP 500"),
        (Fail(429, {"error": {"type": "insufficient_quota", "message": "no credit"}}), 1, "billing"),
        (Fail(401), 1, "api_key_env"),
        (Fail(404, {"detail": "no such model"}), 1, "no such model"),
    ],
)
def test_retries_are_bounded_and_only_where_they_can_help(tier, step, calls, words):
    backend, server = tier(step)
    error = ask(backend)
    assert isinstance(error, RemoteError) and words in str(error) and str(error).isprintable()
    assert (server.count, error.retryable) == (calls, calls > 1)


def test_a_dead_tier_cools_down_and_comes_back(tier):
    backend, server = tier(*[Fail(503)] * (STRIKES + 1), "ok", retries=0, cooldown_seconds=0.5)
    errors = [ask(backend) for _ in range(STRIKES + 2)]
    assert server.count == STRIKES and "cooling down" in str(errors[-1]) and errors[-1].retryable
    time.sleep(errors[-1].retry_after + 0.01)
    assert "cooling down" not in str(ask(backend))
    again = ask(backend)
    assert "cooling down" in str(again)
    time.sleep(again.retry_after + 0.01)
    assert ask(backend).text == "ok"


def test_a_flaky_tier_does_not_cool_down(tier):
    steps = itertools.cycle([Fail(503), Fail(503), "ok"])
    backend, _ = tier(lambda request: next(steps), retries=0)
    assert [isinstance(ask(backend), Generation) for _ in range(9)] == [False, False, True] * 3


def test_a_tier_that_stalls_past_each_deadline_cools_down(tier):
    backend, _ = tier(Stall())
    backend.load()
    assert all(isinstance(ask(backend, call=within(0.2)), DeadlineError) for _ in range(STRIKES))
    assert "cooling down" in str(ask(backend, call=within(5)))


SLOW = [
    Stall(),
    Raw(itertools.repeat(b" "), "application/json", gap=0.02),
    Raw(itertools.repeat(b": still here\n\n"), gap=0.02),
]


@pytest.mark.parametrize("step", SLOW)
def test_the_timeout_and_the_deadline_hold_against_a_stall_or_a_drip(tier, step):
    backend, server = tier(step, timeout_seconds=0.3, retries=0)
    error = ask(backend)
    assert isinstance(error, RemoteError) and error.retryable and "timeout_seconds" in str(error)
    assert server.dropped.wait(5)
    backend, server = tier(step)
    backend.load()
    assert isinstance(ask(backend, call=within(0.3)), DeadlineError) and server.dropped.wait(5)


@pytest.mark.parametrize("step", SLOW)
def test_cancelling_drops_the_connection(tier, step):
    (backend, server), call = tier(step), Call()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(ask, backend, call=call)
        assert server.arrived.wait(5)
        call.cancel.set()
        assert isinstance(pending.result(5), Cancelled)
    assert server.dropped.wait(5) and server.count == 1


def test_each_attempt_is_reserved_and_settled(tier):
    backend, _ = tier(Fail(503, headers=NOW), Stall(), Fail(504, headers=NOW), "ok", timeout_seconds=0.5, retries=3)
    reserved, settled = [], []
    assert ask(backend, "字" * 100, reserve=noting(reserved), settle=settled.append).text == "ok"
    worst = reserved[0]
    assert worst.input_tokens >= 300 and worst.output_tokens == 20
    assert reserved == [worst] * 4 and settled == [Usage(), worst, worst, Usage(10, 5)]


def test_a_refused_connection_is_retried_and_free(tier):
    (backend, _), settled = tier(url=dead_url(), retries=1), []
    error = ask(backend, settle=settled.append)
    assert "cannot be reached" in str(error) and error.retryable and settled == [Usage()] * 2


def test_nothing_is_sent_without_a_reservation(tier):
    async def refuse(worst):
        raise BudgetError("no money", retryable=True)

    (backend, server), settled = tier(), []
    assert isinstance(ask(backend, reserve=refuse, settle=settled.append), BudgetError)
    assert server.count == 0 and settled == []


def test_a_stream_equals_the_whole_reply(tier):
    text = "one\u2028two\u2029 three\x85 字 🙂\r\n end"
    (backend, server), pieces = tier(Say(text, usage_on_every_chunk=True)), []
    assert ask(backend, on_text=pieces.append) == ask(backend) == Generation(text, "stop", Usage(10, 5))
    assert "".join(pieces) == text and len(pieces) > 3
    assert "stream_options" not in server.requests[1].body


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("a \u2028\x85字:", min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_events_do_not_depend_on_how_the_bytes_are_cut(texts, end, size):
    body = "".join(f": note{end}data: {text}{end}data: x{end}{end}" for text in texts).encode()
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    splitter = transport.EventSplitter()
    found = [data.decode() for chunk in chunks for data in splitter.feed(chunk)]
    assert found == [text.lstrip(" ") + "\nx" if text.strip(" ") else "x" for text in texts]


@pytest.mark.parametrize(
    "step",
    [
        Say("Bram Stoker wrote it", cut_after=2),
        Raw([event({"content": "Bram"})]),
        Raw([event({"content": "Bram"}), DONE]),
        Raw([event({"content": "Bram"}), b'data: {"choices": [{"del\n\n', event(finish="stop"), DONE]),
        Raw([event({"content": "Bram"}), event({"content": 7}), event(finish="stop"), DONE]),
        Raw([event({"content": "Bram"}), event(error={"message": "out of memory"}), DONE]),
        Raw([event({"content": "Bram"}), event(finish="abort"), DONE]),
    ],
)
def test_a_broken_stream_is_an_error_and_is_not_retried_once_text_is_out(tier, step):
    (backend, server), pieces = tier("ok", step), []
    assert ask(backend).text == "ok"  # a model's first reply is not streamed
    error = ask(backend, on_text=pieces.append)
    assert isinstance(error, RemoteError) and error.retryable
    assert pieces == ["Bram"] and server.count == 2


def test_a_stream_cut_before_any_text_is_retried(tier):
    (backend, _), pieces = tier(Say("lost", cut_after=1), "found"), []
    assert ask(backend, on_text=pieces.append).text == "found" and pieces == ["found"]


def test_a_stream_cut_after_its_finish_reason_is_whole(tier):
    backend, _ = tier(Say("Bram Stoker", cut_after=4))
    answer = ask(backend, on_text=[].append)
    assert answer.text == "Bram Stoker" and answer.usage.output_tokens == 3 and "estimates" in answer.warnings[0]


def test_halves_of_an_emoji_are_joined_or_marked(tier):
    halves = [event({"content": text}) for text in ("a\ud83d", "\ude42", "\ud83d")]
    (backend, _), pieces = tier(Raw([*halves, event(finish="stop"), DONE])), []
    assert ask(backend, on_text=pieces.append).text == "".join(pieces) == "a🙂\ufffd"


def test_a_server_that_ignores_the_stream_flag(tier):
    body = {"choices": [{"message": {"content": [{"type": "text", "text": "whole"}]}}]}
    (backend, _), pieces = tier(Fail(200, body), Raw([event({"content": "cut up"}, "length")])), []
    assert ask(backend, on_text=pieces.append).text == "whole" and pieces == ["whole"]
    assert ask(backend).finish_reason == "length"


@pytest.mark.parametrize("on_text", [None, [].append])
def test_tool_calls_come_back_whole(tier, on_text):
    calls = (("add", {"a": 1, "b": "字字字"}), ("now", ""))
    backend, server = tier(Say(None, tool_calls=calls, finish="stop"), Say(None, tool_calls=calls, finish="length"))
    answer = ask(backend, given={"tools": TOOLS, "tool_choice": "required"}, on_text=on_text)
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == [calls[0], ("now", {})]
    assert (answer.text, answer.finish_reason, answer.warnings) == ("", "tool_calls", ())
    assert server.requests[0].body["tools"] == TOOLS and server.requests[0].body["tool_choice"] == "required"
    assert ask(backend, given={"tools": TOOLS}, on_text=on_text).finish_reason == "length"


def test_streamed_calls_that_share_an_index_stay_apart(tier):
    calls = [{"index": 0, "id": name, "function": {"name": name, "arguments": {"x": 1}}} for name in "ab"]
    backend, _ = tier(Raw([*(event({"tool_calls": [call]}) for call in calls), event(finish="tool_calls")]))
    found = ask(backend, on_text=[].append).tool_calls
    assert [(call.id, call.arguments) for call in found] == [("a", '{"x": 1}'), ("b", '{"x": 1}')]


def test_odd_replies_are_named_and_spare_the_batch(tier):
    steps = {
        "fine": Say("a b", logprob=-0.5),
        "no logprobs": Say("a", logprob=None),
        "null": Say(None),
        "refusal": Fail(200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}),
        "page": Fail(200, "<html>Sign in</html>"),
        "no choices": Fail(200, {"choices": []}),
        "list": Fail(200, [1]),
        "overflow": Fail(400, {"error": {"code": "context_length_exceeded", "message": "too many tokens"}}),
    }
    backend, _ = tier(lambda request: steps[request.question], retries=0, cooldown_seconds=0)
    rows = dict(zip(steps, backend.generate([prompt(q, capture=Capture(logprobs=True)) for q in steps]), strict=True))
    assert rows["fine"].logprobs.tolist() == [-0.5, -0.5] and rows["fine"].warnings == ()
    assert rows["no logprobs"].logprobs is None and "no log-probabilities" in rows["no logprobs"].warnings[0]
    assert rows["null"].text == "" and "no text" in rows["null"].warnings[0]
    assert (rows["refusal"].text, rows["refusal"].finish_reason) == ("No.", "content_filter")
    assert all("not a chat completion" in str(rows[name]) for name in ("page", "no choices", "list"))
    assert isinstance(rows["overflow"], TooLong)


def test_an_endless_reply_is_cut_off(tier, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 100_000)
    backend, server = tier(Raw(itertools.repeat(b"x" * 10_000)))
    assert "sent over 100,000 bytes" in str(ask(backend)) and server.dropped.wait(5)


def test_what_a_tier_cannot_take_is_refused_unsent(tier):
    backend, server = tier(tools=False, images=False, context_tokens=100)
    assert backend.refusal(prompt()) is None
    assert isinstance(ask(backend, given={"tools": TOOLS}), Unsupported)
    assert isinstance(ask(backend, IMAGE), Unsupported)
    assert isinstance(ask(backend, "word " * 200), TooLong)
    assert isinstance(ask(backend, given={"response_format": {"type": object()}}), InputError)
    assert server.count == 0
    backend, server = tier()
    ask(backend, IMAGE)
    assert server.requests[0].body["messages"] == IMAGE


def test_batches_run_side_by_side_within_one_limit(tier):
    three = threading.Barrier(3, timeout=10)

    def echo(request):
        three.wait()
        return Say(request.question, delay=0.02)

    backend, server = tier(echo, concurrency=3)
    batches = [[f"{side} {n}" for n in range(6)] for side in "ab"]
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda batch: [row.text for row in backend.generate([prompt(q) for q in batch])], batches)
        assert list(answers) == batches
    assert server.peak == 3 == server.connections


async def test_slots_go_in_order_of_arrival_and_waiting_holds_no_thread(tier):
    release = threading.Event()
    backend, server = tier(Say(hold=release), concurrency=1)
    tasks = [asyncio.wrap_future(submit(backend.answer(prompt(str(n))))) for n in range(60)]
    await asyncio.to_thread(server.arrived.wait, 5)
    assert sum(thread.name.startswith("kenroute") for thread in threading.enumerate()) < 10
    release.set()
    await asyncio.gather(*tasks)
    assert [request.question for request in server.requests] == [str(n) for n in range(60)]


@pytest.mark.parametrize("wanted", [True, False])
def test_a_watcher_sees_the_opening_once_and_can_stop_the_answer(tier, wanted):
    (backend, server), seen = tier(Say("word " * 30, gap=0.005)), []
    answer = ask(backend, watch=noting(seen, wanted), watch_after=3, capture=Capture(logprobs=True))
    assert [(partial.text, len(partial.logprobs)) for partial in seen] == [("word word word", 3)]
    if wanted:
        assert (answer.text, answer.finish_reason) == ("word " * 30, "stop")
    else:
        assert (answer.text, answer.finish_reason) == ("word word word", "stopped")
        assert answer.usage.output_tokens < 6 and server.dropped.wait(5)


def test_a_proxy_is_used_for_other_hosts(tier, monkeypatch):
    _, proxy = tier("through the proxy")
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    url = proxy.url.replace("127.0.0.1", "127.0.0.2")
    assert ask(tier(url=url)[0]).text == "through the proxy"
    assert proxy.requests[0].path == url + "/chat/completions"


def test_nothing_is_kept_from_past_requests():
    steps = itertools.cycle(["a b c", "a b c", Fail(503, headers=NOW), Say("a b", cut_after=2)])
    with Upstream(lambda request: next(steps), keep=False) as server:
        backend = RemoteBackend(RemoteSpec(url=server.url, name="large", cooldown_seconds=0))

        def objects_after(count):
            for _ in range(count):
                ask(backend, on_text=[].append)
            gc.collect()
            return len(gc.get_objects())

        warm = objects_after(42)
        assert objects_after(402) - warm < 300
        backend.close()
