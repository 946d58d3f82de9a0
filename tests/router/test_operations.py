"""The decision log, shadow mode, audits and the drift warning."""

import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from benchmarks.support.upstream import Fail, Say, Stall, Upstream
from kenroute import InputError, KenrouteError, Router, register_signal
from kenroute.evaluation import tune
from kenroute.evaluation.recording import record
from kenroute.evaluation.sources.questions.rows import read_rows
from kenroute.messages.queries import parse_query
from kenroute.policies.certificate import Certificate
from kenroute.policies.loading import load_policy
from kenroute.policies.operations import Drift
from kenroute.router.operations import background
from kenroute.router.operations.drift import DriftWatch
from kenroute.serving.metrics import Metrics
from kenroute.signals.profile import CostHead, LinearHead, Profile
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Key
from tests.support.tiers import write_policy

SAMPLE = Path(__file__).parents[1] / "formats" / "decision-log-v1.jsonl"
TEXT = {"log": "log.jsonl", "log_text": True}


def small_model(request):
    return {"easy": "Bram Stoker", "wrong": "Mary Shelley"}.get(request.question) or Say("no idea", logprob=-3)


@pytest.fixture
def small():
    with Upstream(small_model) as tier:
        yield tier


@pytest.fixture
def large():
    with Upstream("It was Bram Stoker.") as tier:
        yield tier


@pytest.fixture
def policy(tmp_path, small, large):
    def write(operations, verified=("small",), **keys):
        tiers = {"small": {"url": small.url, "retries": 0}, "large": {"url": large.url, "retries": 0}}
        return write_policy(tmp_path, tiers, verified, operations=operations, **keys)

    return write


@pytest.fixture
def lines(tmp_path):
    def read():
        logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
        assert len({line["id"] for line in logged}) == len(logged)
        return {line["messages"][-1]["content"] if "messages" in line else line["id"]: line for line in logged}

    return read


def test_the_log_holds_no_text_unless_asked(tmp_path, policy, small, large, lines):
    small.steps, large.steps = (
        [lambda r: Fail(400, {"error": f"cannot read {r.question}"})],
        ["secret reply", Fail(500)],
    )
    with Router(policy({"log": "log.jsonl"})) as router:
        result, decision = router.ask("secret question"), router.decide("secret question")
        with pytest.raises(KenrouteError, match="secret"):
            router.ask("secret question")
    assert "secret" not in (tmp_path / "log.jsonl").read_text()
    assert (tmp_path / "log.jsonl").stat().st_mode & 0o077 == 0
    asked, decided, failed = lines().values()
    assert (asked["id"], asked["policy_hash"], asked["action"]) == (result.request_id, result.policy_hash, "escalate")
    assert asked["cost"]["total"] == result.cost.total and asked["steps"][0]["outcome"] == "failed"
    assert (decided["id"], decided["kind"]) == (decision.request_id, "decide")
    assert failed["error"] == {"type": "StatusError", "retryable": True}


def test_record_reads_the_log_and_does_not_pay_again(tmp_path, policy, small, large):
    path = policy(TEXT)
    with Router(path) as router:
        router.ask_many(["easy", "wrong", "hard", [("system", "Be brief."), ("user", "half \ud83d\u2028 hard")]])
    rows = read_rows(tmp_path / "log.jsonl")
    assert [list(row.outcomes) for row in rows] == [[], [], ["large"], ["large"]] and not any(r.answers for r in rows)
    assert (small.count, large.count) == (4, 2)
    summary = record(tmp_path / "log.jsonl", out=tmp_path / "run", policy=path, reference=True, budget=100)
    assert (small.count, large.count) == (8, 4)  # the small route is asked again, for its signals
    assert summary["routes"]["small"]["agreement"] == 0.25 and summary["routes"]["large"]["mean_cost"] == 0.02


@pytest.mark.parametrize(
    ("verified", "reply", "settings"),
    [
        (("small", "large"), "Stoker", {}),
        (("small",), Say("Sto", finish="length"), {}),
    ],
)
def test_answers_that_a_recording_could_not_use_are_not_outcomes(policy, large, lines, verified, reply, settings):
    large.steps = [reply]
    with Router(policy(TEXT, verified)) as router:
        router.ask("hard", **settings)
    assert lines()["hard"]["route"] == "large" and "outcomes" not in lines()["hard"]


def test_the_version_1_sample():
    rows = read_rows(SAMPLE)
    assert [(row.query[-1]["content"], row.error, row.answers) for row in rows] == [
        ("Which river runs through Veldmark?", None, ()),
        ("Who founded Veldmark?", None, ()),
    ]
    assert [(row.outcomes["large"].answer, row.outcomes["large"].cost) for row in rows] == [
        ("The Orrin.", 0.02),
        ("Its first millers.", 0.02),
    ]


def test_the_log_survives_rotation_a_cut_line_and_failure(tmp_path, policy, lines):
    log = tmp_path / "log.jsonl"
    with Router(policy(TEXT)) as router:
        log.unlink()
        log.mkdir()
        assert "losing lines" in router.ask("easy").warnings[-1]
        log.rmdir()
        log.write_text('{"cut": ')
        assert router.ask("easy").warnings == ()
    assert json.loads(log.read_text().splitlines()[1])["reply"] == "Bram Stoker"


@pytest.mark.parametrize(
    ("operations", "complaint"),
    [
        ({"log": "policy.yaml/log.jsonl"}, "operations.log"),
        ({"log_text": True}, "needs `log`"),
        ({"shadow": "large"}, "needs `log`"),
        ({**TEXT, "shadow": "larg"}, "did you mean 'large'"),
        ({"audit": {"share": 0.1, "route": "larg"}}, "did you mean 'large'"),
        ({"audit": {"share": 5}}, "operations.audit.share"),
        ({"audit": {"shar": 0.1}}, "did you mean 'share'"),
        ({**TEXT, "shadow": "large", "audit": {"share": 0.1}}, "remove `audit`"),
    ],
)
def test_mistakes_are_refused_at_load(policy, operations, complaint):
    with pytest.raises(InputError, match=complaint):
        Router(policy(operations))


def test_shadow_mode_serves_the_large_model_once_and_logs_the_rest(policy, large, lines):
    path = policy({**TEXT, "shadow": "large"}, ("small", "large"))
    with Router(path) as router:
        results = router.ask_many(["easy", "wrong", "hard"])
        assert router.decide("decided").route == "small"
    assert {(r.answer, r.action, r.policy_hash) for r in results} == {
        ("It was Bram Stoker.", "escalate", load_policy(path).hash)
    }
    assert large.count == 3 and "shadow mode" in results[0].warnings[0]
    would = [lines()[question]["shadow"] for question in ("easy", "wrong", "hard")]
    assert [(w["route"], w["agrees"], w["cost"]["total"]) for w in would] == [
        ("small", True, 0.02),
        ("small", False, 0.02),
        ("large", None, 0.04),
    ]


def test_shadow_mode_neither_delays_nor_fails_the_caller(policy, small, lines):
    go = threading.Event()
    small.steps = [Say("draft", hold=go)]
    with Router(policy({**TEXT, "shadow": "large"})) as router:
        assert list(router.stream("easy")) == ["It", " was", " Bram", " Stoker."] and not lines()
        go.set()
    assert lines()["easy"]["shadow"]["reply"] == "draft"

    small.steps = [Fail(500)]
    with Router(policy({**TEXT, "shadow": "large"})) as router:
        assert router.ask("hard").answer == "It was Bram Stoker."
    assert lines()["hard"]["shadow"]["steps"][0]["outcome"] == "failed"


def test_a_logged_request_is_read_back_with_its_tools_and_format(policy, tmp_path):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    settings = {"tools": tools, "tool_choice": "auto", "response_format": {"type": "json_object"}}
    with Router(policy(TEXT)) as router:
        router.ask("hard", **settings, extra_body={"api_key": "hunter2"})
    (row,) = read_rows(tmp_path / "log.jsonl")
    assert row.settings == settings and "hunter2" not in (tmp_path / "log.jsonl").read_text()


def test_shadow_mode_stays_within_the_requests_cap(policy, small, large):
    large.steps = [Say("It was Bram Stoker.", usage=(10, 495))]
    with Router(policy(TEXT | {"shadow": "large"}, limits={"max_cost_per_request": 1.05})) as router:
        assert router.ask("easy", max_tokens=400).cost.total == pytest.approx(1)
    assert small.count == 0


def test_an_audit_reports_disagreement_off_the_critical_path(policy, large, lines):
    go = threading.Event()
    large.steps = ["Stoker", Say("It was Bram Stoker.", hold=go)]
    with Router(policy({**TEXT, "audit": {"share": 1}})) as router:
        results = [router.ask(question) for question in ("hard", "easy", "wrong")]
        go.set()
    assert [r.answer for r in results] == ["Stoker", "Bram Stoker", "Mary Shelley"] and large.count == 3
    assert [lines()[q].get("audit", {}).get("agrees") for q in ("hard", "easy", "wrong")] == [None, True, False]
    outcome = {"answer": "It was Bram Stoker.", "cost": 0.02, "model": "large-model"}
    assert lines()["wrong"]["outcomes"] == {"large": outcome | {"input_tokens": 10, "output_tokens": 5}}


def test_a_judge_settles_the_answers_that_differ(policy, small, large, lines):
    def strong(request):
        if "You compare two answers" not in request.body["messages"][0]["content"]:
            return "An essay on the count."
        case = json.JSONDecoder().raw_decode(request.question)[0]
        winner = {"good": "Better.", "bad": "An essay on the count."}.get(case["conversation"][-1]["content"])
        return next((side for side in "AB" if case[side] == winner), "tie")

    large.steps, small.steps = (
        [strong],
        [lambda request: {"same": "An essay on the count.", "good": "Better."}.get(request.question, "Another essay.")],
    )
    with Router(policy({**TEXT, "audit": {"share": 1}, "judge": "large"})) as router:
        for question in ("same", "good", "bad", "even"):
            router.ask(question)
    assert {question: line["audit"]["gain"] for question, line in lines().items()} == {
        "same": 0,
        "good": 1,
        "bad": -1,
        "even": 0,
    }
    assert large.count == 4 + 3 and lines()["bad"]["audit"]["spent"] == pytest.approx(0.04)


def test_tune_reads_the_log_and_its_feedback(tmp_path, policy, small, large):
    small.steps, large.steps = [lambda request: request.question], [lambda request: request.question]
    path = policy(TEXT)
    with Router(path) as router:
        ids = [router.ask(str(number)).request_id for number in range(60)]

        def agreement(name):
            found = tune(tmp_path / "log.jsonl", out=tmp_path / name, policy=path, baseline="large", budget=10)
            return found["always"]["small"]["agreement"]["value"]

        assert agreement("before") == 1
        for request_id in ids[:30]:
            router.feedback(request_id, 1)
            router.feedback(f"chatcmpl-{request_id}", score=0.0)  # the later one counts
        assert agreement("after") == 0.5


@pytest.mark.parametrize(
    ("request_id", "score"), [("7", 1), ("a" * 32, 5), ("a" * 32, "good"), ("a" * 32, float("nan"))]
)
def test_bad_feedback_is_refused(policy, request_id, score):
    with Router(policy(TEXT)) as router, pytest.raises(InputError, match="give a"):
        router.feedback(request_id, score)


def test_feedback_that_would_be_lost_is_refused(policy):
    with Router(policy({})) as router, pytest.raises(InputError, match="operations.log"):
        router.feedback(router.ask("easy").request_id, 1)


def test_an_audit_takes_its_share(policy, large, monkeypatch):
    draws = itertools.cycle(np.arange(20) / 20)
    monkeypatch.setattr("random.Random.random", lambda _: next(draws))
    with Router(policy({"audit": {"share": 0.25}})) as router:
        router.ask_many(["easy"] * 120)
    assert large.count == 30


@pytest.mark.parametrize("limits", [{"max_cost_per_request": 0.25}, {"max_cost_per_period": 0.25, "ledger": "s.json"}])
def test_an_audit_stays_inside_the_spend_caps(policy, small, large, lines, limits):
    small.steps = [Say(usage=(10, 50))]
    with Router(policy({**TEXT, "audit": {"share": 1}}, limits=limits, generation={"max_tokens": 50})) as router:
        assert router.ask("easy").route == "small"
    assert large.count == 0 and lines()["easy"]["audit"]["error"]["type"] == "BudgetError"


def test_audits_are_bounded_and_every_request_gets_its_line(policy, large, lines, monkeypatch):
    monkeypatch.setattr(background, "RUNNING", 1)
    monkeypatch.setattr(background, "PENDING", 3)
    large.steps = [Stall()]
    router = Router(policy({"log": "log.jsonl", "audit": {"share": 1}}))
    router.ask_many(["easy"] * 5)
    assert large.arrived.wait(30)
    router.close(0)
    assert sorted(line["audit"]["error"]["type"] for line in lines().values()) == ["Cancelled"] * 3 + ["Dropped"] * 2
    assert large.dropped.wait(30) and large.count == 1


def test_a_program_that_never_closes_its_router_exits_and_logs(policy, large, lines):
    large.steps = [Stall()]
    code = "import sys, kenroute; kenroute.Router(sys.argv[1]).ask('easy')"
    subprocess.run([sys.executable, "-c", code, policy({**TEXT, "audit": {"share": 1}})], check=True, timeout=50)
    assert lines()["easy"]["audit"]["error"]["type"] == "Cancelled"


class Uniform:
    """A profile whose signal was uniform when fitted."""

    def __init__(self):
        self.quantiles = {Key("confidence"): np.linspace(0, 1, 101)}

    def inputs(self, key):
        return (Key("p_yes"),)


def warns(values, reached=lambda value: True, window=200):
    watch = DriftWatch(Uniform(), Drift(window=window), lambda *_: None)
    for value in values:
        watch.see(parse_query("Who?"), {Key("confidence"): value} if reached(value) else {})
        yield bool(watch.warnings)


def test_drift_is_told_from_noise_and_from_selection():
    steady = np.random.default_rng(0).uniform(size=4000)
    assert not any(warns(steady)) and not any(warns(steady[:400], window=20))
    assert not any(warns(steady, lambda value: value > 0.6))  # an earlier condition kept the others away
    seen = list(warns([*steady[:200] * 0.6, *steady[200:400]]))
    assert seen == [False] * 199 + [True] * 200 + [False]


def test_drift_behind_advantage_reaches_results_and_metrics(tmp_path, tiny, monkeypatch, caplog):
    monkeypatch.setitem(REGISTRY, "number", None)  # so that it is removed afterwards
    register_signal("number", lambda query: float(query.text), needs="query")
    key, one = Key("route_confidence", "small"), np.ones(1)
    head = LinearHead((Key("number"),), (1,), (None,), 0.0, np.zeros(0, np.int64), 0 * one, one, one)
    fitted = np.linspace(-2, 2, 20)
    quantiles = {key: head.predict(fitted[:, None])}
    cost = Key("expected_cost", "small")
    profile = Profile({key: head, cost: CostHead(1.0, 0.0)}, {key: "small", cost: "small"}, quantiles=quantiles)
    profile.save(tmp_path / "p.profile")
    path = write_policy(
        tmp_path,
        {},
        models={"small": {"hf": tiny()}},
        generation={"max_tokens": 1},
        gate={"profile": "p.profile"},
        routes=[{"name": "small", "model": "small", "when": {"advantage": {"at_least": 0}}}],
        operations={"drift": {"window": 20}},
    )
    claim = Certificate(max_error=0.1, delta=0.1, grader="contains", rows=50, answered=40, wrong=0)
    seal = claim.seal_for(load_policy(path).hash, profile.fingerprint)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"certificate": claim.model_dump() | {"seal": seal}}))
    metrics = Metrics()
    router = Router(path, _observers=[metrics])

    def last(numbers):
        return router.ask_many([str(number) for number in numbers])[-1]

    steady, drifted = last(fitted), last([-3] * 20)
    assert "drifted" not in str(steady.warnings) and steady.certificate
    assert "route_confidence@small has drifted" in drifted.warnings[-1] and drifted.certificate is None
    assert caplog.text.count("has drifted") == 1
    text = metrics.text(router, 0).decode()
    assert 'kenroute_drifted{route="small",signal="route_confidence"} 1.0' in text
    assert 'kenroute_confidence_count{route="small",signal="route_confidence"} 40.0' in text
