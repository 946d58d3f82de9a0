"""The server over SmolLM2-135M-Instruct."""

from langchain_openai import ChatOpenAI

from tests.serving.harness import serving, until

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

        refused = client.post(response_format={"type": "json_object"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_request")
