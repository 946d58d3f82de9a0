"""Grades the answers of a run that have no grade yet."""

from collections.abc import Callable, Sequence
from typing import Any

from kenroute.errors import KenrouteError, TierError
from kenroute.evaluation.runs.filling import BATCH, in_threads
from kenroute.evaluation.runs.run import Run, RunRow
from kenroute.grading.judge import judge_messages, parse_verdict
from kenroute.grading.words import GRADERS, agrees, ungradable
from kenroute.models.backend import Prompt
from kenroute.queries import Settings
from kenroute.records import Usage

_VERDICT = Settings(max_tokens=512, temperature=0.0)  # room for a judge that reasons first
_LOCAL_VERDICT = Settings(max_tokens=16, temperature=0.0)


class Grader:
    def __init__(self, run: Run, bench: Any, price: Callable[[str, Usage], float]) -> None:
        self._run, self._bench, self._price = run, bench, price
        self.failures: dict[str, KenrouteError] = {}  # by grade; these are asked again by the next recording
        self.spent = 0.0

    def grade(self, rows: Sequence[RunRow]) -> None:
        run, grading = self._run, self._run.grading
        grades: dict[str, bool] = {}
        cases: dict[str, tuple[str, str, list[str]]] = {}
        for row in rows:
            for route in run.policy.routes:
                key, draft, golds = run.grade_key(row, route.name), run.draft(row, route.name), run.golds(row)
                if not (key and draft and golds) or key in self.failures or run.grade(row, route.name) is not None:
                    continue
                if row.outcomes.get(route.name, {}).get("answer", "") is None:  # a logged grade, with no text
                    continue
                if not grading.reference and ungradable(grading.grader, golds):
                    continue
                if not draft.text.strip():
                    grades[key] = False
                elif grading.judge:
                    cases[key] = (row.question, draft.text, golds)
                elif grading.reference:
                    grades[key] = agrees(draft.text, golds[0], grading.grader)
                else:
                    grades[key] = GRADERS[grading.grader](draft.text, golds)
        run.add_grades(grades)
        if not (judge := grading.judge):
            return
        items = list(cases.items())
        if not run.policy.models[judge].billed:
            for start in range(0, len(items), BATCH):
                self._judge(judge, dict(items[start : start + BATCH]), _LOCAL_VERDICT)
        else:
            in_threads(lambda item: self._judge(judge, dict([item]), _VERDICT), items, run.policy, judge)

    def _judge(self, judge: str, cases: dict[str, tuple[str, str, list[str]]], settings: Settings) -> None:
        prompts = [Prompt(tuple(judge_messages(*case)), settings) for case in cases.values()]
        grades, cost = {}, 0.0
        for key, reply in zip(cases, self._bench.backend(judge).generate(prompts), strict=True):
            if isinstance(reply, KenrouteError):
                self.failures[key] = reply
                continue
            cost += self._price(judge, reply.usage)
            if (verdict := parse_verdict(reply.text)) is None:
                self.failures[key] = TierError(f"it gave no verdict ({reply.text[:60]!r}); try a stronger judge")
            else:
                grades[key] = verdict
        self.spent += cost
        self._run.add_grades(grades, cost)
