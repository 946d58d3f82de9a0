"""On each replica: turns requests into lines for the learner. Only sampled and rated ones carry their text."""

import json
import logging
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice

from kenroute.learning.board import Board, Lot
from kenroute.learning.course import Course
from kenroute.messages.bodies import as_json
from kenroute.messages.conversation import trail_of
from kenroute.recent import Recent
from kenroute.records import Json, Result, filled
from kenroute.router.operations.decision_log import line_of, request_line
from kenroute.router.operations.requests import Ended, Observer, application_of, at_the_baseline
from kenroute.sharing import StateDown

_MOST_BYTES = 64 * 2**20  # of recent requests, which feedback may still name
_MOST_UNSENT = 100_000  # lines
_GATHERING = 0.02  # seconds; a batch takes the interpreter from the event loop less often
_log = logging.getLogger(__name__)


class Scribe(Observer):
    """Works on its own thread, so that no caller waits for it."""

    keeps_feedback = True

    def __init__(self, course: Course, board: Board) -> None:
        self.course, self._board = course, board
        self._work: queue.SimpleQueue[Callable[[], Json] | None] = queue.SimpleQueue()
        self._recent, self._dice = Recent[bytes](_MOST_BYTES), random.Random()
        self._unsent: deque[Json] = deque(maxlen=_MOST_UNSENT)
        self._share = 0.0
        self._thread = threading.Thread(target=self._run, name="kenroute-scribe", daemon=True)
        self._thread.start()

    def finished(self, request: Ended) -> None:
        self._work.put(partial(self._request, request))

    def billed(self, request: Ended, cost: float) -> None:
        line = line_of("bill", request.id, cost={"total": cost})
        self._work.put(lambda: line | filled({"application": application_of(request.query)}))

    def rated(self, request_id: str, score: float) -> None:
        self._work.put(partial(self._feedback, request_id, score))

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_open = True
        while is_open:
            time.sleep(_GATHERING)
            if not self._work.empty():
                self._share = self._board.share()
            for _ in range(self._work.qsize()):
                if (work := self._work.get()) is None:
                    is_open = False
                    continue
                try:
                    self._unsent.append(work())
                except Exception:  # nobody is waiting to be told
                    _log.exception("a request could not be put into the books")
            self._send()

    def _send(self) -> None:
        while lines := list(islice(self._unsent, 500)):
            try:
                self._board.send(lines)
            except StateDown:
                return
            for _ in lines:
                self._unsent.popleft()

    def _request(self, request: Ended) -> Json:
        model = self.course.baseline_model
        baseline = at_the_baseline(request, model, self.course.candidates.models[model])
        line = request_line(request, baseline, text=False) | filled({"application": application_of(request.query)})
        if not isinstance(request.outcome, Result) or request.is_pinned:
            return line
        lot = self._lot(request)
        line |= {"conversation_id": lot.conversation, "turn": lot.turn}
        whole = line | request_line(request, baseline, text=True)
        if lot.share:
            return whole | {"share": lot.share}
        kept = as_json(whole)
        self._recent.put(request.id, kept, len(kept))
        return line

    def _lot(self, request: Ended) -> Lot:
        trail = trail_of(request.query)
        if earlier := self._board.lot_of(trail.earlier):
            lot = earlier._replace(turn=earlier.turn + 1)
        else:
            lot = Lot(request.id, self._share if self._dice.random() < self._share else 0.0, 1)
        self._board.keep_lot(trail.turns, lot)
        return lot

    def _feedback(self, request_id: str, score: float) -> Json:
        kept = self._recent.get(request_id)
        return line_of("feedback", request_id, score=score) | ({"request": json.loads(kept)} if kept else {})
