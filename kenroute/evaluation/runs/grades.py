"""Grades the answers of a run that have no grade yet."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kenroute.calls import Call
from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.spending.meter import Meter
from kenroute.errors import InputError, KenrouteError, RemoteError
from kenroute.evaluation.runs.recorder import BATCH, in_threads
from kenroute.evaluation.runs.run import Run, RunRow
from kenroute.grading.final import final_answer, same_answer
from kenroute.grading.judge import comparison_messages, judge_messages, parse_grade, parse_preference
from kenroute.grading.words import GRADERS, MAX_REFERENCE_WORDS, too_long_to_match, ungradable
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Prompt
from kenroute.records import Usage

PAIRWISE = "pairwise"  # the grader whose judge sees the answer beside the reference, in both orders
_VERDICT = Settings(max_tokens=2048, temperature=0.0)  # room for a judge that reasons first
_LOCAL_VERDICT = Settings(max_tokens=16, temperature=0.0)
_MOST_PROSE = 0.2  # of the reference's answers; past this, those that words can grade no longer stand for the rest
Case = list[list[Message]]  # the judge's prompts about one answer


class Grader:
    def __init__(self, run: Run, bench: Any, price: Callable[[str, Usage], float]) -> None:
        self.budget = Budget(per_period=0, period=None)  # until the user has allowed more
        self._run, self._bench, self._price = run, bench, price
        self.failures: dict[str, KenrouteError] = {}  # by grade; these are asked again by the next recording
        self.spent = 0.0
        self._is_prose: dict[str, bool] = {}  # the reference's answer, by row
        self._matched: set[str] = set()  # the grades that this recording made by matching words
        self._compared = self._contradictions = 0
        self._lock = threading.Lock()

    def check(self, rows: Sequence[RunRow]) -> None:
        """Refuse to match words where the reference writes paragraphs."""
        grading = self._run.grading
        if grading.judge or not grading.reference:
            return
        for row in rows:
            if row.key not in self._is_prose and (golds := self._run.golds(row)):
                self._is_prose[row.key] = too_long_to_match(grading.grader, final_answer(golds[0]).said)
        if (count := sum(self._is_prose.values())) > _MOST_PROSE * len(self._is_prose):
            raise InputError(
                f"{count:,} of {len(self._is_prose):,} answers of {grading.reference} have over {MAX_REFERENCE_WORDS} "
                "words, and two right paragraphs seldom match word for word. Name a model as judge with --judge"
            )

    def notes(self) -> list[str]:
        notes = []
        if count := sum(self._is_prose.values()):
            notes.append(f"rows left out, as the reference's answer is too long to match without --judge: {count:,}")
        if self._contradictions:
            notes.append(
                f"the judge preferred whichever answer stood in one place in {self._contradictions:,} of "
                f"{self._compared:,} comparisons. Those count as worse; if they are many, use a stronger judge"
            )
        return notes

    def grade(self, rows: Sequence[RunRow]) -> None:
        run, grading = self._run, self._run.grading
        self.check(rows)
        grades: dict[str, bool] = {}
        cases: dict[str, Case] = {}
        for row in rows:
            for route in run.policy.all_routes:
                if self._is_prose.get(row.key) or self._is_settled(row, route.name):
                    continue
                key, draft, golds = run.grade_key(row, route.name), run.draft(row, route.name), run.golds(row)
                if not (key and draft and golds) or key in self.failures:
                    continue
                if not row.has_text(route.name):
                    continue
                if not grading.reference and ungradable(grading.grader, golds):
                    continue
                found = self._graded(row, draft, golds)
                if not isinstance(found, bool):
                    cases[key] = found
                    continue
                self._matched.add(key)
                if found != run.grades.get(key):
                    grades[key] = found
        run.add_grades(grades)
        if not (judge := grading.judge):
            return
        items = list(cases.items())
        if run.policy.in_process(judge):
            for start in range(0, len(items), BATCH):
                self._judge(judge, dict(items[start : start + BATCH]), _LOCAL_VERDICT)
        else:
            in_threads(
                lambda one: self._judge(judge, one, _VERDICT), [(judge, dict([item])) for item in items], run.policy
            )

    def _is_settled(self, row: RunRow, route: str) -> bool:
        """Matching words is free, so a grade that an earlier recording made that way is made again."""
        run = self._run
        if run.grade(row, route) is None:
            return False
        if run.grading.judge or route == run.grading.reference:
            return True
        key = run.grade_key(row, route)
        return key in self._matched or key not in run.grades

    def _graded(self, row: RunRow, draft: Draft, golds: list[str]) -> bool | Case:
        """The grade, or what the judge must be asked for it."""
        grading = self._run.grading
        reference = self._run.draft(row, grading.reference) if grading.reference else None
        if reference and (reference.tool_calls or draft.tool_calls or not grading.judge):
            finals = [final_answer(one.text, one.tool_calls, row.question) for one in (draft, reference)]
            same = same_answer(finals[0], finals[1], grading.grader)
            if same or grading.grader != PAIRWISE:
                return same
        elif not draft.text.strip():
            return False
        if grading.grader == PAIRWISE:
            ours, theirs = _shown(draft), _shown(reference) if reference else golds[0]
            if ours.strip() == theirs.strip():
                return True
            conversation = [_without_media(message) for message in row.parsed().messages]
            return [comparison_messages(conversation, ours, theirs), comparison_messages(conversation, theirs, ours)]
        if grading.judge:
            return [judge_messages(row.question, draft.text, golds)]
        return GRADERS[grading.grader](draft.text, golds)

    def _judge(self, judge: str, cases: dict[str, Case], settings: Settings) -> None:
        prompts = []
        for messages in (messages for case in cases.values() for messages in case):
            prompt = Prompt(tuple(messages), settings, Call(in_batch=True), defaults=frozenset({"temperature"}))
            meter = Meter(self._bench, judge, self.budget.open(), prompt.call)
            prompts.append(meter.attach(prompt))
        replies, grades = iter(self._bench.backend(judge).generate(prompts)), {}
        cost = 0.0
        for key, case in cases.items():
            said = [next(replies) for _ in case]
            texts = [reply.text for reply in said if not isinstance(reply, KenrouteError)]
            cost += sum(self._price(judge, reply.usage) for reply in said if not isinstance(reply, KenrouteError))
            if len(texts) < len(said):
                self.failures[key] = next(reply for reply in said if isinstance(reply, KenrouteError))
            elif (grade := self._preferred(texts) if len(texts) == 2 else parse_grade(texts[0])) is None:
                self.failures[key] = RemoteError(f"it gave no verdict ({texts[0][:60]!r}); try a stronger judge")
            else:
                grades[key] = grade
        with self._lock:
            self.spent += cost
        self._run.add_grades(grades, cost)

    def _preferred(self, texts: list[str]) -> bool | None:
        """An answer passes if it loses in neither order, so a judge that favours one place passes nothing."""
        as_first, as_second = map(parse_preference, texts)
        if as_first is None or as_second is None:
            return None
        with self._lock:
            self._compared += 1
            self._contradictions += as_first == as_second != "tie"
        return as_first != "B" and as_second != "A"


def _shown(draft: Draft) -> str:
    calls = [f"Tool call: {json.dumps(call.name)} with {call.arguments}" for call in draft.tool_calls]
    return "\n".join([draft.text, *calls]).strip()


def _without_media(message: Message) -> dict[str, Any]:
    shown: dict[str, Any] = {"role": message.role, "content": message.text + " [attachment]" * len(message.media)}
    if message.tool_calls:
        shown["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    return shown
