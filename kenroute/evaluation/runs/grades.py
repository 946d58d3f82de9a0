"""Grades the answers of a run that have no grade yet."""

import json
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from kenroute.cascades.needs import Draft
from kenroute.cascades.spending.meter import Meter
from kenroute.concurrency import blocking, gathered, in_thread
from kenroute.errors import InputError, KenrouteError, RemoteError
from kenroute.evaluation.runs.recorder import Errand, Recorder
from kenroute.evaluation.runs.run import RunRow
from kenroute.grading.final import final_answer, same_answer
from kenroute.grading.judge import comparison_messages, judge_messages, parse_grade, parse_preference
from kenroute.grading.words import GRADERS, MAX_REFERENCE_WORDS, too_long_to_match, ungradable
from kenroute.messages.queries import Message, Query, Settings
from kenroute.models.backend import Prompt
from kenroute.records import Json

PAIRWISE = "pairwise"  # the grader whose judge sees the answer beside the reference, in both orders
_VERDICT = Settings(max_tokens=2048, temperature=0.0)  # room for a judge that reasons first
_LOCAL_VERDICT = Settings(max_tokens=16, temperature=0.0)
_MOST_PROSE = 0.2  # of the reference's answers; past this, those that words can grade no longer stand for the rest
Prompts = list[list[Message]]  # the judge's prompts about one answer


class Grader:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._run = recorder, recorder.run
        self._failed: set[str] = set()  # grades, which the next recording asks for again
        self._is_prose: dict[str, bool] = {}  # the reference's answer, by row
        self._matched: set[str] = set()  # the grades that this recording made by matching words
        self._compared = self._contradictions = 0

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
        asked: dict[str, Prompts] = {}
        for row in rows:
            for route in run.policy.all_routes:
                if self._is_prose.get(row.key) or self._is_settled(row, route.name):
                    continue
                key, draft, golds = run.grade_key(row, route.name), run.draft(row, route.name), run.golds(row)
                if not (key and draft and golds) or key in self._failed or not row.has_text(route.name):
                    continue
                if not grading.reference and ungradable(grading.grader, golds):
                    continue
                found = self._graded(row, draft, golds)
                if not isinstance(found, bool):
                    asked[key] = found
                    continue
                self._matched.add(key)
                if found != run.grades.get(key):
                    grades[key] = found
        run.add_grades(grades)
        if grading.judge and asked:
            errands = deque[Errand](partial(self._judge, grading.judge, key, one) for key, one in asked.items())
            blocking(self._recorder.in_turn({grading.judge: errands}))

    def _is_settled(self, row: RunRow, route: str) -> bool:
        """Matching words is free, so a grade that an earlier recording made that way is made again."""
        run = self._run
        if run.grade(row, route) is None:
            return False
        if run.grading.judge or route == run.grading.reference:
            return True
        key = run.grade_key(row, route)
        return key in self._matched or key not in run.grades

    def _graded(self, row: RunRow, draft: Draft, golds: list[str]) -> bool | Prompts:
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

    async def _judge(self, judge: str, key: str, prompts: Prompts) -> None:
        recorder, policy = self._recorder, self._run.policy
        settings = _LOCAL_VERDICT if policy.in_process(judge) else _VERDICT

        async def ask(messages: list[Message]) -> str | KenrouteError:
            ticket = recorder.ticket(Query(tuple(messages)), {})
            prompt = Prompt(ticket.query.messages, settings, ticket.call, defaults=frozenset({"temperature"}))
            try:
                return (await Meter(ticket, judge).ask(prompt)).text
            except KenrouteError as error:
                return error
            finally:
                costs.append(ticket.account.total)
                await ticket.account.written()

        costs: list[float] = []
        grade = self._verdict(await gathered(map(ask, prompts)))
        recorder.spent += sum(costs)
        if recorder.lasts("the judge", grade):
            await in_thread(self._run.add_grades, {key: grade}, sum(costs))
        else:
            self._failed.add(key)

    def _verdict(self, said: Sequence[Any]) -> bool | KenrouteError:
        for reply in said:
            if isinstance(reply, KenrouteError):
                return reply
        grade = self._preferred(said) if len(said) == 2 else parse_grade(said[0])
        if grade is None:
            return RemoteError(f"it gave no verdict ({said[0][:60]!r}); try a stronger judge")
        return grade

    def _preferred(self, texts: Sequence[str]) -> bool | None:
        """An answer passes if it loses in neither order, so a judge that favours one place passes nothing."""
        as_first, as_second = map(parse_preference, texts)
        if as_first is None or as_second is None:
            return None
        self._compared += 1
        self._contradictions += as_first == as_second != "tie"
        return as_first != "B" and as_second != "A"


def _shown(draft: Draft) -> str:
    calls = [f"Tool call: {json.dumps(call.name)} with {call.arguments}" for call in draft.tool_calls]
    return "\n".join([draft.text, *calls]).strip()


def _without_media(message: Message) -> Json:
    shown: Json = {"role": message.role, "content": message.text + " [attachment]" * len(message.media)}
    if message.tool_calls:
        shown["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    return shown
