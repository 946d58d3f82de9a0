"""A caller's own retriever and model, under each of LangChain's ways of calling."""

import asyncio
import datetime
import json

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.documents import Document
from langchain_core.globals import set_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ConfigurableField, RunnableLambda

from benchmarks.support.upstream import Upstream
from kenroute import ChatRouter, Router
from kenroute.retrievers import foreign
from kenroute.retrievers.retriever import Hits
from tests.support.tiers import write_policy

QUESTION = "What is the plan?"


class Plans(BaseRetriever):
    team: str | None = None

    def _get_relevant_documents(self, query, *, run_manager):
        teams = [self.team] if self.team else ["red", "blue"]
        day = datetime.date(2020, 1, 2)
        return [Document(f"The {team} plan.", metadata={"url": f"wiki/{team}", "day": day}) for team in teams]


@pytest.fixture
def llm(tmp_path, monkeypatch):
    monkeypatch.setattr(foreign, "score_passages", lambda question, passages, context: Hits(tuple(passages)))
    set_llm_cache(InMemoryCache())
    with Upstream(lambda request: json.dumps(request.body["messages"])) as provider:
        keys = {"retrievers": {"docs": {}}, "routes": [{"name": "a", "model": "a", "retriever": "docs"}]}
        plans = Plans().configurable_fields(team=ConfigurableField("team"))
        yield ChatRouter(policy=write_policy(tmp_path, {"a": provider.url}, **keys), retrievers={"docs": plans})
    set_llm_cache(None)


async def streamed(chunks):
    return "".join([chunk.text async for chunk in chunks])


async def last_event(events):
    return [event async for event in events][-1]["data"]["output"].text


WAYS = {
    "invoke": lambda llm, config: llm.invoke(QUESTION, config).text,
    "loose keys": lambda llm, config: llm.invoke(QUESTION, config["configurable"]).text,
    "ainvoke": lambda llm, config: asyncio.run(llm.ainvoke(QUESTION, config)).text,
    "stream": lambda llm, config: "".join(chunk.text for chunk in llm.stream(QUESTION, config)),
    "astream": lambda llm, config: asyncio.run(streamed(llm.astream(QUESTION, config))),
    "events": lambda llm, config: asyncio.run(last_event(llm.astream_events(QUESTION, config))),
    "events v3": lambda llm, config: llm.stream_events(QUESTION, config, version="v3").output.text,
    "batch": lambda llm, config: llm.batch([QUESTION] * 2, [{}, config])[1].text,
    "abatch": lambda llm, config: asyncio.run(llm.abatch([QUESTION] * 2, [{}, config]))[1].text,
    "with_config": lambda llm, config: llm.with_config(config).invoke(QUESTION).text,
    "bound": lambda llm, config: llm.bind(seed=1).with_retry().invoke(QUESTION, config).text,
    "chain": lambda llm, config: (RunnableLambda(str) | llm).invoke(QUESTION, config).text,
    "chain, streamed": lambda llm, config: asyncio.run(streamed((RunnableLambda(str) | llm).astream(QUESTION, config))),
    "inside": lambda llm, config: (
        RunnableLambda(lambda q: llm.invoke(q, {"tags": ["t"]})).invoke(QUESTION, config).text
    ),
}


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")
@pytest.mark.parametrize("way", WAYS)
def test_a_filter_always_holds(llm, way):
    for team, other in (("red", "blue"), ("blue", "red")):
        read = WAYS[way](llm, {"configurable": {"team": team}})
        assert f"{team} plan" in read and other not in read


def test_sources_hold_the_documents_metadata(llm):
    sources = llm.invoke(QUESTION).response_metadata["kenroute"]["sources"]
    assert [one["metadata"] for one in sources] == [{"url": f"wiki/{t}", "day": "2020-01-02"} for t in ("red", "blue")]


class AsyncOnly(BaseChatModel):
    _llm_type = "async only"

    def _generate(self, *arguments, **settings):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, **settings):
        return ChatResult(generations=[ChatGeneration(message=AIMessage("Bram Stoker"))])


async def test_an_async_only_model_can_be_streamed(tmp_path):
    policy, models = write_policy(tmp_path, {"a": ""}, models={"a": {}}), {"a": AsyncOnly()}
    assert await streamed(ChatRouter(policy=policy, models=models).astream("Who?")) == "Bram Stoker"
    assert [text async for text in Router(policy, models=models).stream("Who?")] == ["Bram Stoker"]


async def test_ainvoke_is_known_for_an_async_function(llm):
    assert "plan" in (await RunnableLambda(llm.ainvoke).ainvoke(QUESTION)).text
