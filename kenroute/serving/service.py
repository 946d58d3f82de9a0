"""The router behind the server: its life from loading to draining, and the requests that it has taken on."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

from kenroute.cascades.spending.budget import Budget
from kenroute.models.remote.billing.bill import unheeded
from kenroute.policies.schema import Policy
from kenroute.router.router import Router
from kenroute.router.warmth import SharedWarmth, Warmth
from kenroute.serving.apis.stored import Stored
from kenroute.serving.apis.wire import MODEL
from kenroute.serving.failures import HttpError
from kenroute.serving.metrics import Metrics
from kenroute.serving.settings import KEY_VARIABLE, ServerSettings
from kenroute.sharing import SharedState

if TYPE_CHECKING:
    from kenroute.learning.school import School


class Service:
    """With a `school`, that says which policy is served."""

    def __init__(
        self,
        policy: Policy,
        settings: ServerSettings,
        metrics: Metrics,
        shared: SharedState | None = None,
        school: "School | None" = None,
    ) -> None:
        self.metrics, self.settings, self._shared, self._school = metrics, settings, shared, school
        self.stored = Stored(state=shared)
        self._warmth = SharedWarmth(shared) if shared else Warmth()
        self.router = self._opened(policy)
        self.state: Literal["loading", "ready", "draining"] = "loading"
        self._stops: set[Callable[[], None]] = set()  # one for each request; changed on the event loop only

    @property
    def queue_length(self) -> int:
        return len(self._stops)

    def load(self) -> None:
        self.router.load()
        if self._school:
            self._school.start(self.swap)
        # A full collection would otherwise walk all of torch and transformers, and stall every request meanwhile.
        gc.freeze()
        if self.state == "loading":
            self.state = "ready"

    def swap(self, policy: Policy) -> None:
        """New requests get this policy once its models have loaded. Those under way finish with the old one."""
        router = self._opened(policy)
        try:
            router.load()
        except BaseException:
            router.close()
            raise
        old, self.router = self.router, router
        threading.Thread(target=self._retire, args=(old,), name="kenroute-retiring", daemon=True).start()

    def close(self, patience: float) -> None:
        self.router.close(patience)
        if self._school:
            self._school.close(patience)

    def _opened(self, policy: Policy) -> Router:
        observers = [self.metrics, self._school.scribe] if self._school else [self.metrics]
        return Router(
            policy, _observers=observers, _budget=partial(Budget.of, state=self._shared), _warmth=self._warmth
        )

    def _retire(self, router: Router) -> None:
        for live in (self._stops, unheeded):  # its requests, and then the streams that are read only for their bill
            earlier = live.copy()
            while not earlier.isdisjoint(live.copy()):
                time.sleep(0.1)
        router.close()

    def authorize(self, headers: Mapping[str, str]) -> None:
        if not self.settings.accepts(headers):
            message = "the key is missing or wrong; send it as `Authorization: Bearer` or `x-api-key`"
            raise HttpError(401, "invalid_api_key", message)
        # Any web page can make a browser post to loopback, and the reply would be paid for.
        if self.settings.key_digest is None and "origin" in headers:
            message = f"requests from a browser need a key; serve with {KEY_VARIABLE} set"
            raise HttpError(403, "browser_refused", message)

    def model_names(self) -> list[str]:
        """A route that only abstains is no model."""
        routes = self.router.policy.answering
        return [MODEL, *(f"{MODEL}/{route.name}" for route in routes)]

    def route_named(self, model: str) -> str | None:
        """The route that `kenroute/ROUTE` pins. Under any other name, the policy chooses."""
        route = model.removeprefix(f"{MODEL}/")
        if route == model:
            return None
        names = self.model_names()
        if model not in names:
            message = f"the policy has no route '{route[:80]}'; choose from: {', '.join(names)}"
            raise HttpError(404, "model_not_found", message, field="model")
        return route

    @contextmanager
    def admitted(self, stop: Callable[[], None]) -> Iterator[None]:
        """A place in the queue. Leaving the block stops whatever work is left."""
        if self.state != "ready":
            code = "loading" if self.state == "loading" else "shutting_down"
            raise HttpError(503, code, f"the server is {self.state}; try again shortly", retryable=True, retry_after=1)
        if self.queue_length >= self.settings.max_queue:
            message = f"{self.queue_length} requests are under way already; try again shortly, or raise --max-queue"
            raise HttpError(429, "queue_full", message, retryable=True, retry_after=1)
        self._stops.add(stop)
        try:
            yield
        finally:
            self._stops.remove(stop)
            stop()

    def abort(self) -> None:
        """End every request now, each with an error that says to retry."""
        for stop in self._stops:
            stop()
