"""What real servers send: calls in odd pieces, usage in each provider's form, thinking, and errors in any wording."""

import json

import pytest

from benchmarks.support.upstream import DONE, Fail, Raw, Say, event
from kenroute.errors import TooLong, Unsupported
from kenroute.models.backend import Capture
from kenroute.models.prices import Price, listed_price
from kenroute.models.remote.failures import Filtered, KeyRefused, RateLimited, RequestRefused, StatusError, status_error
from kenroute.models.remote.replies.pieces import ToolCalls
from kenroute.models.remote.replies.usage import read_usage
from kenroute.records import Usage
from tests.models.test_remote import TOOLS, ask, tier  # noqa: F401

# ruff: noqa: F811
A, B = '{"x": {"y": 1}}', '{"z": 2}'
ONE, TWO = [("add", A)], [("add", A), ("add", B)]


def piece(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


PIECES = {
    "interleaved": (
        [(0, "a", "add"), (1, "b", "add"), (0, None, None, A[:6]), (1, "", "", B), (0, "", "", A[6:])],
        TWO,
    ),
    "no index": ([(None, "a", "add", A[:6]), (None, None, None, A[6:]), (None, "b", "add", B)], TWO),
    "no index or id": ([(None, "", "add", A), (None, "", "add", B)], TWO),
    "one index, no id": ([(0, None, "add", A), (0, None, "add", ""), (0, None, None, B)], TWO),
    "one id for two": ([(0, "a", "add", A), (1, "a", "add", B)], TWO),
    "one id for two, in pieces": ([(0, "a", "add"), (0, "a", "", A), (1, "a", "add"), (1, "a", "", B)], TWO),
    "one id and index for two": ([(0, "a", "add", A), (0, "a", "add", B)], TWO),
    "one index, told by id": ([(0, "a", "add"), (0, "b", "add"), (0, "a", None, A), (0, "b", None, B)], TWO),
    "two with no arguments": ([(0, "a", "now"), (0, "b", "now")], [("now", "{}")] * 2),
    "two names, nothing else": ([(0, None, "now", "{}"), (0, None, "add", A)], [("now", "{}"), *ONE]),
    "name in pieces": ([(0, "a", "a"), (0, None, "dd"), (0, None, None, A)], ONE),
    "name repeated": ([(0, "a", "add", A[:6]), (0, "a", "add", A[6:])], ONE),
    "name last": ([(0, None, None, A), (0, "a", "add")], ONE),
    "an id for each piece": ([(0, "a", "add", A[:3]), (0, "b", "add", A[3:]), (0, "c", None, "")], ONE),
    "an index for each piece": ([(0, "a", "add"), (1, None, None, A[:6]), (2, None, None, A[6:])], ONE),
    "all so far each time": ([(0, "a", "add", A[:3]), (0, None, None, A[:9]), (0, None, None, A)], ONE),
    "whole again at the end": ([(0, "a", "add", A[:6]), (0, None, None, A[6:]), (0, "a", "add", A)], ONE),
    "a placeholder first": ([(0, "a", "add", "{}"), (0, None, None, A[:4]), (0, None, None, A[4:])], ONE),
    "an object": ([(0, "a", "add", json.loads(A))], ONE),
    "an empty piece last": ([(0, "a", "add", A), (1, None, None, "")], ONE),
    "cut short": ([(0, "a", "add", A[:6])], [("add", A[:6])]),
}


@pytest.mark.parametrize("case", PIECES)
def test_tool_calls_in_odd_pieces(case):
    calls, (pieces, expected) = ToolCalls(), PIECES[case]
    for one in pieces:
        calls.add(piece(*one))
    found = calls.finished()
    assert [(call.name, call.arguments) for call in found] == expected
    assert len({call.id for call in found if call.id}) == len(expected)


def test_a_custom_call_and_a_stream_with_no_finish_reason(tier):
    pieces = [{"index": 0, "id": "a", "type": "custom", "custom": {"name": "sql", "input": "select"}}]
    pieces.append({"index": 0, "custom": {"input": " 1"}})
    backend, server = tier(Raw([*(event({"tool_calls": [one]}) for one in pieces), DONE]))
    (call,) = ask(backend, on_text=[].append).tool_calls
    assert call.to_openai() == {"id": "a", "type": "custom", "custom": {"name": "sql", "input": "select 1"}}
    assert server.count == 1


def counts(read, written, total=None, **more):
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": total, **more}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (counts(40, 910, 950, completion_tokens_details={"reasoning_tokens": 900}), Usage(40, 910, 0, 0, 900)),
        (counts(40, 10, 950, completion_tokens_details={"reasoning_tokens": 900}), Usage(40, 910, 0, 0, 900)),
        (counts(40, 10, completion_tokens_details={"reasoning_tokens": 900}), Usage(40, 910, 0, 0, 900)),
        (counts(40, 99, 159, completion_tokens_details={"reasoning_tokens": 20}), Usage(40, 119, 0, 0, 20)),
        (counts(20, 5, 825, prompt_tokens_details=None), Usage(20, 805, 0, 0, 800)),
        (counts(20, None, 825), Usage(20, 805, 0, 0, 805)),
        (counts(100, 5, prompt_cache_hit_tokens=64, prompt_tokens_details={"cached_tokens": 64}), Usage(100, 5, 64)),
        (counts(100, 5, 105, cache_read_input_tokens=60, cache_creation_input_tokens=30), Usage(100, 5, 60, 30)),
        (counts(10, 5, 105, cache_read_input_tokens=60, cache_creation_input_tokens=30), Usage(100, 5, 60, 30)),
        (counts(9, 5, cost=0.0), Usage(9, 5, reported_cost=0.0)),
        (counts(9, 5, cost=1, cost_details={"upstream_inference_cost": 1}), Usage(9, 5, reported_cost=1)),
        (counts(9, 5, cost=1, is_byok=True, cost_details={"upstream_inference_cost": 2}), Usage(9, 5, reported_cost=3)),
        (counts(9, 5, cost_in_usd_ticks=5 * 10**9), Usage(9, 5, reported_cost=0.5)),
        (counts(9.0, 5, cost=-1), Usage(9, 5)),
        (counts(0, 0, 0), None),
    ],
)
def test_each_token_is_counted_once(block, expected):
    assert read_usage(block) == expected


def test_cached_and_long_prompts_have_their_own_rates():
    longer = {"above_tokens": 10_000, "input_per_million": 2, "output_per_million": 15}
    price = Price(input_per_million=1, output_per_million=10, cached_per_million=0.1, long_context=longer)
    assert price.of(Usage(10_000, 5, 9_900)) == pytest.approx(0.00114)
    assert price.of(Usage(10_001, 100)) == pytest.approx(0.021502)


@pytest.mark.parametrize("tokens", [1000, 300_000])
@pytest.mark.parametrize("name", ["gpt-5.5", "claude-sonnet-4-5", "gemini-3-pro-preview"])
def test_listed_prices_agree_with_the_tables_own_arithmetic(name, tokens):
    import genai_prices

    theirs = genai_prices.Usage(input_tokens=tokens, output_tokens=70, cache_read_tokens=500, cache_write_tokens=200)
    expected = float(genai_prices.calc_price(theirs, name).total_price)
    assert listed_price(name).of(Usage(tokens, 70, 500, 200)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["llama3.1:70b", "gpt-oss:20b", "openai/gpt-oss-20b", "mistral:7b", "Qwen/Qwen3-8B"])
def test_open_weights_on_an_unknown_server_have_no_listed_price(name):
    assert listed_price(name, "http://127.0.0.1:1/v1") is None


def error(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "retry"),
    [
        (400, [error("The input token count (9) exceeds the maximum number of tokens allowed (8).")], TooLong, None),
        (500, error("the request exceeds the available context size"), TooLong, None),
        (429, error("Request too large for gpt-5 on tokens per min (TPM)", code="rate_limit_exceeded"), TooLong, None),
        (200, error("This endpoint's maximum context length is 8 tokens", code=400), TooLong, None),
        (200, error("Payment needed", code=402), StatusError, None),
        (200, error("Slow down", code=429), RateLimited, 0),
        (200, error("Provider returned error", code=400, metadata={"raw": '{"error": "bad x"}'}), RequestRefused, None),
        (200, error("upstream died"), StatusError, 0),
        (403, error("This model requires moderation. Your input was flagged", code=403), Filtered, None),
        (400, error("The response was filtered", code="content_filter"), Filtered, None),
        (500, error("image input is not supported - hint: provide the mmproj"), Unsupported, None),
        (400, error("registry.example/small does not support tools"), Unsupported, None),
        (400, [error("API key not valid. Please pass a valid API key.")], KeyRefused, None),
        (400, error("Your credit balance is too low to access the API."), StatusError, None),
        (429, error("You exceeded your current quota", code="insufficient_quota"), StatusError, None),
        (429, [error("You exceeded your current quota", details=[{"retryDelay": "7s"}])], RateLimited, 7),
        (403, error("Rate limit reached. Please try again in 1m2.5s."), RateLimited, 62.5),
        (429, error("Please try again in 250ms."), RateLimited, 0.25),
        (422, {"detail": [{"msg": "Field required", "input": "what is a rate limit?"}]}, RequestRefused, None),
        (400, error("'msg': 'Field required', 'input': 'Convert 5 metres per second'"), RequestRefused, None),
        (400, error("Input should be a list [input_value='my invalid API key']"), RequestRefused, None),
    ],
)
def test_errors_are_told_by_their_meaning(status, body, kind, retry):
    found = status_error("large", status, {}, json.dumps(body).encode(), None)
    assert type(found) is kind and "{" not in str(found)
    assert (found.retryable, found.retry_after or 0) == (retry is not None, retry or 0)


def test_an_error_inside_a_200_is_neither_billed_nor_retried_in_vain(tier):
    (backend, server), settled = tier(Fail(200, error("No credits", code=402))), []
    assert "billing" in str(ask(backend, settle=settled.append)) and server.count == 1 and settled == [Usage()]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("text", ["<think>Canberra? No.</think> Sydney", "\n[THINK]Canberra? No.[/THINK]\n\nSydney"])
def test_thinking_is_not_the_answer(tier, streamed, text):
    (backend, _), pieces = tier(Raw([*(event({"content": letter}) for letter in text), event(finish="stop")])), []
    answer = ask(backend, on_text=pieces.append if streamed else None)
    assert (answer.text, answer.thinking, "".join(pieces)) == ("Sydney", "Canberra? No.", "Sydney" * streamed)


def test_a_models_first_stream_shows_no_thinking(tier):
    (backend, _), pieces = tier("Canberra? No.\n</think>\n\nSydney"), []
    assert ask(backend, on_text=pieces.append).thinking == "Canberra? No." and "".join(pieces) == "Sydney"


@pytest.mark.parametrize(
    ("replies", "streams"), [([], False), (["Perth"], True), (["Hm.</think>Perth", "Perth"], False)]
)
def test_what_a_models_replies_showed_outlasts_the_process(tier, replies, streams):
    _, server = tier(*replies, Say("Sydney is", cut_after=2))
    for _ in replies:
        ask(tier(url=server.url)[0])
    for name, expected in (("other", []), ("large", ["Sydney"] * streams)):
        pieces = []
        ask(tier(url=server.url, name=name, retries=0)[0], on_text=pieces.append)
        assert pieces == expected


def test_one_plain_reply_does_not_unlearn_that_a_model_thinks(tier):
    (backend, _), pieces = tier("Hm.</think>Sydney", "Perth", "Hm.</think>Sydney"), []
    assert [ask(backend, on_text=pieces.append).text for _ in range(3)] == pieces == ["Sydney", "Perth", "Sydney"]


def test_a_mark_that_a_caller_asked_for_teaches_nothing(tier):
    backend, _ = tier("x</think>y", Say("Sydney is", finish="length"))
    ask(backend, "Write x</think>y")
    assert ask(backend).text == "Sydney is"


def test_a_mark_from_a_tools_result_teaches_nothing(tier):
    backend, _ = tier("x</think>y", Say("Sydney is", finish="length"))
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    turns = [{"role": "user", "content": "Show the log"}, {"role": "assistant", "tool_calls": [call]}]
    ask(backend, [*turns, {"role": "tool", "tool_call_id": "a", "content": "x</think>y"}])
    assert ask(backend).text == "Sydney is"


def test_a_reply_with_no_finish_reason_that_filled_its_limit_is_cut(tier):
    usage = {"prompt_tokens": 9, "completion_tokens": 20}
    assert ask(tier(Raw([event({"content": "Syd"}), event(usage=usage), DONE]))[0]).finish_reason == "length"


def test_a_block_that_the_template_opened_is_held_back_once_that_is_known(tier):
    (backend, _), pieces = tier("Canberra? No.\n</think>\n\nSydney"), []
    assert ask(backend).text == ask(backend, on_text=pieces.append).text == "".join(pieces) == "Sydney"


@pytest.mark.parametrize("text", ["Close it with </think> at the end.", "Use `</think>`.", '{"tag": "a</think>b"}'])
def test_an_answer_may_speak_of_the_tags(tier, text):
    assert ask(tier(text)[0]).text == text


@pytest.mark.parametrize("apart", [False, True])
def test_only_the_answers_log_probabilities_count(tier, apart):
    tokens = [("<think>", -0.05), *[(" Sydney", -0.05)] * 100, ("</think>", -0.05), (" Syd", -3), ("ney", -3)]
    message = {"content": "".join(token for token, _ in tokens)}
    if apart:
        message = {"reasoning_content": " Sydney" * 100, "content": "Sydney"}
    entries = [{"token": token, "logprob": value} for token, value in tokens]
    backend, _ = tier(Fail(200, {"choices": [{"message": message, "logprobs": {"content": entries}}]}))
    assert ask(backend, capture=Capture(logprobs=True)).logprobs.tolist() == [-3, -3]


def test_raw_logits_are_not_taken_for_log_probabilities(tier):
    answer = ask(tier(Say("Sydney", logprob=17.5))[0], capture=Capture(logprobs=True))
    assert answer.logprobs is None and "raw logits" in answer.warnings[0]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("word", "count", "read"), [("word ", 9000, 4096), ("word ", 5000, 4096), ("长", 18000, 2500)])
def test_a_prompt_that_the_server_cut_is_too_long(tier, word, count, read, streamed):
    (backend, _), pieces = tier("ok", Say(usage=(read, 5))), []
    assert ask(backend).text == "ok"
    error = ask(backend, word * count, on_text=pieces.append if streamed else None)
    assert isinstance(error, TooLong) and "has cut it" in str(error) and pieces == []


WHOLE_PROMPTS = {
    "English": ("word " * 9000, 9000),
    "indented code": ((" " * 60 + "pass\n") * 1000, 3000),
    "a ruled table": (("|" + "-" * 120 + "|\n") * 500, 2500),
    "Hindi": ("भारत की राजधानी नई दिल्ली है " * 600, 4096),
    "Russian": ("Правительство рассматривает предложение " * 1300, 4096),
    "earlier thinking": (
        [("user", "Hi"), ("assistant", f"<think>{'hm ' * 9000}</think>Hi"), ("user", "a " * 1100)],
        1150,
    ),
}


@pytest.mark.parametrize(("query", "read"), WHOLE_PROMPTS.values(), ids=WHOLE_PROMPTS)
def test_a_prompt_of_few_tokens_for_its_size_is_not_taken_for_cut(tier, query, read):
    assert ask(tier(Say(usage=(read, 5)))[0], query).text == "ok"


def test_an_incomplete_response_is_cut_whatever_its_reason(tier):
    output = [{"type": "message", "content": [{"type": "output_text", "text": "The dose is"}]}]
    body = {"status": "incomplete", "incomplete_details": {"reason": "max_time_limit"}, "output": output}
    assert ask(tier(Fail(200, body), api="responses")[0]).finish_reason == "length"


def test_the_responses_api_gets_parts_tools_and_a_schema_in_its_own_form(tier):
    text = {"type": "output_text", "text": "{}"}
    backend, server = tier(Fail(200, {"output": [{"type": "message", "content": [text]}]}), api="responses")
    parts = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": "What?"}]
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
    given = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}, "response_format": form}
    given |= {"reasoning_effort": "low", "responses_body": {"reasoning": {"summary": "auto"}}}
    assert ask(backend, [{"role": "user", "content": parts}], given).text == "{}"
    sent = server.requests[0].body
    assert server.requests[0].path == "/v1/responses" and sent["max_output_tokens"] == 20 and sent["store"] is False
    assert [part["type"] for part in sent["input"][0]["content"]] == ["input_image", "input_text"]
    assert sent["tools"] == [{"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}]
    assert sent["tool_choice"] == {"type": "function", "name": "add"}
    assert sent["text"] == {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}
    assert sent["reasoning"] == {"summary": "auto", "effort": "low"}


def test_a_default_that_an_error_only_quotes_is_sent_again_afterwards(tier, monkeypatch):
    monkeypatch.setenv("PLACEHOLDER_KEY", "t")
    quoting = Fail(400, error("Invalid image in {'temperature': 0}"))
    backend, server = tier(quoting, quoting, "ok", api_key_env="PLACEHOLDER_KEY")
    assert isinstance(ask(backend, defaults=frozenset({"temperature"})), RequestRefused)
    assert ask(backend, defaults=frozenset({"temperature"})).text == "ok"
    assert ["temperature" in request.body for request in server.requests] == [True, False, True]
