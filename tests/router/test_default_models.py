"""The default policy on another local model, with a model to escalate to, and the caveats on its answers."""

import json
import shutil

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.language_models import FakeListChatModel
from langchain_core.runnables import RunnableLambda

from benchmarks.support.upstream import Upstream
from kenroute import ChatRouter, KenrouteError, Router
from kenroute.default import calibrating, local, observing
from kenroute.default.building import default_policy
from kenroute.default.requests import built_in
from kenroute.errors import InputError
from kenroute.fitting.verifying import verified_threshold
from kenroute.policies.loading import load_policy
from kenroute.policies.schema import Caveat
from tests.support.commands import kenroute

FEW = built_in()[::8]
FACT = "Who wrote Hamlet?"


@pytest.fixture(autouse=True)
def _few_requests(monkeypatch):
    monkeypatch.setattr(local, "built_in", lambda: FEW)
    monkeypatch.setattr(observing, "ANSWER_TOKENS", 4)
    monkeypatch.setattr(observing, "_BATCH", 16)


def test_a_model_calibrates_itself_once_and_resumes_where_it_stopped(tiny):
    seen, notes = [], []

    def stopping(done, total):
        seen.append(done)
        if len(seen) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        default_policy(tiny(), on_progress=stopping)
    policy = default_policy(tiny(), on_note=notes.append, on_progress=stopping)
    assert seen[:5] == [0, 16, 32, 32, 48]
    assert policy.route("fact").never_verified and "too often wrong" in notes[-1]
    assert default_policy(tiny(), on_note=pytest.fail, on_progress=pytest.fail) == policy
    decision = Router(local=tiny()).decide(FACT)
    assert {"factual", "internal_confidence"} <= decision.signals.keys() and not decision.warnings


def test_a_slow_model_stops_at_the_time_limit(tiny, monkeypatch):
    monkeypatch.setattr(local, "MINUTES", 0)
    monkeypatch.setattr(calibrating, "_FEWEST_ANSWERS", 20)
    seen = []
    assert default_policy(tiny(), on_progress=lambda done, total: seen.append(done)).gate.profile.is_file()
    assert seen[-1] + 16 < len(FEW)


def test_what_a_weak_model_cannot_verify_is_escalated_with_the_callers_prompt(tiny):
    with Upstream("Shakespeare") as strong, Router(local=tiny(), escalate_to=f"strong@{strong.url}") as router:
        result = router.ask(FACT, route="large")
        assert "fact" not in [route.name for route in router.policy.routes]
    assert (result.answer, result.action, result.cost.unit) == ("Shakespeare", "escalate", "usd")
    assert strong.requests[0].body == {"model": "strong", "messages": [{"role": "user", "content": FACT}]}


def test_langchain_objects_take_their_places(tiny):
    strong, found = FakeListChatModel(responses=["Shakespeare"]), RunnableLambda(lambda _: [Document("A play.")])
    for keys in ({"escalate_to": strong}, {"models": {"large": strong}}):
        router = ChatRouter(local=tiny(), retriever=found, **keys).router
        assert router.ask(FACT, route="large").answer == "Shakespeare"
        assert router._bench.has_retriever("docs") and router.policy.routes[0].model == "small"


def test_init_writes_a_policy_that_stands_without_the_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prices.json").write_text(json.dumps({"strong": {"input_per_million": 1, "output_per_million": 2}}))
    strong = "strong@http://127.0.0.1:1/v1"
    assert kenroute("init", "--local", tiny(), "--escalate-to", strong, "--prices", "prices.json").code == 0
    assert kenroute("init", "--model", f"hf/{tiny()}", "--model", strong, "--out", "other.yaml").code == 0
    shutil.rmtree(tmp_path / "kenroute-cache")
    policy = Router("policy.yaml").policy
    assert policy.models["large"].price.output_per_million == 2 and policy.routes == load_policy("other.yaml").routes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policy": "cascade", "escalate_to": "gpt-4o"}, "choices for the default policy"),
        ({"escalate_to": "unheard-of"}, "provider of 'unheard-of' is not known"),
        ({"local": "m@http://127.0.0.1:1/v1"}, "a Hugging Face name, a folder or a GGUF file"),
        ({"local": FakeListChatModel(responses=["a"])}, "can be the one to escalate to"),
        ({"retriever": RunnableLambda(list), "docs": "."}, "in one way"),
    ],
)
def test_a_wrong_choice_says_how_to_mend_it(keys, message):
    with pytest.raises(InputError, match=message):
        Router(**keys)


def test_a_missing_gguf_file_is_named(tmp_path):
    with pytest.raises(KenrouteError, match="absent.gguf"):
        Router(local=tmp_path / "absent.gguf")


def test_a_file_of_a_repository_is_told_from_a_path():
    assert local.local_entry("org/repo/q4.gguf") == {"hf": "org/repo", "gguf": "q4.gguf"}
    assert local.local_entry("/models/q4.gguf") == {"gguf": "/models/q4.gguf"}
    assert local.local_entry("hf/org/repo")["hf"] == "org/repo"


def test_a_ready_policy_takes_the_callers_larger_model():
    router = Router("four-actions", models={"large": FakeListChatModel(responses=["Shakespeare"])})
    assert "not verified" in router.ask(FACT, route="strong").warnings[0]


@pytest.mark.parametrize("route", [{}, {"verify": {"glu": {"at_least": -1000}}, "never_verified": True}])
def test_a_caveat_is_in_the_text_and_the_stream_and_not_in_the_next_prompt(tiny, write_policy, route):
    routes, ending = [{"name": "r", "model": "m", **route}], Caveat().endings["unverified"]
    router = Router(write_policy(models={"m": {"hf": tiny()}}, routes=routes, caveat={}, generation={"max_tokens": 5}))
    result = router.ask(FACT)
    assert not result.verified and result.caveat == ending and result.answer.endswith(ending)
    assert "".join(router.stream(FACT)) == result.answer
    later = [router.ask([("user", FACT), ("assistant", said), ("user", "Why?")]) for said in ("Yes", f"Yes{ending}")]
    assert later[0].usage == later[1].usage


def test_verified_needs_nine_in_ten_beyond_luck():
    chances = np.repeat([0.3, 0.85, 0.95], 100)
    correct = np.concatenate([np.arange(100) < right for right in (30, 80, 97)])
    assert verified_threshold(chances, correct) == 0.86
    assert verified_threshold(chances[-100:-95], correct[-100:-95]) is None
    assert verified_threshold(chances[:100], np.ones(100, bool)) is None
