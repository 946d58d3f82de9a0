"""What follows a request in production: the log, shadow mode, audits and the drift warning."""

import logging
import weakref
from dataclasses import replace
from functools import partial

from kenroute.calls import Call
from kenroute.errors import KenrouteError
from kenroute.messages.queries import Query
from kenroute.records import Decision, Json, Result
from kenroute.router.operations.background import Background
from kenroute.router.operations.comparisons import Comparer, Comparison
from kenroute.router.operations.decision_log import DecisionLog, Ending
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.plans import Plans
from kenroute.router.resources import Resources
from kenroute.signals.signal import Key

_log = logging.getLogger(__name__)


class Observer:
    """Is told what happens, from any thread. The server's metrics are one."""

    def finished(self, outcome: Ending, seconds: float, decide_only: bool) -> None:
        pass

    def compared(self, mode: str, comparison: Comparison | KenrouteError) -> None:
        """`mode` is shadow or audit."""

    def predicted(self, key: Key, value: float) -> None:
        """A calibrated signal was computed."""


class Operator:
    """Is told of each request once it is over."""

    def __init__(self, plans: Plans, resources: Resources, observer: Observer) -> None:
        options, profile = plans.policy.operations, plans.own.profile
        self._observer, self._shadow = observer, options.shadow
        self.drift = DriftWatch(profile, options.drift, observer.predicted) if profile else None
        self._decisions = DecisionLog(options.log, plans.policy) if options.log else None
        self._comparer = Comparer(plans, resources, self.drift)
        self.background: Background[Comparison] = Background()
        if options.shadow or options.audit:  # a program that never closes its router still gets every log line
            weakref.finalize(self, self.background.finish, 0)

    def finish(
        self, query: Query, call: Call, outcome: Ending, seconds: float, decide_only: bool, is_pinned: bool
    ) -> Ending:
        """The outcome as its caller gets it. A pinned query says nothing about the policy, so it is only logged."""
        if not is_pinned:
            outcome = self._warned(outcome)
        self._observer.finished(outcome, seconds, decide_only)
        entry = self._decisions.entry(call.id, query, outcome, decide_only) if self._decisions else {}
        if is_pinned:
            entry["pinned"] = True
        if isinstance(outcome, Result) and not is_pinned and (mode := self._comparer.mode(outcome)):
            report = partial(self._compared, mode, query, entry, call.id)
            self.background.start(partial(self._comparer.compare, query, outcome), report)
        elif self._decisions:
            self._decisions.write(entry)
        if isinstance(outcome, Decision) and self._decisions and self._decisions.trouble:
            return replace(outcome, warnings=(*outcome.warnings, self._decisions.trouble))
        return outcome

    def _warned(self, outcome: Ending) -> Ending:
        warnings = self.drift.warnings if self.drift else ()
        if self._shadow and isinstance(outcome, Result):
            fix = "remove operations.shadow to route"
            warnings = (f"shadow mode: route '{self._shadow}' answers every query, unverified; {fix}", *warnings)
        if not warnings or isinstance(outcome, KenrouteError):
            return outcome
        if isinstance(outcome, Result):
            outcome = replace(outcome, certificate=None)  # it holds only for queries like the fitted ones
        return replace(outcome, warnings=outcome.warnings + warnings)

    def _compared(
        self, mode: str, query: Query, entry: Json, request_id: str, comparison: Comparison | KenrouteError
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
