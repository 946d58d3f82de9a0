"""The openai client, through the server, against a strict stand-in for each provider."""

import json
from contextlib import ExitStack

import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from benchmarks.support.providers import KEY, PROVIDERS, THOUGHT, XAI, DeepSeek, Gemini, OpenAI, OpenRouter
from benchmarks.support.upstream import Fail, Upstream
from kenroute import ChatRouter, KenrouteError, Router
from kenroute.cascades.plan import Plan
from kenroute.models.remote import state
from tests.serving.harness import serving

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
OPENING = [{"role": "system", "content": "Answer briefly. " * 40}, {"role": "user", "content": "The capital?"}]


@pytest.fixture
def policy(tmp_path, monkeypatch):
    """Only a url, a name and a key for each model. A step may be (provider, function in front of it)."""
    monkeypatch.setenv("STAND_IN_KEY", KEY)
    with ExitStack() as stack:

        def write(*steps, version=2, **keys):
            models = {}
            for provider, step in (one if isinstance(one, tuple) else (one, one) for one in steps):
                provider.server = stack.enter_context(Upstream(step))
                spec = {"url": provider.server.url, "name": provider.name, "api_key_env": "STAND_IN_KEY"}
                models[provider.provider] = spec
            plain = {"version": version, "models": models, "routes": [{"name": n, "model": n} for n in models]}
            path = tmp_path / "policy.yaml"
            path.write_text(json.dumps(plain | keys | ({"cost_unit": "usd"} if version == 1 else {})))
            return path

        yield write


def tool_loop(client, name, stream, keep=lambda message: message, **fields):
    """The turns that the model took, and the usage of each."""
    messages, turns = list(OPENING), []
    while not turns or turns[-1].choices[0].message.tool_calls:
        asked = {"model": name, "messages": messages, "tools": TOOLS, **fields}
        if stream:
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
                turns.append(events.get_final_completion())
        else:
            turns.append(client.chat.completions.create(**asked))
        message = turns[-1].choices[0].message.model_dump(exclude_none=True)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
        messages.append(keep(message))
        for call in message.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": call["function"]["arguments"]})
    return turns


def said(turns):
    messages = [turn.choices[0].message for turn in turns]
    return [(m.content or None, [call.function.arguments for call in m.tool_calls or ()]) for m in messages]


WHOLE_LOOP = [(None, ['{"n": 0}']), (None, ['{"n": 1}']), ('Lisbon. {"n": 0} {"n": 1}', [])]


def bare(message):
    calls = [{key: call[key] for key in ("id", "type", "function")} for call in message.get("tool_calls", ())]
    return {"role": "assistant", "content": message.get("content"), "tool_calls": calls}


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_tool_loop_goes_as_it_does_directly_and_costs_what_the_provider_bills(policy, kind, monkeypatch):
    provider = kind()
    with serving(policy(provider)) as client, openai.OpenAI(base_url=provider.server.url, api_key=KEY) as direct:
        needed = {"reasoning_effort": "none"} if kind is OpenAI else {}  # or it has no tools in chat completions
        assert said(tool_loop(direct, provider.name, False, **needed)) == WHOLE_LOOP
        provider.bills.clear()

        def forgetting(message):  # as after a restart, or on another replica
            monkeypatch.setattr(state, "_memory", state._Memory())
            return message

        loops = [tool_loop(client.openai, "any", s, keep) for s in (False, True) for keep in (forgetting, bare)]
    assert all(said(turns) == WHOLE_LOOP for turns in loops)
    whole = [turn for turns in loops[:2] for turn in turns]
    assert [turn.kenroute["cost"]["total"] for turn in whole] == pytest.approx([b[1] for b in provider.bills[:6]])
    for turn in (turn for turns in loops for turn in turns):
        assert turn.usage.completion_tokens_details.reasoning_tokens == 90 < turn.usage.completion_tokens
        assert turn.usage.prompt_tokens_details.cached_tokens > 100
    assert len(provider.refusals) == (kind is OpenAI)
    assert not any({"temperature", "max_tokens", "max_output_tokens"} & r.body.keys() for r in provider.server.requests)


@pytest.mark.parametrize(
    ("first", "second"), [(Gemini, DeepSeek), (DeepSeek, Gemini), (OpenRouter, OpenAI), (OpenAI, OpenRouter)]
)
def test_state_goes_only_to_the_model_that_made_it(policy, first, second, monkeypatch):
    cheap, strong = first(), second()
    monkeypatch.setattr(Plan, "holders", lambda *_: [])  # or it might stay where its cache is

    def fails_in_the_middle(request):
        results = json.dumps(request.body).count('"tool_call_id"') + json.dumps(request.body).count("_call_output")
        return Fail(404) if results == 1 else cheap(request)

    def forgetting(message):
        monkeypatch.setattr(state, "_memory", state._Memory())
        return message

    with serving(policy((cheap, fails_in_the_middle), strong)) as client:
        turns = tool_loop(client.openai, "any", False, forgetting)
    assert said(turns) == WHOLE_LOOP
    assert [turn.model for turn in turns] == [cheap.name, strong.name, cheap.name]
    for maker, other in ((cheap, strong), (strong, cheap)):
        seen = json.dumps([request.body for request in other.server.requests])
        assert not any(secret in seen for secret in maker._secrets.values()) and state.MARK not in seen


def test_state_of_unknown_origin_arrives_and_is_dropped_where_it_is_refused(policy):
    gemini, xai = Gemini(), XAI()
    path = policy(gemini, xai)
    with openai.OpenAI(base_url=gemini.server.url, api_key=KEY) as direct:
        turn = direct.chat.completions.create(model="m", messages=OPENING, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "a"}
    for provider in (gemini, xai):
        answer = Router(path).ask([*OPENING, turn.model_dump(), result], tools=TOOLS, route=provider.provider)
        assert answer.model == provider.name and answer.tool_calls
    assert (len(gemini.refusals), len(xai.refusals)) == (0, 1)


def test_one_conversation_never_gets_the_state_of_another_with_the_same_call_id(policy):
    def numbering_from_zero(request):
        call = {"id": "look:0", "type": "function", "function": {"name": "look", "arguments": '{"n": 1}'}}
        message = {"tool_calls": [call], "reasoning_content": f"about {request.question}"}
        return Fail(200, {"choices": [{"message": message}]})

    provider = DeepSeek()
    router = Router(policy((provider, numbering_from_zero)))
    calls = {who: router.ask(who, tools=TOOLS).tool_calls[0].to_openai() for who in ("Ann", "Bo")}
    for who, call in calls.items():
        router.ask([{"role": "user", "content": who}, {"role": "assistant", "tool_calls": [call]}], tools=TOOLS)
        assert provider.server.requests[-1].body["messages"][1]["reasoning_content"] == f"about {who}"


@pytest.mark.parametrize("kind", PROVIDERS)
def test_version_1_defaults_and_empty_settings_are_adapted_once(policy, kind):
    provider = kind()
    router = Router(policy(provider, version=1))
    messages = [{"role": "developer", "content": "Be brief."}, OPENING[1]]
    settings = {"frequency_penalty": 0, "presence_penalty": 0, "extra_body": {"store": False}}
    assert router.ask(messages, **settings).answer == "Lisbon."
    refusals = len(provider.refusals)
    assert "".join(router.stream(messages, **settings)) == "Lisbon." and len(provider.refusals) == refusals
    sent = provider.server.requests[-1].body
    assert sent.get("max_completion_tokens", sent.get("max_tokens")) == 256
    assert sent.get("temperature") == (None if kind is OpenAI else 0)


def test_a_refused_temperature_is_left_out_with_a_warning(policy):
    router = Router(policy(OpenAI(), version=1))
    for temperature in (0.2, 0):
        result = router.ask("The capital?", temperature=temperature)
        assert result.answer == "Lisbon." and f"refuses a temperature of {temperature}," in result.warnings[0]
    with pytest.raises(KenrouteError, match="'stop' is not supported"):
        router.ask("The capital?", stop="x")


@pytest.mark.parametrize("is_langchain", [False, True])
def test_a_policys_temperature_of_0_is_left_out_where_it_is_refused_and_each_result_says_so(policy, is_langchain):
    provider = OpenAI()
    path = policy(provider, generation={"temperature": 0})
    own = {"openai": ChatOpenAI(model="reasoner", base_url=provider.server.url, api_key=KEY)}
    router = Router(path, models=own if is_langchain else None)
    for _ in range(2):
        result = router.ask("The capital?")
        assert result.answer == "Lisbon." and any("temperature of 0" in warning for warning in result.warnings)
    assert len(provider.refusals) == 1


def test_system_messages_are_joined_for_a_server_that_takes_only_one(policy):
    def template(request):
        if request.body["messages"][1]["role"] == "system":
            return Fail(400, {"error": {"message": "System message must be at the beginning."}})
        return "Lisbon."

    provider = DeepSeek()
    router = Router(policy((provider, template)))
    messages = [{"role": "system", "content": text} for text in "AB"] + [OPENING[1]]
    assert [router.ask(messages).answer for _ in range(2)] == ["Lisbon."] * 2
    assert [request.body["messages"][0]["content"] for request in provider.server.requests] == ["A", *["A\n\nB"] * 2]


def test_a_role_that_a_provider_lacks_becomes_system(policy):
    provider = DeepSeek()
    result = Router(policy(provider)).ask([{"role": "developer", "content": "Be brief."}, OPENING[1]])
    assert [request.body["messages"][0]["role"] for request in provider.server.requests] == ["developer", "system"]
    assert result.answer == "Lisbon." and result.thinking.startswith(THOUGHT)


@pytest.mark.parametrize("kind", [Gemini, DeepSeek, OpenAI])
def test_a_langchain_agent_carries_the_state_in_its_messages(policy, kind, monkeypatch):
    def look(n: int) -> str:
        """Look it up."""
        monkeypatch.setattr(state, "_memory", state._Memory())
        return str(n)

    provider = kind()
    model = ChatRouter(policy=policy(provider), streaming=kind is DeepSeek, stream_usage=True, reasoning_effort="low")
    answer = create_agent(model, [look]).invoke({"messages": OPENING})["messages"][-1]
    assert answer.text == "Lisbon. 0 1" and len(provider.refusals) == (kind is OpenAI)
    assert answer.usage_metadata["output_token_details"] == {"reasoning": 90}
    assert answer.usage_metadata["input_token_details"]["cache_read"] > 100
    assert "low" in json.dumps(provider.server.requests[-1].body) and model.profile["tool_calling"]


def responses_turn(client, history, stream):
    tool = {"type": "function", "name": "count", "parameters": {"type": "object"}}
    ask = {"model": "any", "input": history, "instructions": "Be brief.", "tools": [tool], "store": False}
    ask["include"] = ["reasoning.encrypted_content"]
    if stream:
        with client.openai.responses.stream(**ask) as events:
            response = events.get_final_response()
    else:
        response = client.openai.responses.create(**ask)
    calls = [item for item in response.output if item.type == "function_call"]
    history += [
        *response.output,
        *({"type": "function_call_output", "call_id": c.call_id, "output": "ok"} for c in calls),
    ]
    return response.output_text


def messages_turn(client, history, stream):
    tool = {"name": "count", "input_schema": {"type": "object"}}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    ask = {"model": "any", "max_tokens": 1000, "messages": history, "system": system, "tools": [tool]}
    if stream:
        with client.anthropic.messages.stream(**ask) as events:
            content = events.get_final_message().content
    else:
        content = client.anthropic.messages.create(**ask).content
    results = [{"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in content if b.type == "tool_use"]
    history += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    return "".join(block.text for block in content if block.type == "text")


@pytest.mark.parametrize("kind", PROVIDERS)
def test_the_other_two_apis_carry_each_providers_state_themselves(policy, kind, monkeypatch):
    with serving(policy(kind())) as client:
        for turn in (responses_turn, messages_turn):
            for stream in (False, True):
                history, answers = [{"role": "user", "content": "Which city?"}], []
                for _ in range(3):
                    monkeypatch.setattr(state, "_memory", state._Memory())  # as on another replica
                    answers.append(turn(client, history, stream))
                assert answers == ["", "", "Lisbon. ok ok"]
