"""What stands between callers and the pipeline in production: the log, shadow mode, audits and the drift warning."""

import asyncio
import logging
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from kenroute.calls import Call
from kenroute.cascades.batching import Batch
from kenroute.concurrency import blocking, running_loop, shared_loop
from kenroute.errors import InputError, KenrouteError
from kenroute.messages.queries import Query
from kenroute.records import Decision, Result
from kenroute.router.operations.background import Background
from kenroute.router.operations.comparisons import Auditor, Comparison, Shadow, alone
from kenroute.router.operations.decision_log import DecisionLog, Entry
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.pipeline import Pipeline
from kenroute.signals.signal import Key

CLOSING_SECONDS = 30.0  # for comparisons that are still under way
_SETTLING_SECONDS = 2.0
_log = logging.getLogger(__name__)


class Observer:
    """Is told what happens, from any thread. The server's metrics are one."""

    def finished(self, outcome: Decision | KenrouteError, seconds: float, decide_only: bool) -> None:
        pass

    def compared(self, mode: str, comparison: Comparison | KenrouteError) -> None:
        """`mode` is shadow or audit."""

    def predicted(self, key: Key, value: float) -> None:
        """A calibrated signal was computed."""


class Operator:
    def __init__(self, pipeline: Pipeline, observer: Observer | None = None) -> None:
        self.pipeline, self._observer = pipeline, observer or Observer()
        policy, options = pipeline.policy, pipeline.policy.operations
        self.drift: DriftWatch | None = None
        if pipeline.profile:
            self.drift = DriftWatch(pipeline.profile, options.drift, self._observer.predicted)
            self.pipeline = pipeline = pipeline.under(policy, watch=self.drift)
        self._decisions = DecisionLog(options.log, policy) if options.log else None
        self._shadow = Shadow(pipeline, options.shadow) if options.shadow else None
        self._auditor = Auditor(pipeline, options.audit) if options.audit else None
        self._pinned: dict[str, Pipeline] = {}
        self._serving: dict[asyncio.Task[Any], Call] = {}
        self._background: Background[Comparison] = Background()
        if self._shadow or self._auditor:  # a program that never closes its router still gets every log line
            weakref.finalize(self, self._background.finish, 0)

    def pinned(self, name: str) -> Pipeline:
        """The route of this name alone, without its conditions and so without the certificate."""
        if name not in self._pinned:
            policy = self.pipeline.policy
            if all(route.name != name for route in policy.answering):
                raise InputError(policy.why_not_answering(str(name)))
            bare = alone(policy, name)
            pipeline = self.pipeline.under(bare.changed(routes=(bare.route(name),)))
            if policy.route(name).retriever:
                pipeline.for_documents = pipeline  # it reads the caller's documents as it is
            self._pinned[name] = pipeline
        return self._pinned[name]

    async def serve(
        self, query: Query, call: Call, batch: Batch, *, decide_only: bool, pinned: Pipeline | None = None
    ) -> Decision | KenrouteError:
        """A pinned query says nothing about the policy, so it is neither compared nor watched for drift."""
        started = call.clock.now()
        in_shadow = self._shadow is not None and not decide_only and pinned is None
        outcome: Decision | KenrouteError
        task = asyncio.current_task()
        assert task
        self._serving[task] = call
        try:
            if self._shadow and in_shadow:
                outcome = await self._shadow.serve(query, call, batch)
            else:
                outcome = await (pinned or self.pipeline).run(query, call, batch, decide_only=decide_only)
        except KenrouteError as error:
            outcome = error
        finally:
            del self._serving[task]
        if pinned:
            self._observer.finished(outcome, call.clock.now() - started, decide_only)
            if self._decisions:
                self._decisions.write(self._decisions.entry(call.id, query, outcome, decide_only) | {"pinned": True})
            return outcome
        if not in_shadow:
            self._count(query)
        return self._finish(query, call, outcome, call.clock.now() - started, decide_only)

    def close(self, patience: float = CLOSING_SECONDS) -> None:
        if running_loop() is not shared_loop():
            blocking(self._let_cancelled_end())
        self._background.finish(patience)
        self.pipeline.close()

    async def _let_cancelled_end(self) -> None:
        """A request that was cancelled still settles its bill and writes its line."""
        if ending := [task for task, call in self._serving.items() if call.cancel.is_set()]:
            await asyncio.wait(ending, timeout=_SETTLING_SECONDS)

    def _count(self, query: Query) -> None:
        if self.drift and not query.documents:  # queries that bring documents take other routes, and are not watched
            self.drift.count(1)

    def _finish(
        self, query: Query, call: Call, outcome: Decision | KenrouteError, seconds: float, decide_only: bool
    ) -> Decision | KenrouteError:
        if isinstance(outcome, Decision) and self.drift and (warnings := self.drift.warnings):
            outcome = replace(outcome, warnings=(*outcome.warnings, *warnings))
            if isinstance(outcome, Result):
                outcome = replace(outcome, certificate=None)  # it holds only for queries like the fitted ones
        self._observer.finished(outcome, seconds, decide_only)
        entry = self._decisions.entry(call.id, query, outcome, decide_only) if self._decisions else {}
        if isinstance(outcome, Result) and self._shadow:
            report = partial(self._compared, "shadow", query, entry, call.id)
            self._background.start(partial(self._in_shadow, query, outcome), report)
        elif isinstance(outcome, Result) and self._auditor and self._auditor.picks(outcome):
            report = partial(self._compared, "audit", query, entry, call.id)
            self._background.start(partial(self._auditor.compare, query, outcome), report)
        elif self._decisions:
            self._decisions.write(entry)
        if isinstance(outcome, Decision) and self._decisions and (trouble := self._decisions.trouble):
            outcome = replace(outcome, warnings=(*outcome.warnings, trouble))
        return outcome

    async def _in_shadow(self, query: Query, served: Result, call: Call) -> Comparison:
        assert self._shadow
        try:
            return await self._shadow.compare(query, served, call)
        finally:
            self._count(query)

    def _compared(
        self, mode: str, query: Query, entry: Entry, request_id: str, comparison: Comparison | KenrouteError
    ) -> None:
        """The request's line has waited for this, so that the log holds one line a request."""
        self._observer.compared(mode, comparison)
        if mode == "audit" and isinstance(comparison, Comparison) and comparison.agrees is False:
            _log.info("the audit disagrees with route '%s' on request %s", comparison.cheap_route, request_id)
        if self._decisions is None:
            return
        if isinstance(comparison, KenrouteError):
            entry[mode] = self._decisions.described(comparison)
        else:
            entry[mode] = self._decisions.described(comparison.outcome) | {"agrees": comparison.agrees}
            if mode == "audit":
                self._decisions.keep_answer(entry, query, comparison.outcome)
        self._decisions.write(entry)
