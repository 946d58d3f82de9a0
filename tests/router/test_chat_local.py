"""ChatRouter with a real local gate, and the caller's own chat model and retriever."""

import json

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_openai import ChatOpenAI

from benchmarks.support.upstream import Upstream
from kenroute import ChatRouter

FACT = "The Larkfield depot opens at seven in the morning."


class OneFact(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(FACT, metadata={"source": "depot.md"})]


def test_the_gate_retrieves_answers_or_escalates_to_the_callers_objects(tmp_path):
    policy = {
        "cost_unit": "usd",
        "models": {"small": {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "large": {}},
        "retrievers": {"docs": {}},
        "generation": {"max_tokens": 6},
        "routes": [
            {"name": "grounded", "model": "small", "retriever": "docs", "when": {"retrieval_score": {"at_least": 0.5}}},
            {"name": "direct", "model": "small", "when": {"query_tokens": {"below": 12}}},
            {"name": "strong", "model": "large"},
        ],
    }
    policy["models"]["large"]["price"] = {"input_per_million": 1, "output_per_million": 1}
    (tmp_path / "policy.yaml").write_text(json.dumps(policy))
    questions = ["When does the Larkfield depot open?", "Name a colour.", "Please explain it at length. " * 5]
    with Upstream("At length.") as server:
        large = ChatOpenAI(model="large", base_url=server.url, api_key="unused")
        llm = ChatRouter(policy=tmp_path / "policy.yaml", models={"large": large}, retrievers={"docs": OneFact()})
        messages = llm.batch(questions)
    records = [message.response_metadata["kenroute"] for message in messages]
    decisions = llm.gate().batch(questions)
    assert [r["action"] for r in records] == [d.action for d in decisions] == ["retrieve", "answer", "escalate"]
    assert records[0]["sources"][0]["source"] == "depot.md" and messages[2].text == "At length."
    assert "".join(chunk.text for chunk in llm.stream(questions[1])) == messages[1].text != ""
