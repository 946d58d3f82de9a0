"""What a client of Anthropic's Messages API sees, and what reaches the model."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute.models.remote import state
from kenroute.serving.settings import digest_of
from tests.serving import harness
from tests.serving.harness import named_events, saying, serving
from tests.support.tiers import write_policy

ASK = harness.ASK | {"max_tokens": 100}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
SIGNED = {"extra_content": {"google": {"thought_signature": "sig"}}}
both = pytest.mark.parametrize("stream", [False, True])


class Author(BaseModel):
    name: str


def post(client, **fields):
    return client.http.post("/v1/messages", json=ASK | fields)


def reply(client, stream, **fields):
    if not stream:
        return client.anthropic.messages.parse(**(ASK | fields))
    with client.anthropic.messages.stream(**(ASK | fields)) as events:
        return events.get_final_message()


@both
def test_a_message_carries_the_answer_and_the_usage(scripted, stream):
    message = reply(scripted(large=saying({"content": "Bram Stoker", "reasoning_content": "Hm."})), stream)
    assert ([block.text for block in message.content], message.stop_reason) == (["Bram Stoker"], "end_turn")
    usage = message.usage  # Anthropic's input_tokens leaves the cached ones out
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (40, 60, 40)


def test_replies_and_events_have_the_sdks_types(scripted):
    client = scripted(large=Say("Let me look.", gap=0.02, tool_calls=(("weather", {"city": "Oslo"}),)))
    response = post(client, tools=[TOOL])
    message = Message.model_validate(response.json())
    assert (message.stop_reason, message.content[1].input) == ("tool_use", {"city": "Oslo"})
    assert response.headers["request-id"] == message.kenroute["request_id"]
    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(
        named_events(post(client, stream=True, tools=[TOOL]))
    )
    block = [f"content_block_{part}" for part in ("start", "delta", "stop")]
    assert list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events)) == [
        ("message_start", None),
        *((kind, index) for index in (0, 1) for kind in block),
        *(("message_delta", None), ("message_stop", None)),
    ]


def test_the_request_reaches_a_chat_model_whole(scripted):
    client = scripted(large='{"city": "Oslo"}')
    cached = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    shown = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    lease = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent: 5"}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
    use = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Tromsø"}}
    failed = {"type": "tool_result", "tool_use_id": "c1", "content": "offline", "is_error": True}
    messages = [
        {"role": "user", "content": [text("A:"), image, lease, pdf]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "Claude's"}, use]},
        {"role": "user", "content": [failed, text("Go on.")]},
    ]
    fields = {"system": [text("Be brief.") | cached], "stop_sequences": ["END"], "top_k": 5, "tools": [TOOL]}
    fields |= {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}, "metadata": {"user_id": "u"}}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": 2000}, "service_tier": "standard_only"}
    response = post(
        client, messages=messages, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, **fields
    )
    assert "'service_tier' was not passed on" in response.json()["kenroute"]["warnings"][-1]
    sent = client.large.requests[-1].body
    file = {"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,AA=="}}
    assert sent.pop("messages") == [
        {"role": "system", "content": [text("Be brief.") | cached]},
        {"role": "user", "content": [text("A:"), shown, text("Lease"), text("Rent: 5"), file]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": [text("The tool failed:"), text("offline")]},
        {"role": "user", "content": "Go on."},
    ]
    function = {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA}
    assert sent == {
        **{"model": "large-model", "max_tokens": 100, "stop": ["END"], "top_k": 5, "user": "u"},
        **{"tool_choice": "auto", "parallel_tool_calls": False, "reasoning_effort": "low"},
        "tools": [{"type": "function", "function": function}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}},
    }


def text(words):
    return {"type": "text", "text": words}


@both
@pytest.mark.parametrize(("thinking", "kind"), [("adaptive", "thinking"), ("disabled", "redacted_thinking")])
def test_a_providers_state_makes_the_round_trip_with_nothing_remembered(scripted, monkeypatch, stream, thinking, kind):
    client = scripted(large=saying({"reasoning_content": "Hm.", "tool_calls": [CALL | SIGNED]}, "tool_calls"))
    content = reply(client, stream, tools=[TOOL], thinking={"type": thinking}).content
    assert [block.type for block in content] == [kind, "tool_use"] and getattr(content[0], "thinking", "Hm.") == "Hm."
    monkeypatch.setattr(state, "_memory", state._Memory())  # as on another replica
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "cold"}
    turns = [*ASK["messages"], {"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    reply(scripted(), stream, tools=[TOOL], messages=turns)
    turn = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    assert client.small.requests[-1].body["messages"][1] == turn
    own = turn | {"reasoning_content": "Hm.", "tool_calls": [CALL | SIGNED]}
    assert client.large.requests[-1].body["messages"][1] == own


@both
def test_parse_gives_the_object_or_a_refusal(scripted, abstaining, stream):
    parsed = reply(scripted(large='{"name": "Stoker"}'), stream, output_format=Author)
    assert parsed.parsed_output == Author(name="Stoker")
    refused = reply(abstaining, stream, output_format=Author)
    assert (refused.stop_reason, refused.stop_details.explanation, refused.content) == ("refusal", "I don't know.", [])
    assert reply(abstaining, stream).content[0].text == "I don't know."


@both
def test_an_answer_that_was_cut(scripted, stream):
    assert reply(scripted(large=Say("Bram", finish="length")), stream).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("failure", "status", "kind"),
    [
        (Fail(401), 502, "api_error"),
        (Fail(500), 503, "overloaded_error"),
        (Fail(400, {"error": {"message": "maximum context length exceeded"}}), 400, "invalid_request_error"),
    ],
    ids=lambda value: getattr(value, "status", ""),
)
def test_errors_have_anthropics_shape(scripted, failure, status, kind):
    response = post(scripted(failure, failure), stream=True)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (status, kind)
    assert error.message.startswith("prompt is too long") == (status == 400)


def test_a_stream_that_is_cut_raises(scripted):
    with pytest.raises(anthropic.APIStatusError, match="before its answer was whole"):
        reply(scripted(large=Say("one two three", cut_after=3, gap=0.01)), True)


def test_the_key_may_come_in_x_api_key(tmp_path):
    with Upstream("Stoker") as tier:
        policy = write_policy(tmp_path, {"only": tier.url})
        with serving(policy, key="secret", key_digest=digest_of("secret")) as client:
            assert reply(client, False).content[0].text == "Stoker"
            assert [model.id for model in client.anthropic.models.list()] == ["kenroute", "kenroute/only"]
            stranger = client.anthropic.with_options(api_key="guess")
            for call in (stranger.models.list, lambda: stranger.messages.create(**ASK)):
                with pytest.raises(anthropic.AuthenticationError) as raised:
                    call()
                assert ErrorResponse.model_validate(raised.value.body).error.type == "authentication_error"
    assert tier.count == 1 and "secret" not in str(tier.requests[0])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages.0.content.0.tool_use_id"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": [{"type": "container_upload"}]}]}, "messages.0.content.0"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0"),
        ({"tool_choice": {"type": "required"}}, "tool_choice.type"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(shared, fields, param):
    response = post(shared, **fields)
    error = response.json()["error"]
    assert response.status_code == 400 and param in (error["param"] or error["message"])


def test_a_route_that_abstains_is_no_model(tmp_path):
    guard = {"name": "guard", "abstain": True, "when": {"prompt_bytes": {"at_least": 1}}}
    routes = [guard, {"name": "only", "model": "only"}]
    with Upstream("Stoker") as tier, serving(write_policy(tmp_path, {"only": tier.url}, routes=routes)) as client:
        assert [model.id for model in client.anthropic.models.list()] == ["kenroute", "kenroute/only"]
        assert post(client, model="kenroute/guard").status_code == 404
