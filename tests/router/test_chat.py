import asyncio
import pickle
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain_core import exceptions
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, trim_messages
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableBranch, RunnablePassthrough
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from benchmarks.support.upstream import Fail, Say, Stall, Upstream, dead_url
from kenroute import ChatRouter, InputError, KenrouteError
from kenroute.errors import RemoteError
from tests.support.tiers import write_policy

PROMPT = ChatPromptTemplate([("system", "Be brief."), ("user", "Who wrote {book}?")])


class Author(BaseModel):
    """Who wrote a book."""

    name: str


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def small():
    with Upstream(Say("Mary Shelley", logprob=-3)) as server:
        yield server


@pytest.fixture
def large():
    with Upstream("Bram Stoker") as server:
        yield server


@pytest.fixture
def policy(tmp_path, small, large):
    tiers = {"small": {"url": small.url, "tools": False}, "large": {"url": large.url, "retries": 0}}
    return write_policy(tmp_path, tiers, verified=["small"])


@pytest.fixture
def llm(policy):
    return ChatRouter(policy=policy)


def summary(message):
    record = message.response_metadata["kenroute"]
    steps = [step["outcome"] for step in record["steps"]]
    return message.text, message.usage_metadata, message.response_metadata["model_name"], steps


async def test_every_way_of_calling_gives_the_same_message(llm, large):
    chain, given = PROMPT | llm, {"book": "Dracula"}
    chunks, async_chunks = list(chain.stream(given)), [chunk async for chunk in chain.astream(given)]
    messages = [chain.invoke(given), await chain.ainvoke(given), *chain.batch([given] * 2)]
    messages += [sum(chunks[1:], chunks[0]), sum(async_chunks[1:], async_chunks[0])]
    usage = {"input_tokens": 20, "output_tokens": 10, "total_tokens": 30}
    assert [summary(m) for m in messages] == [("Bram Stoker", usage, "large-model", ["rejected", "accepted"])] * 6
    assert [(c.text, bool(c.usage_metadata)) for c in chunks] == [("Bram", False), (" Stoker", False), ("", True)]
    assert all(request.body["messages"][0]["content"] == "Be brief." for request in large.requests)


def test_a_calls_settings_win_over_the_constructors(policy, small, large):
    llm = ChatRouter(policy=policy, temperature=0.5, max_tokens=9, stop=["END"])
    llm.invoke("Who?")
    llm.bind(temperature=1).invoke("Who?", stop=["\n"])
    for server in (small, large):
        sent = [(r.body["temperature"], r.body["max_tokens"], r.body["stop"]) for r in server.requests]
        assert sent == [(0.5, 9, ["END"]), (1, 9, ["\n"])]


def test_misspelt_arguments_are_refused(policy, llm):
    with pytest.raises(InputError, match="did you mean 'escalate_to'"):
        ChatRouter(policy=policy, escalate={})
    with pytest.raises(InputError, match="did you mean 'large'"):
        ChatRouter(policy=policy, models={"larg": llm})
    with pytest.raises(InputError, match="did you mean 'temperature'"):
        llm.invoke("Who?", temprature=1)
    with pytest.raises(InputError, match="did you mean 'add'"):
        llm.bind_tools([add], tool_choice="ad")
    with pytest.warns(UserWarning, match="api_key_env"):
        assert "hunter2" not in repr(ChatRouter(policy=policy, api_key="hunter2"))


async def test_inner_models_leak_no_drafts_and_count_once(policy, small, large):
    class Spy(BaseCallbackHandler):
        tokens, ends = [], []

        def on_llm_new_token(self, token, **keywords):
            self.tokens.append(token)

        def on_llm_end(self, response, **keywords):
            self.ends.append(response)

    servers = {"small": small, "large": large}
    models = {name: ChatOpenAI(model=name, base_url=server.url, api_key="unused") for name, server in servers.items()}
    chain = PROMPT | ChatRouter(policy=policy, models=models) | StrOutputParser()
    with get_usage_metadata_callback() as usage:
        events = [event async for event in chain.astream_events({"book": "Dracula"}, {"callbacks": [Spy()]})]
    for model in models.values():
        await model.root_async_client.close()
    assert "Shelley" not in str(events) and small.count == 1
    assert "".join(Spy.tokens) == "Bram Stoker" and len(Spy.ends) == 1
    assert {name: used["total_tokens"] for name, used in usage.usage_metadata.items()} == {"large": 30}


@pytest.mark.parametrize("how", ["ainvoke", "astream"])
async def test_cancelling_a_task_drops_the_tiers_connection(llm, large, how):
    async def consume():
        return await llm.ainvoke("Who?") if how == "ainvoke" else [chunk async for chunk in llm.astream("Who?")]

    large.steps = [Stall()]
    task = asyncio.create_task(consume())
    assert await asyncio.to_thread(large.arrived.wait, 10)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(large.dropped.wait, 5)


def test_leaving_a_stream_drops_the_tiers_connection(llm, large):
    llm.invoke("Hi")  # a model's first reply is held until it is whole
    large.steps = [Say("word " * 2000, gap=0.01)]
    stream = llm.stream("Who?")
    next(stream)
    stream.close()
    assert large.dropped.wait(5)


@pytest.mark.parametrize(
    ("step", "kind", "retryable"),
    [
        (Fail(401), exceptions.ModelAuthenticationError, False),
        (Fail(400), exceptions.ModelInvalidRequestError, False),
        (Fail(429), exceptions.ModelRateLimitError, True),
        (Fail(503), exceptions.ModelAPIError, True),
    ],
)
def test_errors_belong_to_both_families(llm, large, step, kind, retryable):
    large.steps = [step]
    for call in (llm.invoke, lambda query: list(llm.stream(query))):
        with pytest.raises(kind) as caught:
            call("Who?")
        assert isinstance(caught.value, RemoteError)
        assert caught.value.is_retryable == caught.value.retryable == retryable
    assert pickle.loads(pickle.dumps(caught.value)).retryable == retryable


def test_a_dead_tier_and_a_long_prompt_have_their_own_errors(tmp_path):
    policy = write_policy(tmp_path, {"only": {"url": dead_url(), "context_tokens": 500}})
    llm = ChatRouter(policy=policy, max_retries=0)
    dead, long, empty = llm.batch(["Who?", "word " * 999, " "], return_exceptions=True)
    assert isinstance(dead, exceptions.ModelConnectionError) and isinstance(long, exceptions.ContextOverflowError)
    assert isinstance(empty, InputError) and isinstance(empty, exceptions.ModelInvalidRequestError)


def test_timeout_and_max_retries_replace_the_policys(policy, large):
    large.steps = [Fail(503, headers={"retry-after": "0"}), "Bram Stoker", Stall()]
    assert ChatRouter(policy=policy, max_retries=1).invoke("Who?").text == "Bram Stoker"
    with pytest.raises(exceptions.ModelTimeoutError):
        ChatRouter(policy=policy, timeout=0.5).invoke("Who?")


def test_timeout_and_max_retries_leave_the_policys_hash_and_so_its_certificate(policy, llm):
    limited = ChatRouter(policy=policy, timeout=30, max_retries=0)
    assert len({one.invoke("Who?").response_metadata["kenroute"]["policy_hash"] for one in (llm, limited)}) == 1


def test_an_agent_calls_a_tool_and_reads_its_result(llm, small, large):
    large.steps = [Say(None, tool_calls=[("add", {"a": 2, "b": 3})]), lambda r: r.body["messages"][-1]["content"] + "!"]
    state = create_agent(llm, [add]).invoke({"messages": [("user", "What is 2 + 3?")]})
    assert summary(state["messages"][-1])[::3] == ("5!", ["skipped", "accepted"]) and small.count == 0


def test_its_own_v1_messages_can_be_sent_back(policy, large):
    large.steps = [Say("Adding.", tool_calls=[("add", {"a": 2, "b": 3})]), "5"]
    llm = ChatRouter(policy=policy, output_version="v1").bind_tools([add])
    llm.invoke([HumanMessage("Add."), llm.invoke("Add."), {"role": "tool", "content": "5", "tool_call_id": "call_1_0"}])
    turn = large.requests[1].body["messages"][1]
    assert turn["content"] == "Adding." and turn["tool_calls"][0]["function"]["arguments"] == '{"a": 2, "b": 3}'


def test_a_call_with_broken_json_is_marked_invalid(llm, large):
    large.steps = [Say(None, tool_calls=[("add", "a=2")])]
    message = llm.bind_tools([add]).invoke("Add.")
    assert message.tool_calls == [] and message.invalid_tool_calls[0]["args"] == "a=2"


def test_structured_output_by_json_schema(llm, large):
    large.steps = ['{"name": "Bram Stoker"}', Say('{"name": "Bram', finish="length")]
    structured = llm.with_structured_output(Author, method="json_schema")
    assert structured.invoke("Who?") == Author(name="Bram Stoker")
    assert large.requests[0].body["response_format"]["json_schema"]["schema"]["required"] == ["name"]
    with pytest.raises(exceptions.OutputParserException, match="cut off"):
        structured.invoke("Who?")


def test_abstaining_is_a_message_but_a_refusal_where_an_object_is_due(tmp_path, small):
    llm = ChatRouter(policy=write_policy(tmp_path, {"small": small.url}, verified=["small"]))
    assert llm.invoke("Who?").text == "".join(chunk.text for chunk in llm.stream("Who?")) == "I don't know."
    with pytest.raises(exceptions.ModelRefusalError) as caught:
        llm.with_structured_output(Author).invoke("Who?")
    assert isinstance(caught.value, KenrouteError) and caught.value.raw_message.text == "I don't know."
    raw = llm.with_structured_output(Author, include_raw=True).invoke("Who?")
    assert raw["parsed"] is None and isinstance(raw["parsing_error"], exceptions.ModelRefusalError)


async def test_the_gate_steers_a_branch_and_generates_nothing(tmp_path, small, large):
    tiers = {"small": {"url": small.url, "context_tokens": 400}, "large": large.url}
    gate = ChatRouter(policy=write_policy(tmp_path, tiers)).gate()
    branch = RunnablePassthrough.assign(decision=PROMPT | gate) | RunnableBranch(
        (lambda state: state["decision"].action == "escalate", lambda state: "dear"), lambda state: "cheap"
    )
    assert branch.invoke({"book": "Dracula"}) == "cheap"
    assert await branch.ainvoke({"book": "long " * 500}) == "dear"
    assert small.count == large.count == 0


def test_documents_given_with_a_call_reach_the_tier_and_are_cited(llm, large):
    document = Document("Dracula is a novel by Bram Stoker.", metadata={"source": "novels.md"})
    message = llm.invoke("Who wrote Dracula?", documents=[document])
    assert document.page_content in large.requests[0].question
    assert [source["source"] for source in message.response_metadata["kenroute"]["sources"]] == ["novels.md"]


def test_the_cache_tells_policies_and_settings_apart(tmp_path, small, large):
    cache = InMemoryCache()

    def ask(server, **settings):
        return ChatRouter(policy=write_policy(tmp_path, {"a": server.url}), cache=cache, **settings).invoke("Who?").text

    assert [ask(small), ask(large), ask(large)] == ["Mary Shelley", "Bram Stoker", "Bram Stoker"] and large.count == 1
    ask(large, max_tokens=7)
    assert large.count == 2


def test_counting_tokens_needs_no_tokenizer(llm, monkeypatch):
    monkeypatch.setattr("langchain_core.language_models.base.get_tokenizer", lambda: pytest.fail("GPT-2 was loaded"))
    history = [HumanMessage("word " * 100), AIMessage("Yes."), HumanMessage("Who?")]
    assert trim_messages(history, max_tokens=20, token_counter=llm) == history[1:]


def test_a_policy_of_urls_loads_no_torch(policy):
    script = (
        "import sys, kenroute; kenroute.ChatRouter(policy=sys.argv[1]).invoke('Who?'); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, policy], capture_output=True, text=True).stdout == "False\n"
