"""What a client of OpenAI's Responses API sees, and what reaches the model."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from benchmarks.support.upstream import Fail, Say
from kenroute.models.remote import state
from tests.serving.harness import named_events, saying

ASK = {"model": "anything", "input": "Who wrote Dracula?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
SIGNED = {"extra_content": {"google": {"thought_signature": "sig"}}}
EVENT = TypeAdapter(ResponseStreamEvent)
both = pytest.mark.parametrize("stream", [False, True])


class Author(BaseModel):
    name: str


def post(client, **fields):
    return client.http.post("/v1/responses", json=ASK | fields)


def reply(client, stream, **fields):
    """The response, after holding it and every event to the SDK's types, and the events to the response."""
    response = post(client, stream=stream, **fields)
    assert response.status_code == 200, response.text
    if not stream:
        return Response.model_validate(response.json())
    raw = named_events(response)
    events = [EVENT.validate_python(event) for event in raw]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    last = events[-1].response
    for kind in ("added", "done"):
        seen = [(e.output_index, e.item.id) for e in events if e.type == f"response.output_item.{kind}"]
        assert seen == list(enumerate(item.id for item in last.output))
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == last.output_text
    return last


@both
def test_a_response_carries_the_result_and_the_usage(scripted, stream):
    response = reply(scripted(large=saying({"content": "Bram Stoker"})), stream)
    assert (response.output_text, response.status, response.model) == ("Bram Stoker", "completed", "large-model")
    assert [step["outcome"] for step in response.kenroute["steps"]] == ["rejected", "accepted"]
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.total_tokens) == (100, 60, 140)
    assert usage.output_tokens_details.reasoning_tokens == 30


def test_text_streams_as_it_comes_and_calls_follow(scripted):
    client = scripted(large=Say("Let me look.", gap=0.02, tool_calls=(("weather", {"city": "Oslo"}),)))
    kinds = [event["type"].removeprefix("response.") for event in named_events(post(client, stream=True, tools=[TOOL]))]
    assert list(dict.fromkeys(kinds)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    message, call = reply(client, True, tools=[TOOL]).output
    assert (message.content[0].text, json.loads(call.arguments)) == ("Let me look.", {"city": "Oslo"})


def test_the_request_reaches_a_chat_model_whole(scripted):
    client = scripted(large='{"city": "Oslo"}')
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "low"}
    shown = {"type": "image_url", "image_url": {"url": image["image_url"], "detail": "low"}}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "A:"}, image, {"type": "input_text", "text": "B"}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Hm.", "annotations": []}],
        },
        *({"type": "function_call", "call_id": name, **CALL["function"]} for name in ("c1", "c2")),
        {"type": "function_call_output", "call_id": "c1", "output": [image]},
        {"type": "function_call_output", "call_id": "c2", "output": "cold"},
    ]
    form = {"name": "place", "schema": SCHEMA, "strict": True}
    fields = {"instructions": "Be brief.", "max_output_tokens": 50, "temperature": 0.5, "tools": [TOOL], "zeta": 1}
    fields |= {"text": {"format": {"type": "json_schema", **form}, "verbosity": "low"}, "prompt_cache_key": "k"}
    fields |= {"reasoning": {"effort": "low", "summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    reply(client, False, input=items, store=False, client_metadata={"a": "b"}, tool_choice="auto", **fields)
    sent = client.large.requests[-1].body
    assert sent.pop("messages") == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "A:"}, shown, {"type": "text", "text": "B"}]},
        {"role": "assistant", "content": "Hm.", "tool_calls": [CALL, CALL | {"id": "c2"}]},
        {"role": "tool", "tool_call_id": "c1", "content": "The result is in the next message."},
        {"role": "tool", "tool_call_id": "c2", "content": "cold"},
        {"role": "user", "content": [{"type": "text", "text": "The result of tool call c1:"}, shown]},
    ]
    assert sent == {
        **{"model": "large-model", "max_tokens": 50, "temperature": 0.5, "reasoning_effort": "low", "zeta": 1},
        **{"verbosity": "low", "prompt_cache_key": "k", "tool_choice": "auto"},
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": False}}],
        "response_format": {"type": "json_schema", "json_schema": form},
    }


@both
def test_custom_tools_and_namespaces(scripted, stream):
    patch = {"id": "c2", "type": "function", "function": {"name": "patch", "arguments": '{"input": "*** Begin"}'}}
    spaced = CALL | {"function": CALL["function"] | {"name": "maps__weather"}}
    client = scripted(saying({"tool_calls": [spaced | {"index": 0}, patch | {"index": 1}]}, "tool_calls"))
    grammar = {"syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "namespace", "name": "maps", "description": "Maps", "tools": [TOOL]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", **grammar}},
    ]
    first, second = output = reply(client, stream, tools=tools).output
    assert (first.namespace, first.name, second.type, second.input) == (
        "maps",
        "weather",
        "custom_tool_call",
        "*** Begin",
    )
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in output]
    items = [{"role": "user", "content": "Go"}, *(call.model_dump() for call in output), *results]
    reply(scripted("Done."), stream, tools=tools, input=items)
    sent = client.small.requests[-1].body
    assert sent["messages"][1]["tool_calls"] == [spaced, patch]
    assert grammar["definition"] in sent["tools"][1]["function"]["description"]


@both
def test_a_providers_state_makes_the_round_trip_with_nothing_remembered(scripted, monkeypatch, stream):
    client = scripted(large=saying({"reasoning_content": "Hm.", "tool_calls": [CALL | SIGNED]}, "tool_calls"))
    thought, call = reply(client, stream, tools=[TOOL], store=False).output
    assert thought.summary[0].text == "Hm."
    monkeypatch.setattr(state, "_memory", state._Memory())  # as on another replica
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}
    items = [{"role": "user", "content": "Go"}, thought.model_dump(), call.model_dump(), result]
    reply(scripted(), stream, tools=[TOOL], input=items)
    turn = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    assert client.small.requests[-1].body["messages"][1] == turn
    own = turn | {"reasoning_content": "Hm.", "tool_calls": [CALL | SIGNED]}
    assert client.large.requests[-1].body["messages"][1] == own


@both
def test_an_earlier_response_or_item_can_be_named(scripted, stream):
    client = scripted("Bram Stoker")
    first = reply(client, stream, instructions="Only now.")
    second = reply(client, stream, input="When?", previous_response_id=first.id)
    reply(client, stream, input="Where?", previous_response_id=second.id)
    said = [message["content"] for message in client.small.requests[-1].body["messages"]]
    assert said == ["Who wrote Dracula?", "Bram Stoker", "When?", "Bram Stoker", "Where?"]
    question = {"role": "user", "content": "Who?"}
    reply(client, stream, input=[question, {"type": "item_reference", "id": first.output[0].id}, question])
    assert client.small.requests[-1].body["messages"][1] == {"role": "assistant", "content": "Bram Stoker"}
    with pytest.raises(openai.BadRequestError, match="whole conversation") as raised:
        client.openai.responses.create(**ASK, previous_response_id=reply(client, stream, store=False).id)
    assert raised.value.code == "previous_response_not_found"


@both
def test_parse_gives_the_object_or_a_refusal(scripted, abstaining, stream):
    def parsed(client):
        if not stream:
            return client.openai.responses.parse(**ASK, text_format=Author)
        with client.openai.responses.stream(**ASK, text_format=Author) as events:
            return events.get_final_response()

    assert parsed(scripted(large='{"name": "Stoker"}')).output_parsed == Author(name="Stoker")
    assert parsed(abstaining).output[0].content[0].refusal == "I don't know."
    assert reply(abstaining, stream, text={"format": {"type": "json_object"}}).output[0].content[0].type == "refusal"
    assert reply(abstaining, stream).output_text == "I don't know."


@both
def test_an_answer_that_was_cut_is_incomplete(scripted, stream):
    response = reply(scripted(large=Say("Bram", finish="length")), stream, max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_failures(scripted):
    early = post(scripted(large=Fail(401)), stream=True)
    assert (early.status_code, early.json()["error"]["code"]) == (502, "tier_failed")
    events = named_events(post(scripted(large=Say("one two three", cut_after=3, gap=0.01)), stream=True))
    last = EVENT.validate_python(events[-1])
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": 5}, "input"),
        ({"input": [5]}, "input.0"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input.0.call_id"),
        ({"input": [{"type": "computer_call"}]}, "input.0"),
        ({"input": [{"type": "reasoning", "encrypted_content": "kenroute1.AAAA"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "input.0.content.0"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.name"),
    ],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name(shared, fields, param):
    response = post(shared, **fields)
    error = response.json()["error"]
    assert response.status_code == 400 and param in (error["param"] or error["message"])
