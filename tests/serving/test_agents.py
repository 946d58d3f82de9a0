"""Coding agents' requests, in small imitations, through each pair of APIs."""

import json
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.support.apis import RATES, SIGNATURE, StandIn, Turn, blocks_in
from benchmarks.support.upstream import Fail, Raw, Request, Upstream
from kenroute import Router
from kenroute.messages.written_calls import sure_length
from tests.serving.harness import QUICK, named_events, serving
from tests.support.tiers import write_policy

APIS = ("chat", "responses", "messages")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
HI = [{"role": "user", "content": "Hi"}]
PLAIN = {"chat": {"messages": HI}, "responses": {"input": HI}, "messages": {"messages": HI, "max_tokens": 99}}
CLAUDE_CODE = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 0b9"}, {"type": "text", "text": "Code.", **MARK}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}]},
        {"role": "system", "content": [{"type": "text", "text": "It is Linux."}], "output_config": {"effort": "low"}},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": SIGNATURE},
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                {"type": "tool_use", "id": "functions.stock:0", "name": "read", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "functions.stock:0", **MARK}
                | {"content": [{"type": "tool_reference", "tool_name": "read"}]}
            ],
        },
    ],
    "tools": [{"name": "read", "input_schema": SCHEMA, "defer_loading": True}, {"type": "web_search_1", "name": "web"}],
    "max_tokens": 128_000,
    "thinking": {"type": "adaptive"},
    "context_management": {"edits": []},
    "output_config": {"effort": "medium"},
}
CODEX = {
    "input": [
        {
            "type": "additional_tools",
            "tools": [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}],
        },
        *({"type": "message", "role": "developer", "content": text} for text in ("Code.", "Be safe.")),
        {"type": "message", "role": "user", "content": "Fix it."},
        {"type": "tool_search_call", "id": "t", "arguments": {}},
        {"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": "ls"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "a.py"},
    ],
    "tools": [{"type": "web_search"}],
    "reasoning": {"effort": "low", "context": "all_turns"},
    "store": False,
    "prompt_cache_key": "k",
}


@contextmanager
def routed(folder, answer, *apis, **keys):
    """One route for each API, all on one stand-in."""
    with Upstream(stand_in := StandIn(answer if callable(answer) else lambda _: answer)) as server:
        models = {
            f"m{n}": {"url": server.url, "api": api, "price": RATES, **QUICK, **keys} for n, api in enumerate(apis)
        }
        with serving(write_policy(folder, models, version=2)) as client:
            client.stand_in, client.provider = stand_in, server
            yield client


def send(client, api, body, **fields):
    response = client.http.post(PATHS[api], json={"model": "any", **body, **fields}, headers={"anthropic-beta": "b"})
    assert response.status_code == 200, response.text
    return response


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_claude_codes_request_reaches_any_model(tmp_path, api, stream):
    with routed(tmp_path, Turn("Reading.", (("read", {"path": "a"}),), "Hm."), api) as client:
        text = send(client, "messages", CLAUDE_CODE, stream=stream).text
    sent = client.provider.requests[-1]
    assert text.index("Hm.") < text.index("Reading") < text.index("tool_use")
    assert len(client.stand_in.refusals) == (2 if api == "chat" else 1)  # the limit, and the marks
    assert ("x-anthropic-billing" in str(sent.body), "anthropic-beta" in sent.headers) == (api == "messages",) * 2
    assert ("cannot run the tool web_search_1" in text) == (api != "messages") and "It is Linux." in str(sent.body)


@pytest.mark.parametrize("api", APIS)
def test_codexs_request_reaches_any_model(tmp_path, api):
    turn = Turn(calls=(("exec", "pwd" if api == "responses" else {"input": "pwd"}),))
    with routed(tmp_path, turn, api) as client:
        [call] = named_events(send(client, "responses", CODEX, stream=True))[-1]["response"]["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "exec", "pwd")
    assert not client.stand_in.refusals


@pytest.fixture(scope="module", params=APIS)
def same_api(request, tmp_path_factory):
    with routed(tmp_path_factory.mktemp("same"), None, request.param) as client:
        yield request.param, client


NAMES = st.text("abc_", min_size=1, max_size=5).map("new_{}".format)
VALUES = st.recursive(
    st.integers(-9, 9) | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner),
    max_leaves=4,
)
FIELDS = st.dictionaries(NAMES, VALUES, max_size=2)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(FIELDS, FIELDS, NAMES, st.booleans())
def test_in_one_api_unknown_fields_and_items_pass_both_ways(same_api, outer, inner, kind, stream):
    api, client = same_api
    item = {"type": kind, **inner}
    client.stand_in.answer = lambda _: Turn("Yes.", items=(item,), fields=outer)
    turns = [
        {
            "role": "user",
            "content": [{"type": "input_text" if api == "responses" else "text", "text": "Hi", **inner}, item],
            **inner,
        }
    ]
    body = PLAIN[api] | outer | ({"input": [*turns, item]} if api == "responses" else {"messages": turns})
    body |= {"stream": stream} | ({"stream_options": {"include_usage": True}} if stream and api == "chat" else {})
    response = send(client, api, body)
    assert client.provider.requests[-1].body == body | {"model": "m0-model"}
    lines = (
        [line[6:] for line in response.text.split("\n") if line.startswith("data: {")] if stream else [response.text]
    )
    found = list(blocks_in(list(map(json.loads, lines))))
    assert any(outer.items() <= one.items() for one in found) and (api == "chat" or item in found)


def test_a_reply_that_we_cannot_read_is_no_empty_one(tmp_path):
    with routed(tmp_path, Turn(items=(item := {"type": "shell_call", "id": "1"},)), "responses", "chat") as client:
        assert send(client, "responses", PLAIN["responses"]).json()["output"] == [item]


def test_what_cannot_be_carried_skips_the_route_with_a_warning(tmp_path, caplog):
    body = {"input": [*HI, {"type": "compaction", "encrypted_content": "x"}]}
    with routed(tmp_path, Turn("Yes."), "chat", "responses") as client:
        reports = [send(client, "responses", body).json()["kenroute"] for _ in range(3)]
    assert reports[0]["route"] == "m1" and "a 'compaction' item at input.1" in reports[0]["warnings"][0]
    assert client.provider.count == 3 and "route m0 has failed 3 times in a row" in caplog.text


@pytest.mark.parametrize("api", APIS)
def test_a_conversation_is_cached_and_billed_as_if_it_went_directly(tmp_path, api):
    direct, turns, bodies = StandIn(lambda _: Turn("Yes.")), [], []
    for number in range(6):
        text = {"type": "input_text" if api == "responses" else "text", "text": f"Part {number}. " * 300}
        marked = {"role": "user", "content": [text | (MARK if api == "messages" else {})]}
        bodies.append(PLAIN[api] | {"input" if api == "responses" else "messages": [*turns, marked]})
        turns += [{"role": "user", "content": [text]}, {"role": "assistant", "content": "Yes."}]
        direct(Request(PATHS[api], {}, bodies[-1] | {"model": "m"}))
    with routed(tmp_path, Turn("Yes."), api) as client:
        told = sum(send(client, api, body).json()["usage"]["cost"] for body in bodies)
    assert (client.stand_in.cached, client.stand_in.read) == (direct.cached, direct.read)
    assert direct.cached > 0.6 * direct.read and told == pytest.approx(direct.bill)


def test_claude_gets_marks_pdfs_a_schema_and_its_own_thinking_from_python(tmp_path, monkeypatch):
    monkeypatch.setenv("A_KEY", "made-up")
    turns = iter([Turn(calls=(("read", {}),), thinking="Hm."), Turn('{"path": "a"}')])
    pdf = {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA"}}
    history = [
        {"role": "system", "content": "Code."},
        {"role": "user", "content": [pdf, {"type": "text", "text": "?"}]},
    ]
    asked = {
        "tools": [TOOL],
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    }
    with Upstream(StandIn(lambda _: next(turns))) as server:
        model = {
            "url": server.url,
            "api": "messages",
            "api_key_env": "A_KEY",
            "price": RATES,
            "headers": {"x-team": "1"},
        }
        with Router(write_policy(tmp_path, {"claude": model}, version=2)) as router:
            first = router.ask(history, **asked)
            history += [
                {"role": "assistant", "content": "", "tool_calls": [first.tool_calls[0].to_openai()], **first.state}
            ]
            second = router.ask(
                [*history, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "ok"}], **asked
            )
    sent = server.requests[-1]
    assert (first.thinking, second.answer) == ("Hm.", '{"path": "a"}') and second.usage.cached_tokens
    assert (sent.path, sent.headers["x-api-key"], sent.headers["x-team"]) == ("/v1/messages", "made-up", "1")
    assert [[block["type"] for block in turn["content"]] for turn in sent.body["messages"]] == [
        ["document", "text"],
        ["thinking", "tool_use"],
        ["tool_result"],
    ]
    assert sent.body["output_config"]["format"]["schema"] == SCHEMA | {"additionalProperties": False}
    assert sent.body["thinking"] == {"type": "adaptive"} and sent.body["system"][0]["text"] == "Code."


@pytest.mark.parametrize(
    ("name", "api", "asked", "sent"),
    [
        (
            "claude-haiku-4-5",
            "messages",
            {},
            {"max_tokens": 64_000, "output_config": None, "thinking": {"type": "enabled", "budget_tokens": 8192}},
        ),
        (
            "claude-opus-5-5",
            "messages",
            {"tool_choice": {"type": "any"}, "temperature": 0},
            {"tool_choice": {"type": "auto"}, "temperature": None},
        ),
        ("gpt-4o", "chat", {}, {"max_tokens": 16_384, "reasoning_effort": None}),
        ("gpt-5.6-luna", "responses", {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}),
        ("gpt-5.6-luna", "responses", {"output_config": {"effort": "max"}}, {"reasoning": {"effort": "xhigh"}}),
    ],
)
def test_a_known_models_request_is_fitted_before_it_is_refused(tmp_path, name, api, asked, sent):
    body = CLAUDE_CODE | {"messages": HI} | asked
    with routed(tmp_path, Turn(calls=(("read", {}),)), api, name=name) as client:
        client.stand_in.most_output = 128_000
        send(client, "messages", body)
    [request] = client.provider.requests
    assert {key: request.body.get(key) for key in sent} == sent


@pytest.mark.parametrize("theirs", APIS)
@pytest.mark.parametrize("ours", APIS)
def test_thinking_arrives_before_the_text_has_been_written(tmp_path, ours, theirs):
    seen = threading.Event()

    def slowly(request):
        for piece in StandIn(lambda _: Turn("Lisbon", thinking="Pondering"))(request).pieces:
            assert b"Lisbon" not in piece or seen.wait(10)
            yield piece

    with routed(tmp_path, lambda request: Raw(slowly(request)), theirs) as client:
        body, text = (
            PLAIN[ours] | {"stream": True} | ({"thinking": {"type": "adaptive"}} if ours == "messages" else {}),
            "",
        )
        with client.http.stream("POST", PATHS[ours], json=body) as response:
            for piece in response.iter_text():
                text += piece
                if "Pondering" in text:
                    seen.set()
        assert text.index("Pondering") < text.index("Lisbon")
        if ours == "messages":
            with client.anthropic.messages.stream(
                model="m", max_tokens=9, messages=HI, thinking=body["thinking"]
            ) as events:
                assert [block.type for block in events.get_final_message().content] == ["thinking", "text"]
        elif ours == "responses":
            with client.openai.responses.stream(model="m", input="Hi") as events:
                assert [item.type for item in events.get_final_response().output] == ["reasoning", "message"]


@pytest.mark.parametrize(
    "written",
    [
        'Let me look. <tool_call>{"name": "read", "arguments": {"path": "1", "lines": 2}}</tool_call>',
        "<tool_call>\n<function=read>\n<parameter=path>\n1\n</parameter>\n<parameter=lines>\n2\n</parameter>\n</function>\n</tool_call>",
        '```json\n{"name": "read", "parameters": {"path": "1", "lines": 2}}\n```',
    ],
)
def test_a_call_that_was_written_as_text_is_a_call(tmp_path, written):
    with Upstream("Plain.", written) as server, Router(write_policy(tmp_path, {"m": server.url}, version=2)) as router:
        router.ask("Hi")
        stream = router.stream("Hi", tools=[TOOL])
        assert "".join(stream).strip() in ("", "Let me look.")
    [call] = stream.result.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("read", {"path": "1", "lines": 2})
    assert max(sure_length(written[:end]) for end in range(len(written))) <= len("Let me look. ")


@pytest.mark.parametrize(
    ("text", "route"),
    [('<tool_call>{"name": "read", "argu', "b"), ('{"name": "Ada"}', "a"), ("Write `<tool_call>`.", "a")],
)
def test_a_call_that_cannot_be_read_escalates_and_other_text_stays(tmp_path, text, route):
    with (
        Upstream(text, "Fine.") as server,
        Router(write_policy(tmp_path, dict.fromkeys("ab", server.url), version=2)) as router,
    ):
        assert router.ask("Hi", tools=[TOOL]).route == route


def test_usage_is_the_served_answers_and_the_cost_is_of_all(tmp_path):
    with routed(tmp_path, lambda r: Turn("" if r.body["model"] == "m0-model" else "Yes."), "chat", "chat") as client:
        response = send(client, "chat", PLAIN["chat"])
    reply = response.json()
    assert reply["usage"]["prompt_tokens"] == reply["kenroute"]["usage"]["input_tokens"] / 2
    assert (
        reply["usage"]["cost"]
        == float(response.headers["x-litellm-response-cost"])
        == pytest.approx(client.stand_in.bill)
    )


def test_an_overflow_is_reported_as_one_whatever_the_next_route_says(tmp_path):
    def refuse(request):
        is_first = request.body["model"] == "m0-model"
        return (
            Fail(400, {"error": {"message": "prompt token count of 81000 exceeds the limit of 64000"}})
            if is_first
            else Fail(422)
        )

    with routed(tmp_path, refuse, "chat", "chat") as client:
        error = client.http.post("/v1/messages", json=PLAIN["messages"]).json()["error"]
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("prompt is too long")


def test_tokens_are_counted_without_a_model(same_api):
    client, text = same_api[1], "four " * 800
    before = client.provider.count
    counts = [
        client.anthropic.messages.count_tokens(model="m", messages=[{"role": "user", "content": text}]).input_tokens,
        client.openai.responses.input_tokens.count(model="m", input=text).input_tokens,
    ]
    assert counts == [pytest.approx(1000, rel=0.02)] * 2 and client.provider.count == before
