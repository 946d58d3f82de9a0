"""What reaches a remote model, and which of its drafts give way with no `verify`."""

import pytest
from langchain_openai import ChatOpenAI

from benchmarks.support.providers import KEY, OpenAI
from benchmarks.support.upstream import Fail, Say, Upstream
from kenroute import ChatRouter, Router
from kenroute.cascades.contract import broken
from kenroute.errors import BudgetError, PolicyError
from kenroute.messages.queries import Settings
from tests.support.tiers import write_policy

PORT = {"type": "object", "properties": {"port": {"type": "string", "pattern": "^\\p{Lu}"}}, "required": ["port"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": name, "parameters": PORT}} for name in ("tide", "wind")]}
JSON = {"response_format": {"type": "json_object"}}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}}}
LEITH = '{"port": "Leith"}'
CALL = Say(None, tool_calls=[("tide", LEITH)])


@pytest.fixture(scope="module")
def servers():
    with Upstream() as cheap, Upstream() as strong:
        yield cheap, strong


@pytest.fixture
def cascade(servers, tmp_path):
    def script(*steps, verified=(), **keys):
        tiers = {}
        for name, server, step in zip(("cheap", "strong"), servers, steps, strict=False):
            server.steps, server.requests, tiers[name] = [step], [], server.url
        return Router(write_policy(tmp_path, tiers, verified, version=2, **keys))

    return script


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("draft", "settings", "words"),
    [
        (Say(""), {}, "empty"),
        (Say("\n \n"), {}, "empty"),
        (Say("<think>Leith, or", finish="length"), {}, "reached max_tokens"),
        (Say(None, finish="content_filter"), {}, "empty"),
        (Say("Let me look.", tool_calls=[("tide", '{"port": Leith')]), TOOLS, "not valid JSON"),
        (Say(None, tool_calls=[("tide", {"port": 7})]), TOOLS, "properties/port/type"),
        (Say(None, tool_calls=[("tide", {"port": "leith"})]), TOOLS, "pattern"),
        (Say(None, tool_calls=[("rain", LEITH)]), TOOLS, "not offered"),
        (Say(None, tool_calls=[("", LEITH)]), TOOLS, "no name"),
        (Say("Sure! Leith."), TOOLS | {"tool_choice": "required"}, "calls no tool"),
        (Say(None, tool_calls=[("wind", LEITH)]), TOOLS | {"tool_choice": TOOLS["tools"][0]}, "does not allow"),
        (Say(None, tool_calls=[("tide", LEITH)] * 2), TOOLS | {"parallel_tool_calls": False}, "2 tool calls"),
        (Say("Sure! Leith."), JSON, "not valid JSON"),
        (Say('{"a": NaN}'), JSON, "not valid JSON"),
        (Say("[1]"), JSON, "not a JSON object"),
        (Say("{}"), SCHEMA, "required"),
    ],
)
def test_a_broken_draft_gives_way_and_is_never_seen(cascade, draft, settings, words, stream):
    good = CALL if "tools" in settings else Say(LEITH)
    *events, result = cascade(draft, good).events("Which port?", stream=stream, **settings)
    assert [step.outcome for step in result.steps] == ["rejected", "accepted"] and words in result.steps[0].reason
    assert "".join(event for event in events if isinstance(event, str)) == (good.text or "")
    assert result.cost.total == pytest.approx(0.04) and "Leith" not in result.steps[0].reason


@pytest.mark.parametrize(
    ("draft", "settings"),
    [
        (CALL, TOOLS | {"tool_choice": "required"}),
        (Say("No tool is needed."), TOOLS),
        (Say(f"<think>Leith?</think>{LEITH}"), SCHEMA),
        (Fail(200, {"choices": [{"message": {"content": None, "refusal": "No."}}]}), SCHEMA),
    ],
)
def test_a_sound_draft_is_kept(cascade, draft, settings):
    assert cascade(draft, "unused").ask("Which port?", **settings).route == "cheap"


def test_the_last_route_gives_what_its_model_gave_unless_it_verifies(cascade):
    cut = Say(None, tool_calls=[("tide", LEITH[:5])], finish="length")
    result = cascade(cut).ask("Which port?", **TOOLS)
    assert (result.finish_reason, result.tool_calls[0].arguments, result.verified) == ("length", LEITH[:5], None)
    assert any("not valid JSON" in warning for warning in result.warnings)
    assert cascade("Sure!", verified=["cheap"]).ask("Which port?", **JSON).action == "abstain"


def test_a_schema_that_cannot_be_applied_fetches_nothing_and_rejects_nothing(servers):
    before = servers[0].connections
    for schema in ({"$ref": servers[0].url}, {"$ref": "#"}, {"type": "OBJECT"}, {"properties": 7}):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        assert broken(Settings(response_format=form), LEITH, ()) is None
    assert servers[0].connections == before


def test_version_2_sends_what_the_caller_sent_and_nothing_else(cascade, servers):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    custom = {"id": "1", "type": "custom", "custom": {"name": "sql", "input": "select 1"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}]},
        {"role": "system", "content": "More rules."},
        {"role": "user", "content": [{"type": "text", "text": "A:"}, image, {"type": "text", "text": "B:"}, image]},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": "", "tool_calls": [custom], "novel": 1},
        {"role": "tool", "content": "1", "tool_call_id": "1"},
        {"role": "assistant", "content": None, "tool_calls": [custom]},
        {"role": "function", "content": "2", "name": "old"},
    ]
    cascade("ok").ask(messages, reasoning_effort="low", extra_body={"top_k": 3})
    expected = {"model": "cheap-model", "messages": messages, "reasoning_effort": "low", "top_k": 3}
    assert servers[0].requests[0].body == expected
    cascade("ok", generation={"system": "Ours.", "max_tokens": 9}).ask(messages[:2])
    sent = servers[0].requests[0].body
    assert sent["messages"][0]["content"] == [{"type": "text", "text": "Ours.\n\n"}, *messages[0]["content"]]
    assert sent["max_tokens"] == 9 and "temperature" not in sent


@pytest.mark.parametrize("version", [1, 2])
def test_a_langchain_model_keeps_its_own_settings_and_is_priced_from_the_table(tmp_path, version):
    with Upstream(provider := OpenAI()) as server:
        model = ChatOpenAI(model="gpt-5.5", base_url=server.url, api_key=KEY, max_tokens=8000, max_retries=0)
        provider.name = "gpt-5.5"
        keys = {"version": version, "models": {"a": {}}, "limits": {"max_cost_per_request": 1}}
        llm = ChatRouter(policy=write_policy(tmp_path, {"a": ""}, **keys), models={"a": model})
        replies = [llm.invoke("The capital?") for _ in range(2)]
    assert [reply.text for reply in replies] == ["Lisbon."] * 2 and not provider.refusals
    assert sum(reply.response_metadata["kenroute"]["cost"]["total"] for reply in replies) == pytest.approx(
        provider.bill
    )
    assert server.requests[-1].body["max_completion_tokens"] == 8000 and "temperature" not in server.requests[-1].body


def test_a_model_with_no_known_price_never_passes_a_cap(tmp_path, servers):
    path = write_policy(tmp_path, {"a": {"url": servers[0].url, "price": None}}, limits={"max_cost_per_request": 1})
    with pytest.raises(PolicyError, match="price table lacks 'a-model'"):
        Router(path)
    model = ChatOpenAI(model="unlisted", base_url=servers[0].url, api_key=KEY)
    with pytest.raises(BudgetError, match="give it `price`"):
        Router(path, models={"a": model}).ask("Who?")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_langchain_model_gets_its_own_reasoning_back(tmp_path, streaming):
    tool = {"type": "function", "function": {"name": "look", "description": "", "parameters": {"type": "object"}}}
    with Upstream(provider := OpenAI()) as server:
        own = {"use_responses_api": True, "include": ["reasoning.encrypted_content"], "max_retries": 0}
        model = ChatOpenAI(model=provider.name, base_url=server.url, api_key=KEY, disable_streaming=True, **own)
        path = write_policy(tmp_path, {"a": ""}, version=2, models={"a": {}})
        llm, messages = ChatRouter(policy=path, models={"a": model}, streaming=streaming).bind_tools([tool]), ["Where?"]
        while (reply := llm.invoke(messages)).tool_calls:
            messages += [reply, {"role": "tool", "content": "r", "tool_call_id": reply.tool_calls[0]["id"]}]
    assert reply.text == "Lisbon. r r" and provider.refusals == []


def test_structured_output_that_the_client_will_not_parse_still_escalates(cascade, servers, tmp_path):
    policy = cascade(Say('{"port": "Le', finish="length"), LEITH).policy
    model = ChatOpenAI(model="cheap", base_url=servers[0].url, api_key=KEY, max_retries=0)
    result = Router(policy, models={"cheap": model}).ask("Which port?", **SCHEMA)
    assert result.steps[0].outcome == "rejected" and (result.answer, result.cost.total) == (LEITH, pytest.approx(0.04))
