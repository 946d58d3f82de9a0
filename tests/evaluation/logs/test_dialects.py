"""Small imitations of what frameworks log. Each is read as the same call, or left out and counted."""

import json

import pytest

from kenroute.messages.conversation import unmarked

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
OSLO = {"city": "Oslo"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(OSLO)}}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}
TURNS = [
    SYSTEM,
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"rain": true}', "tool_call_id": "1"},
]
RAIN = {"rain": True}


def observation(sent, got="Yes.", **more):
    return {"id": "o", "traceId": "t", "type": "GENERATION", "model": "m", "input": sent, "output": got, **more}


def said(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


REQUESTS = {
    "chat": {"messages": TURNS, "tools": [TOOL]},
    "anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "messages": [
            USER,
            said("assistant", {"type": "tool_use", "id": "1", "name": "weather", "input": OSLO}),
            said("user", {"type": "tool_result", "tool_use_id": "1", "content": json.dumps(RAIN)}),
        ],
    },
    "responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", "strict": False, **TOOL["function"]}],
        "input": [
            USER,
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "function_call", "call_id": "1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "1", "output": json.dumps(RAIN)},
        ],
    },
    "gemini": {
        "config": {
            "system_instruction": "Be brief.",
            "tools": [{"function_declarations": [{"name": "weather", "parameters": SCHEMA | {"type": "OBJECT"}}]}],
        },
        "contents": [
            {"parts": [{"text": "Rain?"}]},
            said("model", {"functionCall": {"id": "1", "name": "weather", "args": OSLO}}, key="parts"),
            said("user", {"function_response": {"name": "weather", "response": RAIN}}, key="parts"),
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", {"text": "Rain?"}),
            said("assistant", {"toolUse": {"toolUseId": "1", "name": "weather", "input": OSLO}}),
            said("user", {"toolResult": {"toolUseId": "1", "content": [{"json": RAIN}]}}),
        ],
    },
    "vercel": {
        "system": "Be brief.",
        "tools": [json.dumps({"type": "function", "name": "weather", "inputSchema": SCHEMA})],
        "messages": [
            {"role": "user", "content": json.dumps([{"type": "text", "text": "Rain?"}])},
            said("assistant", {"type": "tool-call", "toolCallId": "1", "toolName": "weather", "input": OSLO}),
            said("tool", {"type": "tool-result", "toolCallId": "1", "output": {"type": "json", "value": RAIN}}),
        ],
    },
    "otel": {
        "tools": [TOOL],
        "messages": [
            said("system", {"type": "text", "content": "Be brief."}, key="parts"),
            said("user", {"type": "text", "content": "Rain?"}, key="parts"),
            said("assistant", {"type": "tool_call", "id": "1", "name": "weather", "arguments": OSLO}, key="parts"),
            said("user", {"type": "tool_call_response", "id": "1", "result": RAIN}, key="parts"),
        ],
    },
    "langchain handler": [
        SYSTEM,
        USER,
        {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}},
        {"role": "tool", "content": '{"rain": true}'},
        {"role": "tool", "content": TOOL},
    ],
}
SAVED = [lambda value: value, json.dumps, repr, lambda value: json.dumps(json.dumps(value))]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("dialect", REQUESTS)
def test_each_dialect_gives_the_same_prompt(imported, dialect, saved):
    [row] = imported([observation(saved(REQUESTS[dialect]))])
    assert (list(map(unmarked, row.query)), row.settings) == (TURNS, {"tools": [TOOL]})
    assert ("cache_control" in str(row.query)) == (dialect == "anthropic")


THOUGHT = {"text": "hm", "thought": True}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    "reply",
    [
        {"candidates": [{"content": said("model", THOUGHT, {"text": "Yes."}, key="parts"), "finishReason": "STOP"}]},
        {"content": said("model", {"text": "Yes."}, key="parts"), "finish_reason": "STOP"},
        {"index": 0, "message": {"role": "assistant", "content": "Yes."}, "event.name": "gen_ai.choice"},
        [{"index": 0, "message": {"content": "Yes."}}],
        {"output": {"message": said("assistant", {"text": "Yes."})}, "stopReason": "end_turn"},
        [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "Yes."}],
        {"role": "assistant", "text": "Yes."},
    ],
)
def test_each_dialect_gives_the_same_answer(imported, reply, saved):
    [row] = imported([observation([USER], saved(reply))])
    assert row.outcomes["m"].answer == "Yes."


@pytest.mark.parametrize(
    "reply",
    [
        {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}},
        {"role": "assistant", "content": None, "function_call": CALL["function"]},
        {"role": "assistant", "content": json.dumps([CALL])},
        [{"toolCallId": "1", "toolName": "weather", "input": json.dumps(OSLO)}],
        [CALL],
        {"candidates": [{"content": {"parts": [{"functionCall": {"name": "weather", "args": OSLO}}]}}]},
    ],
)
def test_each_dialect_gives_the_same_call(imported, reply):
    [row] = imported([observation({"messages": [USER], "tools": [TOOL]}, json.dumps(reply))])
    assert (row.outcomes["m"].answer, row.outcomes["m"].tool_calls) == ("", [CALL["function"]])


def test_a_custom_tool_stays_one(imported):
    call = {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "+a"}
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": "done"}
    request = {"input": [USER, call, result], "tools": [{"type": "custom", "name": "patch"}]}
    [row] = imported([observation(request, {"output": [{"type": "reasoning"}, call]})])
    assert row.query[1]["tool_calls"] == [{"id": "1", "type": "custom", "custom": {"name": "patch", "input": "+a"}}]
    assert row.settings["tools"] == [{"type": "custom", "custom": {"name": "patch"}}]
    assert row.outcomes["m"].tool_calls == [{"name": "patch", "arguments": "+a"}]


def test_a_format_in_the_metadata_is_kept(imported):
    [row] = imported([observation([USER], metadata=json.dumps({"response_format": {"type": "json_object"}}))])
    assert row.settings == {"response_format": {"type": "json_object"}}


def image(url):
    return [said("user", {"type": "image_url", "image_url": {"url": url}})]


@pytest.mark.parametrize(
    "sent, got, why",
    [
        ({"ticket": 7}, "a", "not known"),
        ([USER, {"type": "computer_call", "call_id": "1"}], "a", "not known"),
        ([said("user", {"video": {"bytes": "AAAA"}})], "a", "not known"),
        ([SYSTEM, {"role": "assistant", "utterance": "Hi"}, USER], "a", "not known"),
        (json.dumps(TURNS)[:-20], "a", "not known"),
        ("[HumanMessage(content='Rain?', additional_kwargs={})]", "a", "not known"),
        ("system: Be brief.\nuser: Rain?", "a", "not known"),
        ([USER], "content='Yes.' additional_kwargs={}", "not known"),
        ([USER], "ChatCompletion(id='1', choices=[Choice(index=0)])", "not known"),
        ([USER], {"output": [{"type": "web_search_call"}, {"role": "assistant", "content": "a"}]}, "not known"),
        ([USER], {"generations": [[{"text": "a"}]]}, "not known"),
        ([USER], [USER], "not known"),
        (TURNS, "Yes.", "log the tool definitions"),
        ([USER], {"role": "assistant", "tool_calls": [CALL]}, "log the tool definitions"),
        ([said("user", {"type": "image", "source": {"type": "file", "file_id": "f"}})], "a", "not known"),
        ([USER], {"role": "assistant", "content": ""}, "without their text"),
        ({"input": "And tomorrow?", "previous_response_id": "resp_1"}, "a", "earlier turns"),
        ([{"type": "function_call_output", "call_id": "1", "output": "7"}, USER], "a", "earlier turns"),
        (image("[base64_data truncated: 1.2MB]"), "a", "cut short"),
        (image("@@@langfuseMedia:type=image/png|id=1@@@"), "a", "cut short"),
    ],
)
def test_what_is_not_understood_is_left_out_and_counted(imported, sent, got, why):
    [row] = imported([observation(sent, got), observation("Other?")])
    [(reason, count)] = imported.summary["skipped"].items()
    assert row.query == "Other?" and why in reason and count == 1


@pytest.mark.parametrize("text", ["[1] What is a role: a part?", "{a, b}", '{"city": "Oslo"}', "f(x=1)", "['a', 'b']"])
def test_text_that_only_looks_structured_stays_text(imported, text):
    [row] = imported([observation({"prompt": text}, text)])
    assert (row.query, row.outcomes["m"].answer) == (text, text)


def test_a_system_prompt_and_tools_beside_the_messages_are_kept(imported):
    system, asked = {"role": "system", "content": "Use French."}, {"role": "user", "content": "Hi"}
    reply, tools = {"role": "assistant", "content": "Salut"}, [{"type": "function", "function": {"name": "f"}}]
    logged = {"model": "m", "messages": [asked], "response": {"choices": [{"message": reply}]}}
    for record in (
        {"system_prompt": "Use French.", "question": "Hi", "tools": tools},
        {"system": "Use French.", "messages": [asked, reply], "tools": tools},
        {"system": "Use French.", **logged, "tools": tools},
    ):
        [row] = imported([record])
        assert (row.query, row.settings["tools"]) == ([system, asked], tools)
