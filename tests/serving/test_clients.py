"""Real clients and agents finish a tool loop of three turns through `kenroute serve`, escalating on the second."""

import json

import agents
import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from benchmarks.support.upstream import Fail, Say, Upstream
from tests.serving.harness import command, saying
from tests.support.tiers import write_policy

QUESTION = "Compare the weather in Oslo and Rome."
ANSWER = "Oslo is cold, Rome is warm"
SIGNED = {"extra_content": {"google": {"thought_signature": "sig"}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": SCHEMA | {"additionalProperties": False}, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Report(BaseModel):
    summary: str


def weather(city: str) -> str:
    """Today's weather."""
    return f"{city} is {'cold' if city == 'Oslo' else 'warm'}"


def cheap(request):
    """Makes the first call, garbles the second, and words the answer from the tools' results."""
    if "thought_signature" in json.dumps(request.body) or "kenroute" in json.dumps(request.body["messages"]):
        return Fail(400, {"error": {"message": "unknown field"}})
    results = [message["content"] for message in request.body["messages"] if message["role"] == "tool"]
    if len(results) < 2:
        return Say(None, tool_calls=(("weather", '{"city": Rome' if results else {"city": "Oslo"}),))
    answer = ", ".join(results)
    return json.dumps({"summary": answer}) if "response_format" in request.body else answer


CALL = {"index": 0, "id": "call_strong", "type": "function", **SIGNED}
strong = saying(
    {"tool_calls": [CALL | {"function": {"name": "weather", "arguments": '{"city": "Rome"}'}}]}, "tool_calls"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with Upstream(cheap) as small, Upstream(strong) as large:
        policy = write_policy(folder, {"small": small.url, "large": large.url}, version=2)
        with command(folder, "--policy", policy, env={"KENROUTE_API_KEY": "secret"}) as client:
            client.small, client.large = small, large
            yield client


async def chat(client, stream, **more):
    messages, completions = [{"role": "user", "content": QUESTION}], client.openai.chat.completions
    while True:
        ask = {"model": "gpt-5", "messages": messages, "tools": TOOLS, **more}
        if stream:
            with completions.stream(**ask) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = (completions.parse if more else completions.create)(**ask).choices[0].message
        if not message.tool_calls:
            return message.parsed.summary if more else message.content
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def parse(client, stream):
    return await chat(client, stream, response_format=Report)


async def responses(client, stream):
    items = [{"role": "user", "content": QUESTION}]
    while True:
        ask = {"model": "gpt-5", "input": items, "tools": [{"type": "function", **FUNCTION}], "store": False}
        if stream:
            with client.openai.responses.stream(**ask) as events:
                response = events.get_final_response()
        else:
            response = client.openai.responses.create(**ask)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            result = weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


async def anthropic_messages(client, stream):
    messages = [{"role": "user", "content": QUESTION}]
    while True:
        ask = {"model": "claude", "max_tokens": 500, "messages": messages}
        ask["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        if stream:
            with client.anthropic.messages.stream(**ask) as events:
                message = events.get_final_message()
        else:
            message = client.anthropic.messages.create(**ask)
        if message.stop_reason != "tool_use":
            return message.content[0].text
        uses = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


async def agents_sdk(client, stream, kind=agents.OpenAIResponsesModel, **options):
    agents.set_tracing_disabled(True)  # or it would send each run to OpenAI
    async with openai.AsyncOpenAI(base_url=client.url, api_key="secret", max_retries=0) as api:
        tools = [agents.function_tool(weather)]
        agent = agents.Agent(
            "weather", instructions="Be brief.", model=kind("gpt-5", api), tools=tools, output_type=Report
        )
        if not stream:
            return (await agents.Runner.run(agent, QUESTION, **options)).final_output.summary
        run = agents.Runner.run_streamed(agent, QUESTION, **options)
        assert [event async for event in run.stream_events()]
        return run.final_output.summary


async def agents_sdk_by_response_id(client, stream):
    return await agents_sdk(client, stream, auto_previous_response_id=True)


async def agents_sdk_on_chat(client, stream):
    return await agents_sdk(client, stream, agents.OpenAIChatCompletionsModel)


async def langchain_agent(client, stream, **options):
    with openai.DefaultHttpxClient() as http:
        options |= {"base_url": client.url, "api_key": "secret", "max_retries": 0, "http_client": http}
        agent = create_agent(ChatOpenAI(model="gpt-5", streaming=stream, **options), [weather])
        return agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text


async def langchain_agent_on_responses(client, stream):
    return await langchain_agent(client, stream, use_responses_api=True)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "loop",
    [
        *(chat, parse, responses, anthropic_messages, agents_sdk, agents_sdk_by_response_id, agents_sdk_on_chat),
        *(langchain_agent, langchain_agent_on_responses),
    ],
)
async def test_a_tool_loop_with_an_escalation_in_the_middle(server, loop, stream):
    small, large = server.small.count, server.large.count
    assert await loop(server, stream) == ANSWER
    assert (server.small.count - small, server.large.count - large) == (3, 1)
    assert {bool(request.body.get("stream")) for request in server.large.requests[-1:]} == {stream}
    calls = [
        call["function"] for turn in server.small.requests[-1].body["messages"] for call in turn.get("tool_calls", ())
    ]
    assert [(call.keys(), json.loads(call["arguments"])["city"]) for call in calls] == [
        ({"name", "arguments"}, city) for city in ("Oslo", "Rome")
    ]
