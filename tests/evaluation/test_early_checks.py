"""A route under `verify_after`, from recording to the policy that a sweep writes."""

import json

import pytest

from benchmarks.support.upstream import DONE, Raw, Say, Upstream, event
from kenroute import Router
from kenroute.evaluation import record, sweep
from kenroute.evaluation.runs.run import Run
from kenroute.policies.loading import load_policy
from kenroute.signals.signal import Key
from tests.support.tiers import PRICE, SURE

QUESTIONS = [f"Question {number}?" for number in range(60)]


def drafter(doubt_from):
    """Every other answer is wrong, and shows it in its log-probabilities from this token on."""

    def reply(request):
        number = QUESTIONS.index(request.body["messages"][-1]["content"])
        words = ["wrong" if number % 2 else "right", *[" word"] * 39]
        pieces = []
        for place, word in enumerate(words):
            logprob = -3.0 if number % 2 and place >= doubt_from else -0.1 - (number // 2) / 1000
            pieces.append(event({"content": word}, logprobs={"content": [{"token": word, "logprob": logprob}]}))
        return Raw([*pieces, event(finish="stop", usage={"prompt_tokens": 10, "completion_tokens": 40}), DONE])

    return Upstream(reply)


@pytest.mark.parametrize(("doubt_from", "chosen"), [(0, "small"), (8, "small+whole")])
def test_the_sweep_checks_early_only_where_the_start_tells(write_policy, tmp_path, doubt_from, chosen):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"question": question, "answer": "right"}) + "\n" for question in QUESTIONS))
    with drafter(doubt_from) as small, Upstream(Say("right", usage=(10, 400))) as large:
        models = {n: {"url": s.url, "name": n, "price": PRICE} for n, s in (("small", small), ("large", large))}
        first = {"name": "small", "model": "small", "verify": SURE, "verify_after": 8}
        policy = write_policy(version=2, models=models, routes=[first, {"name": "large", "model": "large"}])
        summary = record(rows, policy=policy, out=tmp_path / "run", budget=100)
        assert small.count == len(QUESTIONS) and summary["spent"] == pytest.approx(60 * (0.09 + 0.81))
        assert summary["routes"]["small+whole"] == pytest.approx(summary["routes"]["small"])

        found = sweep(tmp_path / "run", out=tmp_path / "out", min_accuracy=0.95)
        written = load_policy(tmp_path / "out" / "policy.yaml")
        assert [route.name for route in written.routes] == [chosen, "large"]
        with Router(tmp_path / "out" / "policy.yaml") as router:
            results = router.ask_many(QUESTIONS)
    assert sum(result.answer.startswith("right") for result in results) >= 57
    served = sum(result.cost.total for result in results) / len(results)
    assert served == pytest.approx(found["picks"]["target"]["cost"]["value"], rel=0.06)


def test_a_local_twin_holds_the_whole_answers_signals(tiny, write_policy, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Who?", "answer": "Stoker"}))
    route = {"name": "m", "model": "m", "verify": {"glu": {"at_least": -99}}}
    keys = {"models": {"m": {"hf": tiny()}}, "generation": {"max_tokens": 16}}
    early, whole = write_policy(**keys, routes=[route | {"verify_after": 4}]), write_policy(**keys, routes=[route])
    record(rows, policy=early, out=tmp_path / "run")
    run = Run.open(tmp_path / "run")
    for name, policy in (("m", early), ("m+whole", whole)):
        live = Router(policy).ask("Who?")
        assert run.reading(run.rows[0], Key("glu", name)).value == pytest.approx(live.signals["glu"], abs=1e-4)
        assert sum(run.draft(run.rows[0], name).work.values()) == pytest.approx(live.cost.total)
