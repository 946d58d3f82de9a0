"""What follows a request in production: the log, feedback, shadow mode, audits and the drift warning."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kenroute.errors import InputError, KenrouteError
from kenroute.records import Decision, Json, Result
from kenroute.router.operations.background import Background
from kenroute.router.operations.comparisons import Comparer, Comparison
from kenroute.router.operations.decision_log import DecisionLog, add_comparison, line_of, request_line
from kenroute.router.operations.drift import DriftWatch
from kenroute.router.operations.requests import (
    Ended,
    Ending,
    Observer,
    at_the_baseline,
    checked_feedback,
    dearest_model,
)
from kenroute.router.plans import Plans
from kenroute.router.resources import Resources
from kenroute.signals.signal import Key

_log = logging.getLogger(__name__)


class Operator:
    """Is told of each request once it is over."""

    def __init__(self, plans: Plans, resources: Resources, observers: Sequence[Observer]) -> None:
        options, profile = plans.policy.operations, plans.own.profile
        self._policy, self._observers, self._shadow = plans.policy, observers, options.shadow
        self._baseline = dearest_model(self._policy)
        self.drift = DriftWatch(profile, options.drift, self._predicted) if profile else None
        self._decisions = DecisionLog(options.log) if options.log else None
        self.comparer = Comparer(plans, resources, self.drift)
        self.background: Background[Comparison] = Background()
        if options.shadow or options.audit:  # a program that never closes its router still gets every log line
            weakref.finalize(self, self.background.finish, 0)

    def finish(self, request: Ended) -> Ending:
        """The outcome as its caller gets it. A pinned query says nothing about the policy, so it is only logged."""
        if not request.is_pinned and (warned := self._warned(request.outcome)) is not request.outcome:
            request = replace(request, outcome=warned)
        outcome, line = request.outcome, {}
        for observer in self._observers:
            observer.finished(request)
        if self._decisions:
            baseline = at_the_baseline(request, self._baseline, self._policy.models[self._baseline])
            line = request_line(request, baseline, text=self._policy.operations.log_text)
        if isinstance(outcome, Result) and not request.is_pinned and (mode := self.comparer.mode(outcome)):
            report = partial(self._compared, mode, line, request.id)
            self.background.start(partial(self.comparer.compare, request.query, outcome), report)
        elif self._decisions:
            self._decisions.write(line)
        if isinstance(outcome, KenrouteError) and request.account:
            request.account.tell(partial(self._billed, request))
        if isinstance(outcome, Decision) and self._decisions and self._decisions.trouble:
            return replace(outcome, warnings=(*outcome.warnings, self._decisions.trouble))
        return outcome

    def rate(self, request_id: object, score: object) -> None:
        request_id, score = checked_feedback(request_id, score)
        if not (self._decisions or any(observer.keeps_feedback for observer in self._observers)):
            raise InputError("feedback has nowhere to be kept; set operations.log in the policy, or serve with --learn")
        for observer in self._observers:
            observer.rated(request_id, score)
        if self._decisions:
            self._decisions.write(line_of("feedback", request_id, score=score))
            if self._decisions.trouble:
                raise KenrouteError(self._decisions.trouble, retryable=True)

    def _billed(self, request: Ended, cost: float) -> None:
        for observer in self._observers:
            observer.billed(request, cost)
        if self._decisions:
            self._decisions.write(line_of("bill", request.id, cost={"total": cost, "unit": self._policy.cost_unit}))

    def _predicted(self, key: Key, value: float) -> None:
        for observer in self._observers:
            observer.predicted(key, value)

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

    def _compared(self, mode: str, line: Json, request_id: str, comparison: Comparison | KenrouteError) -> None:
        """The request's line has waited for this, so that the log holds one line a request."""
        for observer in self._observers:
            observer.compared(mode, comparison)
        if mode == "audit" and isinstance(comparison, Comparison) and comparison.agrees is False:
            _log.info("the audit disagrees with route '%s' on request %s", comparison.cheap_route, request_id)
        if self._decisions:
            add_comparison(line, mode, comparison, self._policy)
            self._decisions.write(line)
