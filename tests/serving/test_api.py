"""What a client of the OpenAI API sees."""

import json
import threading

import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from benchmarks.support.upstream import Fail, Say, Stall, Upstream, dead_url
from kenroute import Router
from tests.serving.harness import ASK, QUICK, UNSURE, saying, serving, until
from tests.support.tiers import write_policy

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}


def events(response):
    lines = [line[6:] for line in response.text.split("\n\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def test_a_completion_carries_the_result(scripted):
    raw = scripted().openai.chat.completions.with_raw_response.create(**ASK)
    reply = openai.types.chat.ChatCompletion.model_validate(json.loads(raw.text))
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Bram Stoker", "stop")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("large-model", 10, 15)
    assert reply.kenroute["usage"]["input_tokens"] == 20
    assert [step["outcome"] for step in reply.kenroute["steps"]] == ["rejected", "accepted"]
    assert reply.kenroute["request_id"] == raw.headers["x-request-id"] == reply.id.removeprefix("chatcmpl-")
    assert len(reply.kenroute["policy_hash"]) == 16


def test_the_callers_messages_and_settings_reach_the_tier(scripted):
    client = scripted()
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *ASK["messages"]]
    client.chat(messages=messages, max_completion_tokens=7, temperature=0.3, stop="END", seed=4, user="u", n=1)
    sent = client.large.requests[-1].body
    assert sent["messages"] == messages
    assert [sent[name] for name in ("max_completion_tokens", "temperature", "stop", "seed")] == [7, 0.3, "END", 4]


def test_a_rejected_draft_never_streams_and_usage_comes_once(scripted):
    client = scripted(large=Say("Bram\u2028Stoker 😀", usage_on_every_chunk=True))
    response = client.post(stream=True, stream_options={"include_usage": True})
    assert response.content.isascii() and "wrong draft" not in response.text
    *raw, end = events(response)
    chunks = [openai.types.chat.ChatCompletionChunk.model_validate(chunk) for chunk in raw]
    assert "".join(c.choices[0].delta.content or "" for c in chunks[:-1]) == "Bram\u2028Stoker 😀"
    assert [c.usage.total_tokens for c in chunks if c.usage] == [15] and chunks[-1].choices == [] and end == "[DONE]"
    assert chunks[-2].choices[0].finish_reason == "stop" and chunks[-2].kenroute["action"] == "escalate"
    assert not any(chunk.usage or not chunk.choices for chunk in client.chat(stream=True))


def test_an_unverified_route_streams_before_its_answer_ends(scripted):
    client = scripted(large=Say("word " * 1000, gap=0.05))
    with client.chat(stream=True) as stream:
        assert next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert client.metric("kenroute_queue_length") == 1


def test_a_verified_route_sends_keep_alives_and_then_its_text(tmp_path):
    go = threading.Event()
    with Upstream(Say("Bram Stoker", hold=go), Fail(500)) as tier:
        policy = write_policy(tmp_path, {"only": {"url": tier.url, **QUICK}}, ["only"])
        with serving(policy, keep_alive_seconds=0.01) as client:
            with client.http.stream("POST", "/v1/chat/completions", json=ASK | {"stream": True}) as response:
                seen = []
                for line in response.iter_lines():
                    seen.append(line)
                    if seen.count(": keep-alive") == 3 and not go.is_set():
                        assert "Bram" not in "".join(seen)
                        go.set()
            assert go.is_set() and '"content":"Bram Stoker"' in "".join(seen) and "data: [DONE]" in seen


def test_a_stream_that_is_cut_ends_in_an_error_event(scripted):
    client, text = scripted(large=Say("one two three four", cut_after=3, gap=0.01)), ""
    with pytest.raises(openai.APIError, match="before its answer was whole") as raised:
        for chunk in client.chat(stream=True):
            text += chunk.choices[0].delta.content or ""
            assert chunk.choices[0].finish_reason is None
    assert text == "one two" and raised.value.body["retryable"] is True


@pytest.mark.parametrize("stream", [False, True])
def test_abstaining_is_a_normal_reply(tmp_path, stream):
    with Upstream(UNSURE) as tier, serving(write_policy(tmp_path, {"only": tier.url}, ["only"])) as client:
        reply = client.chat(stream=stream)
        last = (chunks := list(reply))[-1] if stream else reply
        text = "".join(c.choices[0].delta.content or "" for c in chunks) if stream else reply.choices[0].message.content
    assert (text, last.choices[0].finish_reason, last.kenroute["action"]) == ("I don't know.", "stop", "abstain")


def test_tool_calls_come_back_whole(scripted):
    client = scripted(Say(None, tool_calls=(("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"}))))
    with client.openai.chat.completions.stream(**ASK, tools=[TOOL]) as stream:
        streamed = stream.get_final_completion()
    for choice in (client.chat(tools=[TOOL]).choices[0], streamed.choices[0]):
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == ["Oslo", "Rome"]


async def test_langchain_openai(scripted):
    class Author(BaseModel):
        name: str

    llm = ChatOpenAI(base_url=scripted().url, api_key="unused", model="gpt-4o", stream_usage=True, max_retries=0)
    reply = llm.invoke("Who wrote Dracula?")
    assert (reply.content, reply.usage_metadata["total_tokens"]) == ("Bram Stoker", 15)
    chunks = [chunk async for chunk in llm.astream("Who wrote Dracula?")]
    whole = sum(chunks[1:], chunks[0])
    assert (whole.content, whole.usage_metadata["total_tokens"]) == ("Bram Stoker", 15)
    scripted('{"name": "Bram Stoker"}')
    assert llm.with_structured_output(Author).invoke("Who wrote Dracula?") == Author(name="Bram Stoker")
    scripted(Say(None, tool_calls=(("Author", {"name": "Stoker"}),)))
    assert llm.bind_tools([Author]).invoke("Who?").tool_calls[0]["args"] == {"name": "Stoker"}
    llm.root_client.close()
    await llm.root_async_client.close()


def test_decide_generates_nothing(scripted):
    client = scripted()
    before = client.small.count
    decision = client.http.post("/v1/decide", json=ASK).json()
    assert (decision["action"], decision["route"], client.small.count) == ("answer", "small", before)
    assert "answer" not in decision and decision["request_id"]


def test_models_and_unknown_routes(shared):
    assert [model.id for model in shared.openai.models.list()] == ["kenroute", "kenroute/small", "kenroute/large"]
    assert shared.openai.models.retrieve("gpt-4o").id == "gpt-4o"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        shared.openai.embeddings.create(model="m", input="text")
    wrong = shared.http.get("/v1/chat/completions")
    assert (wrong.status_code, wrong.headers["allow"], wrong.json()["error"]["code"]) == (405, "POST", "unknown_url")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("n", 2), ("modalities", ["audio"]), ("temperature", 50), ("temperature", True), ("model", 5)),
        *(("messages", "hello"), ("messages", None), ("stream", "yes"), ("stream_options", [])),
    ],
)
def test_fields_that_cannot_be_served_are_refused_by_name(scripted, field, value):
    client = scripted()
    before = client.small.count
    response = client.post(**{field: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, field, "invalid_request_error")
    assert field in error["message"] and client.small.count == before


def test_every_other_field_arrives_in_order(scripted):
    client = scripted()
    others = {
        "zeta": {"b": 1, "a": [None]},
        "verbosity": "low",
        "store": True,
        "moderation": {"model": "m"},
        "top_k": 5,
    }
    assert client.post(reasoning_effort="none", **others).status_code == 200
    sent = client.large.requests[-1].body
    assert [(name, value) for name, value in sent.items() if name in others] == list(others.items())
    assert sent["reasoning_effort"] == "none" and sent["model"] == "large-model"


@pytest.mark.parametrize("stream", [False, True])
def test_usage_details_log_probabilities_and_state_reach_the_caller(scripted, stream):
    logprobs = {"content": [{"token": "Hi", "logprob": -0.5, "bytes": None, "top_logprobs": []}]}
    client = scripted(large=saying({"content": "Hi", "reasoning_content": "Hm."}, logprobs=logprobs))
    if stream:
        with client.openai.chat.completions.stream(**ASK, logprobs=True, stream_options={"include_usage": True}) as s:
            reply = s.get_final_completion()
    else:
        reply = client.chat(logprobs=True)
    assert (reply.choices[0].message.content, reply.choices[0].message.reasoning_content) == ("Hi", "Hm.")
    assert [entry.logprob for entry in reply.choices[0].logprobs.content] == [-0.5]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (100, 60)
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (40, 30)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cause", ["abstention", "refusal"])
def test_parse_sees_a_refusal(scripted, abstaining, cause, stream):
    class Author(BaseModel):
        name: str

    refusing = saying({"content": None, "refusal": "I cannot."})
    client = abstaining if cause == "abstention" else scripted(large=refusing)
    if stream:
        with client.openai.chat.completions.stream(**ASK, response_format=Author) as chunks:
            choice = chunks.get_final_completion().choices[0]
    else:
        choice = client.openai.chat.completions.parse(**ASK, response_format=Author).choices[0]
    assert (choice.message.content, choice.message.parsed, choice.finish_reason) == (None, None, "stop")
    assert choice.message.refusal == ("I don't know." if cause == "abstention" else "I cannot.")


def test_a_tool_call_cut_by_the_limit_is_a_reply(scripted):
    cut = Say(None, tool_calls=(("weather", '{"city": "Os'),), finish="length")
    choice = scripted(cut, cut).chat(tools=[TOOL], max_tokens=5).choices[0]
    assert choice.finish_reason == "length"


def test_the_older_form_of_tools(scripted):
    client = scripted(Say(None, tool_calls=(("weather", {"city": "Oslo"}),)))
    older = {"functions": [TOOL["function"]], "function_call": {"name": "weather"}}
    choice = client.chat(**older).choices[0]
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    scripted("Cold.")
    turns = [*ASK["messages"], choice.message, {"role": "function", "name": "weather", "content": "-3"}]
    assert client.chat(messages=turns, functions=older["functions"]).choices[0].message.content == "Cold."
    first, second = (request.body for request in client.small.requests[-2:])
    assert (first["tools"], first["tool_choice"]) == ([TOOL], {"type": "function", "function": {"name": "weather"}})
    _, call, result = second["messages"]
    assert result == {"role": "tool", "content": "-3", "tool_call_id": call["tool_calls"][0]["id"]}


def test_a_model_name_pins_a_route(scripted):
    client = scripted()
    before = client.small.count
    assert client.chat(model="kenroute/large").kenroute["steps"][0]["route"] == "large"
    assert client.small.count == before
    reply = client.chat(model="kenroute/small")
    assert (reply.choices[0].message.content, reply.kenroute["verified"]) == ("A wrong draft", None)
    for ask in (client.chat, client.openai.models.retrieve):
        with pytest.raises(openai.NotFoundError, match="kenroute/small, kenroute/large") as raised:
            ask(model="kenroute/huge")
        assert raised.value.code == "model_not_found"


def test_fields_that_ask_for_nothing_are_accepted(scripted):
    quiet = {"n": 1, "logprobs": False, "logit_bias": {}, "store": False, "audio": None, "metadata": {"a": "b"}}
    assert scripted().post(**quiet, tools=None, stop=None, response_format={"type": "text"}).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"messages": []}', b'{"messages": [5]}'),
        b'{"messages": [{"role": "user", "content": " "}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "max_completion_tokens": 2}',
        b'{"messages": [{"role": "user", "content": "a"}], "documents": "text"}',
        b'{"messages": [{"role": "\\ud83d", "content": "a"}]}',
    ],
    ids=lambda body: repr(body[-30:]),
)
def test_a_malformed_body_is_a_400(shared, body):
    response = shared.http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    assert response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "status", "code", "retry"),
    [
        (Fail(401), 502, "tier_failed", "false"),
        (Fail(500), 503, "tier_failed", "true"),
        (
            Fail(400, {"error": {"message": "The prompt was filtered.", "code": "content_filter"}}),
            400,
            "content_filter",
            "false",
        ),
        (Fail(400), 400, "tier_refused_request", "false"),
        (Fail(504, "<html>gateway</html>"), 504, "timeout", "true"),
    ],
    ids=lambda value: getattr(value, "status", ""),
)
def test_a_rejected_draft_and_a_failed_tier_is_an_error(scripted, stream, failure, status, code, retry):
    response = scripted(large=failure).post(stream=stream)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers["x-should-retry"] == retry and "don't know" not in response.text


def test_a_long_rate_limit_is_passed_on(tmp_path):
    limited = Fail(429, headers={"retry-after": "100"})
    with Upstream(limited) as tier, serving(write_policy(tmp_path, {"only": tier.url})) as client:
        response = client.post()
    assert (response.status_code, response.json()["error"]["code"]) == (429, "tier_rate_limited")
    assert (response.headers["x-should-retry"], response.headers["retry-after"]) == ("true", "100")


def test_the_official_client_retries_only_when_it_may_help(scripted):
    client = scripted(large=Fail(401))
    patient, before = client.openai.with_options(max_retries=2), client.large.count
    with pytest.raises(openai.InternalServerError):
        patient.chat.completions.create(**ASK)
    assert client.large.count == before + 1
    client.large.steps = [Fail(500), "Bram Stoker"]
    assert patient.chat.completions.create(**ASK).choices[0].message.content == "Bram Stoker"


def test_a_query_that_fits_no_tier(scripted):
    overflow = Fail(400, {"error": {"message": "maximum context length exceeded"}})
    response = scripted(overflow, overflow).post()
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_the_deadline_and_a_dead_tier(tmp_path):
    with Upstream(Stall()) as tier:
        tiers = {"dead": {"url": dead_url(), "retries": 0}, "slow": tier.url}
        with serving(write_policy(tmp_path, tiers, limits={"deadline_seconds": 0.3})) as client:
            response = client.post()
    assert (response.status_code, response.headers["x-should-retry"]) == (504, "true")


def test_a_bug_is_a_well_formed_500(scripted, monkeypatch, caplog):
    client = scripted()
    monkeypatch.setattr(Router, "events", lambda *a, **k: {}["internal detail"])
    response = client.post()
    assert response.status_code == 500 and response.headers["x-request-id"] in response.json()["error"]["message"]
    assert "internal detail" not in response.text and "internal detail" in caplog.text


def test_metrics(tmp_path):
    with Upstream("Stoker", "Shelley", UNSURE) as small, Upstream("Stoker") as large:
        operations = {"audit": {"share": 1}}
        policy = write_policy(tmp_path, {"small": small.url, "large": large.url}, ["small"], operations=operations)
        with serving(policy) as client:
            for fields in ({}, {}, {}, {"n": 2}):
                client.post(**fields)
            until(lambda: client.metric("kenroute_comparisons_total") == 2)
            assert client.metric("kenroute_actions_total", action="answer", route="small") == 2
            assert client.metric("kenroute_actions_total", action="escalate") == 1
            assert client.metric("kenroute_steps_total", outcome="rejected") == 1
            assert client.metric("kenroute_latency_seconds_count") == 3
            assert client.metric("kenroute_cost_total", kind="ask", unit="usd") == pytest.approx(0.08)
            assert client.metric("kenroute_cost_total", kind="audit") == pytest.approx(0.04)
            assert client.metric("kenroute_signal_bucket", signal="mean_logprob", le="-1.0") == 1
            assert client.metric("kenroute_signal_bucket", signal="mean_logprob", le="0.0") == 3
            assert [client.metric("kenroute_comparisons_total", result=r) for r in ("agree", "disagree")] == [1, 1]
            assert [client.metric("kenroute_http_responses_total", status=s) for s in ("200", "400")] == [3, 1]
