"""Sampling, the rule for taking a policy, and the folder."""

import json
import shutil
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.support.upstream import Say, Upstream
from kenroute import Router
from kenroute.learning import lessons as lessons_module
from kenroute.learning.board import Board
from kenroute.learning.books import Books
from kenroute.learning.course import checked_course, of_models
from kenroute.learning.evidence import evidence_of
from kenroute.learning.learner import Learner
from kenroute.learning.lessons import Lessons
from kenroute.learning.school import School
from kenroute.learning.scribe import Scribe
from kenroute.learning.statement import statement_of
from kenroute.models.prices import Price
from kenroute.router.operations.requests import Observer
from kenroute.telling import unheard
from tests.learning.world import PRICES
from tests.serving.harness import until

SAMPLE = Path(__file__).parents[1] / "formats" / "learning-v1"
NO_TARGET = json.loads((SAMPLE.parent / "learning-v1.json").read_text())["target"]


def course_at(url="http://127.0.0.1:9/v1", baseline="strong", model="cheap"):
    prices = {name: Price(**price) for name, price in PRICES.items()}
    return checked_course(
        of_models(baseline, [model], "strong", url, None, prices, unheard), 5, NO_TARGET, is_pool=True
    )


def test_conversations_are_sampled_whole_and_feedback_brings_a_request_that_was_not(tmp_path):
    board, by_conversation = Board(), defaultdict(list)
    board.publish(None, 0.5)
    with Upstream("Yes") as provider:
        scribe = Scribe(course := course_at(provider.url), board)
        with Router(course.serving(None, tmp_path), _observers=[scribe]) as router:
            for number in range(40):
                messages = []
                for turn in range(3):
                    messages += [("user", f"Question {turn} of {number}")]
                    messages += [("assistant", router.ask(messages).answer)]
            lines = []
            until(lambda: lines.extend(board.receive(0)) or len(lines) == 120)
            unsampled = next(line for line in lines if "share" not in line)
            router.feedback(unsampled["id"], 0)
        scribe.close()
    for line in lines:
        by_conversation[line["conversation_id"]].append((line["turn"], line.get("share"), "messages" in line))
    kinds = {tuple(turns) for turns in by_conversation.values()}
    assert kinds == {tuple((turn, share, bool(share)) for turn in (1, 2, 3)) for share in (0.5, None)}
    [feedback] = board.receive(0)
    assert feedback["request"]["messages"] and "share" not in feedback["request"]


def found(gain=(0, -0.01, 0.01), count=1000, application=(0, -0.01, 0.01), target=(), folds=None):
    def pick(values):
        interval = dict(zip(("value", "low", "high"), values, strict=True))
        return {"gain": interval, "cost_share": {"value": 0.4, "low": 0.3, "high": 0.5}}

    picks = {"target": pick(gain), "match": pick(folds or gain)}
    others = {"usual_loss": 0.0, "target": dict(target), "applications": {"chat": pick(application)}}
    return {"picks": picks, "changes": {"conversations": count}, **others}


@pytest.mark.parametrize(
    ("tuned", "max_loss", "holds"),
    [
        (found(), None, True),
        (found((-0.02, -0.025, -0.015)), None, False),
        (found((-0.02, -0.025, -0.015)), 2, True),
        (found((0, -0.05, 0.05)), None, False),
        (found((0, 0, 0), count=60), None, False),
        (found(folds=(-0.02, -0.03, -0.01)), None, False),
        (found(application=(-0.1, -0.15, -0.05)), None, False),
        (found((-0.06, -0.07, -0.05), target={"max_cost": 0.1}), None, True),
    ],
)
def test_a_policy_is_taken_only_if_it_held(tuned, max_loss, holds):
    assert evidence_of(tuned, max_loss).holds is holds


def test_the_rows_are_bounded_and_tuning_waits_for_enough_new_ones(tmp_path, monkeypatch):
    with closing(Books()) as books:
        lessons, due = Lessons(tmp_path, books), []
        monkeypatch.setattr(lessons_module, "MOST_BYTES", 200_000)
        for number in range(1, 3000):
            lessons.add({"id": str(number), "share": 1, "turn": 1, "reply": "x" * 200}, "strong")
            if lessons.is_due:
                due.append(number)
                lessons.tuned(lessons.progress.conversations, is_unfinished=False)
        assert due == [150, 225, 338, 507, 761] and lessons.is_full and not lessons.wants_more
        assert (lessons.folder / "rows.jsonl").stat().st_size < 201_000
        lessons.start_again()
        lessons.remove_earlier()
        assert [path.name for path in tmp_path.iterdir()] == ["lessons-2"] and lessons.wants_more


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "state")


def test_a_folder_of_version_1_opens_whole(stored):
    expected = json.loads((SAMPLE.parent / "learning-v1.json").read_text())["report"]
    assert expected.items() <= statement_of(stored, unheard).items() and expected["requests"] > 150
    school = School(course_at(), stored, None, Observer(), unheard)
    assert school.policy().routes[0].model == "cheap"
    school.close(0)


@pytest.mark.parametrize(
    "course",
    [lambda: course_at(baseline="cheap", model="strong"), lambda: replace(course_at(), target={"max_loss": 1})],
)
def test_another_baseline_or_target_starts_on_the_baseline(stored, course):
    school = School(course(), stored, None, Observer(), unheard)
    assert [route.name for route in school.policy().routes] == [course().baseline]
    school.close(0)


def test_the_watch_asks_with_the_callers_tools_and_feedback_never_moves_it(stored):
    tools = [{"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}}]
    board, call = Board(), Say(None, tool_calls=[("pay", {"euros": 5})])
    with Upstream(call) as provider:
        course = course_at(provider.url)
        learner, scribe = Learner(course, stored, board, None, Observer(), unheard), Scribe(course, board)
        before = statement_of(stored, unheard)["quality"]["compared"]
        with Router(course.serving(board.notice().learnt, stored), _observers=[scribe]) as router:
            result = router.ask("Pay the bill", tools=tools)
            for _ in range(500):
                router.feedback(result.request_id, 0)
        scribe.close()
        while learner.step(0):
            pass
        learner.close(10)
    assert [(r.body["model"], r.body["tools"]) for r in provider.requests] == [("cheap", tools), ("strong", tools)]
    after = statement_of(stored, unheard)
    assert board.notice().learnt and (after["quality"]["compared"], after["quality"]["worse"]) == (before + 1, 0)
    assert (stored / "lessons-1/rows.jsonl").read_text().count(result.request_id) > 500
