"""The server over real local models: SmolLM2-135M-Instruct and the embedder."""

import json

from langchain_openai import ChatOpenAI

from benchmarks.support.upstream import Upstream
from tests.serving.harness import serving, until
from tests.support import tiers

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def test_end_to_end(write_policy):
    route = {"name": "direct", "model": "small", "when": {"p_yes": {"at_least": 0}}}
    policy = write_policy(
        models={"small": {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct"}}, routes=[route], generation={"max_tokens": 10}
    )
    with serving(policy) as client:
        reply = client.chat(messages=FRANCE)
        text = reply.choices[0].message.content
        assert "Paris" in text and reply.kenroute["cost"]["total"] > 0

        pieces = [chunk.content for chunk in ChatOpenAI(base_url=client.url, api_key="unused").stream(FRANCE)]
        assert "".join(pieces) == text and len(list(filter(None, pieces))) > 2

        decision = client.http.post("/v1/decide", json={"messages": FRANCE}).json()
        assert abs(decision["signals"]["p_yes"] - reply.kenroute["signals"]["p_yes"]) < 1e-4
        assert client.metric("kenroute_confidence_count", signal="p_yes") == 3

        story = [{"role": "user", "content": "Write a long story about a lighthouse."}]
        with client.chat(messages=story, stream=True, max_tokens=1000) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        until(lambda: client.metric("kenroute_errors_total", type="Cancelled"))

        refused = client.post(tools=[{"type": "custom", "custom": {"name": "shell"}}])
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_request")


def test_documents_reach_both_sides_of_shadow_mode(tmp_path):
    (tmp_path / "notes.txt").write_text("Paris is the capital of France.")
    with Upstream("Paris") as small, Upstream("It is Paris.") as large:
        operations = {"log": "log.jsonl", "shadow": "large"}
        policy = tiers.write_policy(tmp_path, {"small": small.url, "large": large.url}, operations=operations)
        given = {"documents": [{"text": "The capital of France is Paris.", "source": "atlas"}]}
        for docs, extra, source in ((tmp_path / "notes.txt", {}, "notes.txt"), (None, given, "atlas")):
            with serving(policy, docs=docs) as client:
                result = client.chat(messages=FRANCE, extra_body=extra).kenroute
                until(lambda client=client: client.metric("kenroute_comparisons_total", result="agree"))
            assert result["route"] == "large+docs" and result["sources"][0]["source"].endswith(source)
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["shadow"]["route"] for line in lines] == ["small+docs"] * 2 and (small.count, large.count) == (2, 2)
    assert all("Paris" in request.question for request in small.requests + large.requests)
