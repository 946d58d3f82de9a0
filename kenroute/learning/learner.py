"""The one learner: keeps the books, has samples compared, starts tunings, and says which policy is to be served."""

import logging
import queue
import shutil
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from kenroute.errors import BudgetError, KenrouteError
from kenroute.evaluation.folders import POLICY, PROFILE
from kenroute.learning.board import Board, Notice
from kenroute.learning.books import BOOKS, Books
from kenroute.learning.course import LEARNT_KEYS, Course
from kenroute.learning.evidence import evidence_of
from kenroute.learning.lessons import PLENTY, TUNING, Lessons
from kenroute.learning.spending import FOR_ROWS, FOR_TUNING, learning_budget
from kenroute.learning.teacher import Teacher
from kenroute.learning.tuner import Tuner
from kenroute.learning.watch import USUAL_SHARE, Watch
from kenroute.policies.loading import load_policy
from kenroute.records import Json
from kenroute.router.operations.comparisons import Comparison
from kenroute.router.operations.decision_log import add_comparison, now
from kenroute.router.operations.requests import Observer
from kenroute.sharing import SharedState
from kenroute.storage import digest, sole_writer
from kenroute.telling import Note

BASELINE = "the baseline"
_WAIT = 0.05  # seconds for a line to come
_LOOK = 1.0  # seconds between looks at the budget and the timer
_log = logging.getLogger(__name__)


def policy_file(number: int) -> str:
    return f"policy-{number}.yaml"


class Learner:
    """For one thread, which calls `step` again and again. Other threads reach it only through `_later`."""

    def __init__(
        self, course: Course, folder: Path, board: Board, state: SharedState | None, observer: Observer, note: Note
    ) -> None:
        self.course, self._folder, self._board, self._state = course, folder, board, state
        self._observer, self._note = observer, note
        self._later: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tuner: Tuner | None = None
        self._tuning = (0, 0)  # the number of the lessons that it reads, and how many they were
        self._used, self._looked, self._told_on = 0.0, 0.0, ""  # `_used` is a share of the day's budget
        with ExitStack() as stack:
            stack.enter_context(sole_writer(folder))
            self._books = stack.enter_context(closing(Books(folder / BOOKS)))
            self._lessons = Lessons(folder, self._books)
            self._watch = Watch(**self._books.fact("watch") or {})
            self._notice = Notice(**self._books.fact("notice") or {})
            self._budget = learning_budget(course.budget, course.candidates, folder, state, self._spent)
            self._teacher = Teacher(course, self._budget)
            self._counted = self._learning_cost()
            with self._books.together():
                self._take_up(board.notice())
            self._opened = stack.pop_all()
        self._look()

    def step(self, seconds: float = _WAIT) -> bool:
        """Whether there was anything to do."""
        self._board.acknowledge()
        lines = self._board.receive(seconds)
        is_busy = bool(lines) or not self._later.empty()
        if is_busy:
            with self._books.together():
                for line in lines:
                    self._later.put(partial(self._read, line))
                self._catch_up()
                self._check_the_watch()
                self._save()
            self._board.acknowledge()
        if time.monotonic() - self._looked > _LOOK:
            self._look()
        elif is_busy:
            self._publish()
        return is_busy

    def close(self, patience: float) -> None:
        with self._opened:
            if self._tuner:
                self._tuner.stop()
            self._teacher.close(patience)
            with self._books.together():
                self._catch_up()
                self._save()

    def _catch_up(self) -> None:
        for _ in range(self._later.qsize()):
            try:
                self._later.get()()
            except Exception:  # one line should not undo the others of its batch
                _log.exception("a line could not be put into the books")

    def _take_up(self, published: Notice | None) -> None:
        """Goes on from the folder, or from another replica's later policy, as far as the course is still the same."""
        course, books = self.course, self._books
        is_taken_over = published and published.time > self._notice.time
        if published and is_taken_over:
            self._watch = Watch()
            self._announce(published, "another replica was the learner, and this is what it served")
        before = books.fact("course") or {"routes": {}, "aim": None, "target": course.target, "budget": None}
        routes = course.fingerprints()
        if course.has_changed(before["routes"]):
            shutil.rmtree(self._lessons.folder / TUNING, ignore_errors=True)  # its answers no longer stand
        aim = digest([routes, course.baseline, course.judge, course.target])
        if (aim, course.budget) != (before["aim"], before["budget"]):
            self._lessons.progress.tuned_on = 0
        if not self._notice.time:
            self._serve_the_baseline("learning began")
        elif self._notice.learnt and not (suits(self._notice, course) and before["target"] == course.target):
            self._serve_the_baseline("the models or the target were changed")
        elif not is_taken_over:
            self._note(f"serving {policy_file(self._notice.number) if self._notice.learnt else BASELINE}, as before")
        routes = before["routes"] | routes
        books.set_fact("course", {"routes": routes, "aim": aim, "target": course.target, "budget": course.budget})
        books.set_fact("baseline", course.candidates.models[course.baseline_model].model_name or course.baseline)
        self._save()

    def _read(self, line: Json) -> None:
        self._books.add(line)
        if line["kind"] == "feedback":
            self._lessons.rate(line, self.course.baseline)
        if "turn" not in line:
            return
        baseline = line.get("baseline") or {}
        if self._notice.learnt and baseline:
            estimate = baseline["cost"] if "cost" in baseline else baseline["input"] + baseline["output"]
            self._watch.pay(line["cost"]["total"], estimate, line["turn"])
        if "share" not in line:
            return
        if "input" in baseline and line["route"]:
            self._books.keep_lesson(line["id"])  # feedback may come before the comparison ends
            self._teacher.compare(line, lambda comparison: self._later.put(partial(self._compared, line, comparison)))
        else:
            self._learn_from(line, 0 if line["route"] else None)

    def _compared(self, line: Json, comparison: Comparison | KenrouteError) -> None:
        self._observer.compared("watch", comparison)
        if isinstance(comparison, BudgetError) and self._told_on != now()[:10]:
            self._told_on = now()[:10]
            self._note(f"answers cannot be compared with the baseline's: {comparison}")
        add_comparison(line, "audit", comparison, self._teacher.policy)
        self._books.compare(line)
        self._learn_from(line, comparison.gain if isinstance(comparison, Comparison) else None)

    def _learn_from(self, line: Json, gain: int | None) -> None:
        self._lessons.add(line, self.course.baseline)
        if self._notice.learnt and gain is not None:
            self._watch.see(gain, self._notice.allowed_loss, line["turn"])
            self._check_the_watch()

    def _check_the_watch(self) -> None:
        watch, notice = self._watch, self._notice
        if not notice.learnt:
            return
        if watch.has_fallen:
            why = f"quality fell below the baseline's, as {watch.compared:,} random comparisons showed"
        elif watch.cost_share > max(1.0, 1.25 * notice.cost_share):
            why = f"recent answers cost {watch.cost_share:.0%} of the baseline's"
        else:
            return
        self._serve_the_baseline(f"{why}. Learning starts again, on new requests")
        self._lessons.start_again()
        if self._tuner:
            self._tuner.stop()

    def _look(self) -> None:
        self._looked = time.monotonic()
        total = self._learning_cost()
        self._observer.learnt(total - self._counted)
        self._counted = total
        self._used = self._budget.spent() / self.course.budget if self.course.budget else 1.0
        with self._books.together():
            if self._tuner and self._tuner.outcome.done():
                self._tuned(self._tuner.outcome.result())
                self._tuner = None
            if not self._tuner:
                self._tune_if_due()
            self._save()
        self._publish()

    def _tune_if_due(self) -> None:
        lessons = self._lessons
        if lessons.is_stale:
            lessons.start_again()
        lessons.remove_earlier()
        if lessons.is_due and self._used < 0.9 * FOR_TUNING:
            self._note(f"tuning on {lessons.progress.conversations:,} conversations")
            self._tuning = lessons.progress.number, lessons.progress.conversations + lessons.progress.ratings
            self._tuner = Tuner(self.course, self._folder, lessons.folder, self._state)

    def _tuned(self, outcome: Json) -> None:
        number, count = self._tuning
        if number != self._lessons.progress.number:
            return
        found = outcome.get("found")
        self._lessons.tuned(count, is_unfinished=found is None or found["unfinished"] > 0)
        if found is None:
            self._keep(f"tuning gave no policy: {outcome['error']}")
            return
        evidence = evidence_of(found, self.course.target.get("max_loss"))
        tuned = self._lessons.folder / TUNING
        learnt = {key: value for key, value in load_policy(tuned / POLICY).to_dict().items() if key in LEARNT_KEYS}
        if evidence.conversations < min(self._notice.conversations, PLENTY):
            self._keep("the new tuning rests on fewer conversations than the present policy")
        elif evidence.cost_share > self._notice.cost_share and self._watch.has_shown(evidence.gain):
            self._keep(f"the new policy is dearer than the present one, and no better: {evidence.words}")
        elif found["picks"]["target"]["mix"].get(self.course.baseline) == 1:
            why = f"on {evidence.conversations:,} conversations, nothing cheaper is as good as the baseline"
            if self._notice.learnt:
                self._serve_the_baseline(why)
            self._keep(why)
        elif not evidence.holds:
            self._lessons.progress.is_promising = not self._notice.learnt
            self._keep(f"the new policy is not taken: {evidence.words}")
        else:
            has_profile = learnt.get("gate", {}).pop("profile", None)
            profile = b64encode((tuned / PROFILE).read_bytes()).decode() if has_profile else ""
            promise = evidence.allowed_loss, evidence.cost_share, evidence.conversations
            notice = Notice(
                self._notice.number + 1,
                now(),
                learnt,
                profile,
                self.course.fingerprints(),
                self.course.baseline,
                *promise,
            )
            self._watch.changed()
            self._announce(notice, evidence.words)

    def _keep(self, why: str) -> None:
        self._books.set_fact("waiting", {"time": now(), "why": why})
        self._note(why)

    def _serve_the_baseline(self, why: str) -> None:
        self._watch = Watch()
        self._announce(Notice(self._notice.number, now()), why)

    def _announce(self, notice: Notice, why: str) -> None:
        name = policy_file(notice.number) if notice.learnt else BASELINE
        self._notice = notice
        self._books.set_fact("notice", vars(self._notice))
        self._books.set_fact("waiting", None)
        self._books.changed(name, why)
        self._note(f"serving {name}: {why}")

    def _publish(self) -> None:
        thrift = max(min((1 - self._used) / (1 - FOR_TUNING), 1.0), 0.0)  # so that the last of the budget lasts
        share = self._watch.share(thrift) if self._notice.learnt else USUAL_SHARE * thrift
        if self._lessons.wants_more and self._used < FOR_ROWS:
            share = 1.0
        self._board.publish(self._notice, share)

    def _spent(self, cost: float) -> None:
        self._later.put(partial(self._books.learnt, cost))

    def _learning_cost(self) -> float:
        return self._books.rows("select total(learning) as cost from days")[0]["cost"]

    def _save(self) -> None:
        self._lessons.save()
        self._books.set_fact("watch", vars(self._watch))


def suits(notice: Notice, course: Course) -> bool:
    """Whether it has a policy that was tuned against this baseline, on routes that the course still has."""
    if not notice.learnt:
        return False
    models = {
        model for route in notice.learnt["routes"] for model in (route.get("model"), *route.get("second_opinions", ()))
    }
    is_same = not course.has_changed(notice.fingerprints or {})
    return notice.baseline == course.baseline and is_same and models - {None} <= course.candidates.models.keys()
