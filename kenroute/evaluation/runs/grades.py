"""Grades the answers of a run that have no grade yet."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kenroute.cascades.judging import shown, verdict_of
from kenroute.cascades.needs import Draft
from kenroute.concurrency import blocking, gathered, in_thread
from kenroute.errors import InputError, KenrouteError, RemoteError
from kenroute.evaluation.runs.recorder import Recorder
from kenroute.evaluation.runs.run import RunRow, conversations_of
from kenroute.grading.final import Final, final_answer, is_right, needs_a_judge, same_answer
from kenroute.grading.judge import (
    both_orders,
    judge_messages,
    parse_gain,
    parse_grade,
)
from kenroute.grading.words import MAX_REFERENCE_WORDS, ungradable
from kenroute.messages.queries import Message, Query

PAIRWISE = "pairwise"  # the grader whose judge sees the answer beside the reference
_MOST_PROSE = 0.2  # of the reference's answers; past this, those that words can grade no longer stand for the rest
_TRIAL = 24  # comparisons in both orders, which show whether the judge merely favours one place


@dataclass
class _Case:
    """One distinct answer for the judge, and the grades that follow from its verdict."""

    final: Final
    golds: list[str]
    prompts: list[list[Message]]  # of a comparison: with the answer as A, and as B
    keys: list[str]

    def covers(self, key: str, final: Final, golds: list[str]) -> bool:
        return key in self.keys or (golds == self.golds and same_answer(final, self.final))


class Grader:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._run = recorder, recorder.run
        self._failed: set[str] = set()  # grades, which the next recording asks for again
        self._is_prose: dict[str, bool] = {}  # the reference's answer, by row
        self._matched: set[str] = set()  # the grades that this recording made by matching words
        self._doubled = self._compared = self._contradictions = 0  # comparisons in both orders: begun, ended

    def check(self, rows: Sequence[RunRow]) -> None:
        """Refuse to match words where the reference writes paragraphs."""
        grading = self._run.grading
        if grading.judge or not grading.reference:
            return
        for row in rows:
            if row.key not in self._is_prose and (final := self._run.final(row, grading.reference)):
                self._is_prose[row.key] = needs_a_judge(final, grading.grader)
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
                f"{self._compared:,} comparisons in both orders. Those count as worse; "
                "if they are many, use a stronger judge"
            )
        return notes

    def grade(self, rows: Sequence[RunRow]) -> None:
        run, grading = self._run, self._run.grading
        self.check(rows)
        grades: dict[str, bool] = {}
        wins: list[str] = []
        cases: dict[str, list[_Case]] = defaultdict(list)  # by query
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
                if isinstance(found, bool):
                    self._matched.add(key)
                    if found != run.grades.get(key):
                        grades[key] = found
                    continue
                final, asked = final_answer(draft.text, draft.tool_calls, row.question), cases[row.query]
                if earlier := self._judged_alike(row, final):
                    grades[key] = run.grades[earlier]
                    wins += [key] if earlier in run.wins else []
                elif case := next((one for one in asked if one.covers(key, final, golds)), None):
                    case.keys.append(key)
                else:
                    asked.append(_Case(final, golds, found, [key]))
        run.add_grades(grades, wins=wins)
        if grading.judge and cases:
            # A conversation's cases go in order, since the judge has a cache too.
            turns = ([case for row in one for case in cases.pop(row.query, ())] for one in conversations_of(rows))
            errands = [[partial(self._judge, grading.judge, case) for case in own] for own in turns]
            blocking(self._recorder.in_turn({grading.judge: errands}))

    def _judged_alike(self, row: RunRow, final: Final) -> str | None:
        """The grade of another route that gave this row the same final answer."""
        run = self._run
        for route in run.policy.all_routes:
            key = run.grade_key(row, route.name)
            if key in run.grades and (other := run.final(row, route.name)) and same_answer(final, other):
                return key
        return None

    def _is_settled(self, row: RunRow, route: str) -> bool:
        """Matching words is free, so a grade that an earlier recording made that way is made again."""
        run = self._run
        if run.grade(row, route) is None:
            return False
        if run.grading.judge or route == run.grading.reference:
            return True
        key = run.grade_key(row, route)
        return key in self._matched or key not in run.grades

    def _graded(self, row: RunRow, draft: Draft, golds: list[str]) -> bool | list[list[Message]]:
        """The grade, or what the judge must be asked for it."""
        grading = self._run.grading
        reference = self._run.draft(row, grading.reference) if grading.reference else None
        if reference:
            ours, theirs = (final_answer(one.text, one.tool_calls, row.question) for one in (draft, reference))
            if not grading.judge:
                return same_answer(ours, theirs, grading.grader)
            if (is_same := same_answer(ours, theirs)) or (
                grading.grader != PAIRWISE and "call" in (ours.kind, theirs.kind)
            ):
                return is_same
            if draft.fault and not reference.fault and not draft.is_only_cut:
                return False
        elif not draft.text.strip():
            return False
        if grading.grader == PAIRWISE:
            first, second = shown(draft), shown(reference) if reference else golds[0]
            if first.strip() == second.strip():
                return True
            return both_orders(row.parsed().messages, first, second)
        if grading.judge:
            return [judge_messages(row.question, draft.text, golds)]
        return is_right(draft.text, golds, grading.grader)

    async def _judge(self, judge: str, case: _Case) -> None:
        recorder = self._recorder

        async def ask(messages: list[Message]) -> str | KenrouteError:
            ticket = recorder.ticket(Query(tuple(messages)), {})
            try:
                return await verdict_of(judge, ticket)
            except KenrouteError as error:
                return error
            finally:
                costs.append(ticket.account.total)

        costs: list[float] = []
        places = self._places(case)
        said = await gathered(ask(case.prompts[place]) for place in places)
        score = self._score(dict(zip(places, said, strict=True)))
        recorder.spent += sum(costs)
        if recorder.lasts("the judge", score) and isinstance(score, int):
            grades = dict.fromkeys(case.keys, score >= 0)
            await in_thread(self._run.add_grades, grades, sum(costs), list(grades) if score > 0 else [])
        else:
            self._failed.update(case.keys)

    def _places(self, case: _Case) -> list[int]:
        """Where the answer is to stand. A random place favours no side, as long as wins count too."""
        if len(case.prompts) == 1:
            return [0]
        is_trusted = self._doubled >= _TRIAL and self._contradictions <= self._compared / 2
        if is_trusted and self._run.grading.counts_wins:
            return [int(case.keys[0], 16) % 2]
        self._doubled += 1
        return [0, 1]

    def _score(self, said: Mapping[int, Any]) -> int | KenrouteError:
        """1 for better, 0 for right or as good, and -1 for wrong or worse in any order."""
        scores = []
        for place, reply in said.items():
            if isinstance(reply, KenrouteError):
                return reply
            if self._run.grading.grader == PAIRWISE:
                score = parse_gain(reply, place)
            else:
                score = {True: 0, False: -1, None: None}[parse_grade(reply)]
            if score is None:
                return RemoteError(f"it gave no verdict ({reply[:60]!r}); try a stronger judge")
            scores.append(score)
        if len(scores) == 2:
            self._compared += 1
            self._contradictions += sorted(scores) == [-1, 1]
        return min(*scores, int(self._run.grading.counts_wins))
