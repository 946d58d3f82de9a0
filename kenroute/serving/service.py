"""The router behind the server: its life from loading to draining, and the requests that it has taken on."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Literal

from kenroute.calls import Call
from kenroute.errors import KenrouteError
from kenroute.queries import Query
from kenroute.records import Decision
from kenroute.router.operations.operator import Operator
from kenroute.router.pipeline import Pipeline
from kenroute.router.streaming import in_background
from kenroute.serving.failures import Refusal
from kenroute.serving.metrics import Metrics
from kenroute.serving.settings import KEY_VARIABLE, ServerSettings

_STOPPING_SECONDS = 2  # for cancelled work to notice, settle its cost and write its log line


class Service:
    def __init__(self, pipeline: Pipeline, settings: ServerSettings, replica: str | None = None) -> None:
        self.settings = settings
        self.metrics = Metrics(pipeline.policy, replica)
        self.operator = Operator(pipeline, self.metrics)
        self.state: Literal["loading", "ready", "draining"] = "loading"
        self._taken: dict[str, tuple[Call, Callable[[], object]]] = {}  # touched on the event loop only
        self._working: set[Future[Decision]] = set()
        self._lock = threading.Lock()
        # Starting a thread waits until it runs. In a burst, those waits would stall the event loop and /health.
        self._launcher = ThreadPoolExecutor(1, "kenroute-launcher")

    @property
    def queue_length(self) -> int:
        return len(self._taken)

    def load(self) -> None:
        self.operator.pipeline.load()
        # A full collection would otherwise walk all of torch and transformers, and stall every request meanwhile.
        gc.freeze()
        if self.state == "loading":
            self.state = "ready"

    def authorize(self, headers: Mapping[str, str]) -> None:
        if not self.settings.accepts(headers.get("authorization", "")):
            raise Refusal(401, "invalid_api_key", "the key is missing or wrong; send it as `Authorization: Bearer`")
        # Any web page can make a browser post to loopback, and the reply would be paid for.
        if self.settings.key_digest is None and "origin" in headers:
            raise Refusal(403, "browser_refused", f"requests from a browser need a key; serve with {KEY_VARIABLE} set")

    @contextmanager
    def taking(self, call: Call, wake: Callable[[], object]) -> Iterator[None]:
        """A place in the queue. Leaving the block stops whatever work is left."""
        if self.state != "ready":
            code = "loading" if self.state == "loading" else "shutting_down"
            raise Refusal(503, code, f"the server is {self.state}; try again shortly", True, 1)
        if len(self._taken) >= self.settings.max_queue:
            message = f"{len(self._taken)} requests are under way already; try again shortly, or raise --max-queue"
            raise Refusal(429, "queue_full", message, True, 1)
        self._taken[call.id] = call, wake
        try:
            yield
        finally:
            call.cancel.set()
            del self._taken[call.id]

    def start(self, query: Query, call: Call, *, decide_only: bool) -> "Future[Decision]":
        """Each request gets a thread, since a pool's size would cap the batch."""
        future: Future[Decision] = Future()

        def work() -> Decision:
            (outcome,) = self.operator.run([query], [call], decide_only=decide_only)
            if isinstance(outcome, KenrouteError):
                raise outcome
            return outcome

        def ended(done: "Future[Decision]") -> None:
            if error := done.exception():
                future.set_exception(error)
            else:
                future.set_result(done.result())

        def launch() -> None:
            try:
                in_background(work).add_done_callback(ended)
            except RuntimeError as error:
                future.set_exception(KenrouteError(f"{error}; lower --max-queue", retryable=True))

        with self._lock:
            self._working.add(future)
        future.add_done_callback(self._forget)
        self._launcher.submit(launch)
        return future

    def _forget(self, future: "Future[Decision]") -> None:
        with self._lock:
            self._working.discard(future)

    def abort(self) -> None:
        """End every request now, each with an error that says to retry."""
        for call, wake in self._taken.values():
            call.cancel.set()
            wake()

    def close(self, patience: float) -> None:
        with self._lock:
            working = list(self._working)
        wait(working, _STOPPING_SECONDS)
        self._launcher.shutdown()
        self.operator.close(patience)
