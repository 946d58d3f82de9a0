"""`tune` in a process of its own, so that serving keeps its speed. Run as a module, this is that process."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from kenroute.errors import Cancelled, KenrouteError
from kenroute.learning.books import BOOKS, Books
from kenroute.learning.course import Course
from kenroute.learning.lessons import ROWS, TUNING
from kenroute.learning.spending import FOR_TUNING, learning_budget
from kenroute.policies.loading import load_policy, save_policy
from kenroute.records import Json, parsed
from kenroute.sharing import SharedState
from kenroute.storage import PRIVATE

_CANDIDATES = "candidates.yaml"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Tuner:
    """`outcome` becomes {found, notes}, with what `tune` returned, or {error, notes}."""

    def __init__(self, course: Course, home: Path, lessons: Path, state: SharedState | None) -> None:
        candidates = course.candidates
        save_policy(candidates.changed(operations=type(candidates.operations)()), lessons / _CANDIDATES)
        job = {name: getattr(course, name) for name in ("baseline", "judge", "budget", "target", "is_pool")}
        job |= {"home": str(home), "lessons": str(lessons), "state": state and state.url}
        threads = {} if any(spec.in_process for spec in candidates.models.values()) else _ONE_THREAD
        self.outcome: Future[Json] = Future()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | threads,
            # A terminal's signals are for the server. Not a new session, across which Linux would ignore `nice`.
            process_group=0,
        )
        assert self._process.stdin
        self._process.stdin.write(json.dumps(job).encode() + b"\n")
        self._process.stdin.flush()
        threading.Thread(target=self._wait, name="kenroute-tuner", daemon=True).start()

    def stop(self) -> None:
        """It ends once the calls under way are stored. So it does if this process is killed."""
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _wait(self) -> None:
        with self._process as process:
            assert process.stdout
            lines = process.stdout.read().decode(errors="replace").splitlines() or [""]
        told = next((found for found in map(parsed, reversed(lines)) if isinstance(found, dict)), None)
        self.outcome.set_result(told or {"error": f"its process ended with status {process.returncode}: {lines[-1]}"})


def _tune(job: Json, is_stopped: threading.Event, notes: list[str]) -> Json:
    from kenroute.evaluation.tuning.tune import tune

    def check(*_: object) -> None:
        if is_stopped.is_set():
            raise Cancelled("the server has stopped it")

    home, lessons = Path(job["home"]), Path(job["lessons"])
    policy = load_policy(lessons / _CANDIDATES, needs_profile=False)
    state = SharedState(job["state"]) if job["state"] else None
    # The tuning of a server that was killed may still be storing its last calls.
    with FileLock(lessons / ".tuning.lock", mode=PRIVATE), closing(Books(home / BOOKS)) as books:
        within = learning_budget(FOR_TUNING * job["budget"], policy, home, state, books.learnt)
        return tune(
            lessons / ROWS,
            out=lessons / TUNING,
            policy=lessons / _CANDIDATES,
            baseline=job["baseline"],
            judge=job["judge"],
            budget=max(FOR_TUNING * job["budget"] - within.spent(), 0.0),
            on_note=notes.append,
            on_progress=check,
            _within=within,
            _is_pool=job["is_pool"],
            **job["target"],
        )


def _main() -> None:
    if hasattr(os, "nice"):
        os.nice(19)
    job, is_stopped, notes = json.loads(sys.stdin.buffer.readline()), threading.Event(), list[str]()

    def listen() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the server's end closes
        is_stopped.set()

    threading.Thread(target=listen, daemon=True).start()
    try:
        outcome: Json = {"found": _tune(job, is_stopped, notes)}
    except KenrouteError as error:
        outcome = {"error": str(error)}
    with suppress(BrokenPipeError):
        print(f"\n{json.dumps(outcome | {'notes': notes})}", flush=True)


if __name__ == "__main__":
    _main()
