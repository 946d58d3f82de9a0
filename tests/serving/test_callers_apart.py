"""Nothing of one caller reaches another, and nothing that one says changes how another is served."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_openai import ChatOpenAI

from benchmarks.support.upstream import Fail, Raw, Say, Stall, Upstream
from kenroute import KenrouteError, Router
from tests.serving.harness import saying, serving
from tests.support.tiers import write_policy

MARK = re.compile(r"secret-\d+-mark")
CALLERS = 32
CALL = {"id": "functions.searchDocumentsV2:0", "type": "function", "function": {"name": "search", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "found"}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


def marks(value):
    return set(MARK.findall(json.dumps(value)))


def refusal(status, message, **headers):
    return Fail(status, {"error": {"message": message}}, headers)


def echoing(request):
    """Numbers every call alike, thinks aloud about what it read, and fails with a copy of it when told to."""
    messages = request.body["messages"]
    seen = " ".join(marks(request.body))
    if found := re.match(r"fail (\d+)", str(messages[-1]["content"])):
        return refusal(int(found[1]), f"crashed on {messages[-1]['content']}", **{"retry-after-ms": "20"})
    if messages[-1]["role"] == "tool":
        return saying({"content": f"I had thought: {messages[-2].get('reasoning_content')}"})(request)
    return saying({"tool_calls": [CALL | {"index": 0}], "reasoning_content": seen}, "tool_calls")(request)


def opening(number, mark):
    """Callers differ only in where their secret is."""
    question = {"role": "user", "content": "Look this up."}
    image = {"type": "image_url", "image_url": {"url": f"data:,{mark}"}}
    tool = {"type": "function", "function": TOOLS[0]["function"] | {"description": mark}}
    earlier = CALL | {"function": {"name": "search", "arguments": json.dumps({"for": mark})}}
    forms = [
        {"messages": [{"role": "user", "content": f"Look up {mark}."}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Look this up."}, image]}]},
        {"messages": [question], "tools": [tool]},
        {"messages": [question | {"name": mark}]},
        {"messages": [question, {"role": "assistant", "content": mark}, question]},
        {"messages": [question, {"role": "assistant", "tool_calls": [earlier]}, RESULT, question]},
        {"messages": [question, {"role": "assistant", "content": "Yes.", "reasoning_content": mark}, question]},
        {"messages": [question], "user": mark},
    ]
    return {"tools": TOOLS} | forms[number % len(forms)]


def test_no_mark_of_32_callers_reaches_another(tmp_path):
    together = threading.Barrier(CALLERS, timeout=60)

    def caller(number):
        mark = f"secret-{number}-mark"
        asked, stream = opening(number, mark), number >= CALLERS // 2
        replies = [client.post(**asked, stream=stream)]
        together.wait()
        status = (400, 500, 503, 429)[number % 4]
        for _ in range(4):
            replies.append(client.post(messages=[{"role": "user", "content": f"fail {status} {mark}"}], stream=stream))
        together.wait()
        bare = {"role": "assistant", "tool_calls": [CALL]}  # from a client that drops unknown fields
        replies.append(client.post(**asked | {"messages": [*asked["messages"], bare, RESULT]}, stream=stream))
        return mark, replies

    with Upstream(echoing) as provider:
        policy = write_policy(tmp_path, {"a": {"url": provider.url, "retries": 0}})
        with serving(policy) as client, ThreadPoolExecutor(CALLERS) as pool:
            outcomes = list(pool.map(caller, range(CALLERS)))
            public = [client.http.get(path).text for path in ("/health", "/metrics", "/v1/models")]
    for mark, replies in outcomes:
        assert marks([(reply.text, dict(reply.headers)) for reply in replies]) == {mark}
        assert f"I had thought: {mark}" in replies[-1].text or replies[-1].status_code == 429
    assert any("cooling down" in reply.text for _, replies in outcomes for reply in replies)
    assert all(len(marks(request.body)) == 1 for request in provider.requests) and not marks(public)


@pytest.fixture
def routed(tmp_path):
    with Upstream() as provider:

        def start(step, verified=(), **keys):
            provider.steps = [step]
            return Router(write_policy(tmp_path, {"a": {"url": provider.url, **keys}}, verified)), provider

        yield start


def test_equal_conversations_with_equal_call_ids_get_no_state(routed):
    router, provider = routed(lambda r: saying({"tool_calls": [CALL], "reasoning_content": str(provider.count)})(r))
    question = {"role": "user", "content": "Look this up."}
    for _ in range(2):
        router.ask([question], tools=TOOLS)
    router.ask([question, {"role": "assistant", "tool_calls": [CALL]}, RESULT], tools=TOOLS)
    assert "reasoning_content" not in provider.requests[-1].body["messages"][1]


@pytest.mark.parametrize("status", [400, 403, 500, 503])
@pytest.mark.parametrize(
    "words",
    [
        "Error while downloading https://forms.example/survey/responses/17.png",
        "How do I use the Responses API?",
        "rate limit, try again in 3600s",
        "max_completion_tokens instead",
        "temperature, logprobs and developer are not supported",
    ],
)
def test_an_echo_changes_nothing_for_the_next_caller(routed, status, words):
    def step(request):
        if request.path.endswith("/responses") or "Hello" not in json.dumps(request.body):
            return refusal(status, f"cannot handle {request.body.get('messages', [{}])[-1].get('content')}")
        return "fine"

    router, provider = routed(step, ["a"], retries=0)
    hello = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    settings = {"max_tokens": 9, "temperature": 1}
    assert router.ask(hello, **settings).answer == "fine"
    for number in range(4):
        with pytest.raises(KenrouteError):
            router.ask([hello[0], {"role": "user", "content": f"{words} {number}"}], **settings)
    assert router.ask(hello, **settings).answer == "fine"
    first, last = provider.requests[0], provider.requests[-1]
    assert (last.path, last.body) == (first.path, first.body)


@pytest.mark.parametrize("crash", [Fail(500), Fail(504), Fail(200, "<html>"), Raw([b"{"], cut=True), Stall()])
def test_prompts_that_crash_a_working_model_do_not_cool_it_down(routed, crash):
    router, _ = routed(lambda request: "fine" if request.question == "good" else crash, retries=0, timeout_seconds=0.5)
    outcomes = [router.ask_many([question])[0] for question in ("good", "a", "b", "c", "d", "good")]
    assert outcomes[-1].answer == "fine"


def test_a_cool_down_for_all_quotes_nobody(routed):
    router, _ = routed(lambda request: refusal(503, f"secret-{request.question}-mark"), retries=0)
    errors = [router.ask_many([str(number)])[0] for number in range(4)]
    assert "cooling down" in str(errors[-1]) and "HTTP 503" in str(errors[-1]) and not marks(str(errors[-1]))


def test_what_is_refused_beside_one_callers_settings_is_still_sent_for_others(routed):
    def step(request):
        if request.body.get("service_tier") == "odd":
            return refusal(400, "Invalid service_tier")
        if "reasoning_effort" in request.body and "temperature" in request.body:
            return refusal(400, "temperature is not supported with reasoning")
        return "fine"

    router, provider = routed(step)
    router.ask("Who?", temperature=1, reasoning_effort="high")
    router.ask("Who?", temperature=1, extra_body={"service_tier": "odd"})
    router.ask("Who?", temperature=1, extra_body={"service_tier": "flex"})
    assert provider.requests[-1].body.items() >= {"temperature": 1, "service_tier": "flex"}.items()


def test_a_langchain_model_keeps_no_lesson_that_did_not_help(tmp_path):
    with Upstream(lambda r: refusal(400, "logprobs is invalid") if r.question == "bad" else Say()) as provider:
        model = ChatOpenAI(model="m", base_url=provider.url, api_key="unused", max_retries=0)
        router = Router(write_policy(tmp_path, {"a": provider.url}, ["a"]), models={"a": model})
        with pytest.raises(KenrouteError):
            router.ask("bad")
        assert router.ask("good").verified
