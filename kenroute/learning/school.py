"""One replica's part in learning: it writes down its requests, serves the published policy, and may be the learner."""

import logging
import threading
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kenroute.errors import InputError, KenrouteError, ModelError
from kenroute.learning.board import Board, Notice, SharedBoard
from kenroute.learning.books import BOOKS
from kenroute.learning.course import Course
from kenroute.learning.learner import Learner, policy_file, suits
from kenroute.learning.lessons import MOST_BYTES
from kenroute.learning.scribe import Scribe
from kenroute.measures.pool import query_embedder
from kenroute.policies.loading import save_policy
from kenroute.policies.schema import Policy
from kenroute.router.operations.requests import Observer
from kenroute.sharing import SharedState, StateDown
from kenroute.storage import make_folder, replacing, writing
from kenroute.telling import Note

KEPT_POLICIES = 20
_MARK = ".kenroute-learns"
_POLL = 0.1  # seconds between looks at the board
_RETRY = 10.0  # seconds after a failure
_log = logging.getLogger(__name__)


class School:
    """`observer` is told of the watch's comparisons and of what learning costs."""

    def __init__(self, course: Course, folder: Path, state: SharedState | None, observer: Observer, note: Note) -> None:
        self._folder, self._state, self._observer, self._note = _claimed(folder), state, observer, note
        self._board = SharedBoard(state) if state else Board()
        self._course = course
        self._learner: Learner | None = None
        self._stopped, self._threads = threading.Event(), list[threading.Thread]()
        self._serving: tuple[Notice, Course] | None = None
        self._lead()
        self.scribe = Scribe(course, self._board)
        hosts = "; ".join(f"{host} ({', '.join(models)})" for host, models in course.receivers().items())
        note(f"prompts go to: {hosts}")
        note(
            f"{folder} keeps a sample of prompts and answers: up to {MOST_BYTES / 1e6:g} MB, and tuning's copies. "
            f"Learning spends up to ${course.budget:g} a day"
        )
        if state:
            note(f"sampled prompts also pass through {state.place}")
        if not self._learner:
            note("another replica is the learner, and this one follows it")

    def policy(self) -> Policy:
        """The one to serve now."""
        notice, course = self._serving = self._board.notice() or Notice(), self._course
        if notice.learnt is None or not suits(notice, course):
            return self._written(course.serving(None, self._folder), "policy.yaml")
        file, learnt = self._folder / policy_file(notice.number), dict(notice.learnt)
        if notice.profile:
            with replacing(file.with_suffix(".profile")) as profile:
                profile.write(b64decode(notice.profile))
            learnt["gate"] = learnt.get("gate", {}) | {"profile": str(file.with_suffix(".profile"))}
        for suffix in (".yaml", ".profile"):
            (self._folder / policy_file(notice.number - KEPT_POLICIES)).with_suffix(suffix).unlink(missing_ok=True)
        return self._written(course.serving(learnt, self._folder), file.name, "policy.yaml")

    def start(self, swap: Callable[[Policy], None]) -> None:
        with suppress(ModelError):  # `tune` then goes on without it too
            query_embedder(self._course.candidates).load()  # importing it later would hold up requests
        for work in (self._learn, lambda: self._follow(swap)):
            self._threads.append(
                threading.Thread(target=self._repeat, args=(work,), name="kenroute-learning", daemon=True)
            )
            self._threads[-1].start()

    def take(self, course: Course) -> None:
        """In place of the present one."""
        self._course = self.scribe.course = course

    def close(self, patience: float) -> None:
        self.scribe.close()
        self._stopped.set()
        for thread in self._threads[:1]:  # the other may be loading a model
            thread.join()
        if self._learner:
            limit = time.monotonic() + max(patience, 1)
            with suppress(StateDown):
                while self._learner.step(0) and time.monotonic() < limit:
                    pass
            self._learner.close(max(limit - time.monotonic(), 0))
            self._board.resign()

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._stopped.is_set():
            try:
                work()
            except StateDown:
                self._stopped.wait(1)
            except Exception as error:  # serving goes on
                _log.error("learning is held up: %s", error, exc_info=not isinstance(error, KenrouteError))
                self._stopped.wait(_RETRY)

    def _learn(self) -> None:
        self._lead()
        if self._learner:
            self._learner.step()
        else:
            self._stopped.wait(1)

    def _lead(self) -> None:
        leads, course = self._board.leads(), self._course
        if self._learner and not (leads and self._learner.course is course):
            learner, self._learner = self._learner, None
            learner.close(_RETRY / 2)
        if leads and not self._learner:
            self._learner = Learner(course, self._folder, self._board, self._state, self._observer, self._note)

    def _follow(self, swap: Callable[[Policy], None]) -> None:
        self._stopped.wait(_POLL)
        if self._serving != (self._board.notice() or Notice(), self._course):
            try:
                swap(self.policy())
            except BaseException:
                self._serving = None  # so that it is tried again
                raise

    def _written(self, policy: Policy, *names: str) -> Policy:
        for name in names:
            save_policy(
                policy, self._folder / name, "Written by `kenroute serve --learn`, which does not read edits to it."
            )
        return policy


def _claimed(folder: Path) -> Path:
    """Files are replaced and removed there, so it must be learning's alone."""
    folder = folder.expanduser().resolve()
    is_ours = (folder / _MARK).exists() or (folder / BOOKS).exists()
    if folder.is_file() or (not is_ours and any(path.name != "lost+found" for path in folder.glob("[!.]*"))):
        raise InputError(f"{folder} holds other files; give --learn a new folder")
    with writing(folder, InputError):
        make_folder(folder)
        (folder / _MARK).touch()
    return folder
