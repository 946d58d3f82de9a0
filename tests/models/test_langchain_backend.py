"""LangChainBackend with langchain-openai's real client against a server on loopback, and with bare models."""

import asyncio
import json
import threading
import time

import pytest
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient

from benchmarks.support.upstream import Fail, Raw, Say, Stall, Upstream, dead_url, event
from kenroute.calls import Call
from kenroute.errors import Cancelled, DeadlineError, InputError, RemoteError, TooLong, Unsupported
from kenroute.messages.queries import parse_query
from kenroute.models.backend import Capture, Prompt
from kenroute.models.remote.langchain import LangChainBackend
from kenroute.records import Usage
from tests.support.tiers import noting

KEY = "sk-made-up-4f9Qz7Lw2Xv8"
TOOLS = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {"type": "object"}}}]


@pytest.fixture
def server():
    with Upstream("Bram Stoker") as upstream:
        yield upstream


def chat(url, **fields):
    return ChatOpenAI(**{"model": "large", "base_url": url, "api_key": KEY, "max_retries": 0, **fields})


def ask(model, query="Who wrote Dracula?", given=(), **fields):
    parsed = parse_query(query, **{"max_tokens": 20, "temperature": 0, **dict(given)})
    return LangChainBackend(model).generate([Prompt(parsed.messages, parsed.settings, **fields)])[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.bind(temperature=0.7).with_retry(),
        lambda model: chat(dead_url()).with_fallbacks([model]),
    ],
)
def test_settings_reach_the_model_and_leave_it_unchanged(server, wrap):
    model = chat(server.url, temperature=0.9)
    before = dict(vars(model))
    answer = ask(wrap(model), given={"stop": "\n", "seed": 3, "tools": TOOLS}, capture=Capture(logprobs=True))
    assert (answer.text, answer.usage, answer.logprobs.tolist()) == ("Bram Stoker", Usage(10, 5), [-0.1, -0.1])
    sent = {"temperature": 0, "max_completion_tokens": 20, "stop": ["\n"], "seed": 3, "tools": TOOLS}
    assert {name: server.requests[0].body[name] for name in sent} == sent
    server.steps = [Fail(400)]
    assert isinstance(ask(model, capture=Capture(logprobs=True)), RemoteError)
    assert vars(model) == before


def test_a_model_that_takes_no_temperature_is_sent_none(server):
    ask(chat(server.url, profile={"temperature": False}))
    assert "temperature" not in server.requests[0].body


def test_a_conversation_with_an_image_and_a_tool_result_arrives_as_it_was(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Add these."}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "1"},
    ]
    ask(chat(server.url), turns)
    assert server.requests[0].body["messages"] == turns


@pytest.mark.parametrize("on_text", [None, [].append])
def test_tool_calls_come_back_whole(server, on_text):
    server.steps = [Say(None, tool_calls=[("add", {"a": 1, "b": 22}), ("add", {})])]
    choice = {"type": "function", "function": {"name": "add"}}
    answer = ask(chat(server.url), given={"tools": TOOLS, "tool_choice": choice}, on_text=on_text)
    assert [json.loads(call.arguments) for call in answer.tool_calls] == [{"a": 1, "b": 22}, {}]
    assert answer.finish_reason == "tool_calls" and server.requests[0].body["tool_choice"] == choice


def test_response_format_reaches_a_model_that_takes_it(server):
    server.steps = ['{"a": 1}']
    assert ask(chat(server.url), given={"response_format": {"type": "json_object"}}).text == '{"a": 1}'
    assert server.requests[0].body["response_format"] == {"type": "json_object"}


def test_a_stream_equals_the_whole_reply(server):
    pieces = []
    assert ask(chat(server.url), on_text=pieces.append) == ask(chat(server.url))
    assert pieces == ["Bram", " Stoker"]


@pytest.mark.parametrize("step", [Say("Bram Stoker", cut_after=2), Raw([event({"content": "Bram"})])])
def test_a_cut_stream_is_an_error(server, step):
    server.steps = [step]
    error = ask(chat(server.url), on_text=[].append)
    assert isinstance(error, RemoteError) and error.retryable


def test_the_callers_callbacks_do_not_see_the_inner_call(server):
    class Spy(BaseCallbackHandler):
        starts = 0

        def on_chat_model_start(self, *arguments, **keywords):
            self.starts += 1

    outer, own = Spy(), Spy()
    model = chat(server.url, callbacks=[own])
    with get_usage_metadata_callback() as usage:
        RunnableLambda(lambda query: ask(model, query)).invoke("Who?", {"callbacks": [outer]})
    assert (outer.starts, own.starts, usage.usage_metadata) == (0, 1, {})


@pytest.mark.parametrize(("status", "retryable"), [(401, False), (400, False), (429, True), (503, True)])
def test_errors_say_whether_to_retry_and_hold_no_key(server, status, retryable):
    server.steps, settled = [Fail(status, {"error": {"message": f"trouble with {KEY}"}})], []
    error = ask(chat(server.url), settle=settled.append)
    assert isinstance(error, RemoteError) and error.retryable == retryable and settled == [Usage()]
    assert "trouble with" in str(error) and KEY[-8:] not in str(error) and error.__cause__ is None


def test_an_overflow_and_a_dead_server(server):
    server.steps = [Fail(400, {"error": {"code": "context_length_exceeded", "message": "too many tokens"}})]
    assert isinstance(ask(chat(server.url)), TooLong)
    settled = []
    assert ask(chat(dead_url()), settle=settled.append).retryable and settled == [Usage()]


@pytest.mark.parametrize("on_text", [None, [].append])
async def test_an_async_callers_model_runs_on_that_callers_loop(on_text):
    class Tied(FakeListChatModel):
        async def _agenerate(self, *arguments, **keywords):
            loops.append(asyncio.get_running_loop())
            return self._generate(*arguments)

        async def _astream(self, *arguments, **keywords):
            loops.append(asyncio.get_running_loop())
            for chunk in self._stream(*arguments):
                yield chunk

    loops, call = [], Call(caller_loop=asyncio.get_running_loop())
    answer = await asyncio.to_thread(ask, Tied(responses=["Stoker"]), call=call, on_text=on_text)
    assert answer.text == "Stoker" and loops == [call.caller_loop]


async def test_an_async_call_is_dropped_at_the_deadline(server):
    server.steps = [Stall()]
    async with DefaultAsyncHttpxClient() as client:
        model = chat(server.url, http_async_client=client)
        call = Call(deadline=time.monotonic() + 1.5, caller_loop=asyncio.get_running_loop())
        assert isinstance(await asyncio.to_thread(ask, model, call=call), DeadlineError)
        assert await asyncio.to_thread(server.dropped.wait, 5)


def test_a_watcher_can_stop_the_answer(server):
    server.steps, seen = [Say("word " * 2000, gap=0.01)], []
    answer = ask(chat(server.url), watch=noting(seen, False), watch_after=3, capture=Capture(logprobs=True))
    assert (answer.text, answer.finish_reason, len(seen)) == ("word word word", "stopped", 1)
    assert server.dropped.wait(5)


def test_the_deadline_holds_and_the_abandoned_call_counts(server):
    release, reserved, settled = threading.Event(), [], []
    server.steps, model = [Say(hold=release)], chat(server.url)
    error = ask(model, call=Call(deadline=time.monotonic() + 0.3), reserve=noting(reserved), settle=settled.append)
    release.set()
    assert isinstance(error, DeadlineError) and settled == reserved != []


def test_cancelling_a_stream_drops_the_connection(server):
    server.steps, call = [Say("word " * 2000, gap=0.01)], Call()
    model = chat(server.url, model="gpt-4o")  # known not to start inside its thinking, so it streams at once
    assert isinstance(ask(model, call=call, on_text=lambda text: call.cancel.set()), Cancelled)
    assert server.dropped.wait(5)


def test_settings_go_by_field_or_by_argument_and_a_lost_one_is_named():
    class Plain(FakeListChatModel):
        def _call(self, messages, stop=None, run_manager=None, **keywords):
            return json.dumps([getattr(self, "num_predict", None), keywords])

    class Declared(Plain):
        num_predict: int = 0
        temperature: float = 0

    assert json.loads(ask(Plain(responses=[])).text) == [None, {"max_tokens": 20, "temperature": 0}]
    answer = ask(Declared(responses=[]), given={"seed": 1})
    assert json.loads(answer.text) == [20, {}] and "no field for seed" in answer.warnings[-1]


def test_a_bare_model_works_and_says_what_it_lacks():
    model = FakeListChatModel(responses=["Bram Stoker"])
    answer = ask(model, capture=Capture(logprobs=True))
    assert answer.text == "Bram Stoker" and answer.logprobs is None and answer.usage.output_tokens == 3
    assert "estimates" in answer.warnings[0] and "no log-probabilities" in answer.warnings[1]
    assert ask(model, on_text=[].append).text == "Bram Stoker"
    assert isinstance(ask(model, given={"tools": TOOLS}), Unsupported)
    assert isinstance(ask(model, given={"response_format": {"type": "json_object"}}), Unsupported)
    with pytest.raises(InputError, match="LangChain chat model"):
        LangChainBackend("gpt")


@pytest.mark.parametrize("in_batch", [True, False])
def test_a_rate_limit_slows_a_batch_and_sends_a_waiting_caller_on(server, in_batch):
    limited = Fail(429, {"error": {"message": "Rate limit reached"}}, {"retry-after-ms": "20"})
    server.steps = ["first", limited, limited, "second"]
    backend, query = LangChainBackend(chat(server.url)), parse_query("Hi")
    first, second = (
        backend.generate([Prompt(query.messages, query.settings, Call(in_batch=in_batch))])[0] for _ in "12"
    )
    assert first.text == "first"
    assert (second.text, server.count) == ("second", 4) if in_batch else second.retryable and server.count == 2
