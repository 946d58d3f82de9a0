"""Fits the heads that depend on how routes are arranged: on a route's second opinions, and on its rivals."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from kenroute.evaluation.fitting.selection import Fit, covered, is_learnable
from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import FittedHead, Fitter, predict
from kenroute.policies.fingerprints import signal_fingerprint
from kenroute.policies.schema import Policy, Route
from kenroute.signals.signal import Key, rival_key


class Checks:
    """Extends one fit for any arrangement of its table's routes. Each head is fitted once."""

    def __init__(self, table: Table, fit: Fit) -> None:
        self.table, self.fit = table, fit
        self._fitters = {table.routes[route].graded.tobytes(): fitter for route, fitter in fit.fitters.items()}
        self._heads: dict[Hashable, FittedHead] = {}

    def fit_for(self, policy: Policy) -> Fit:
        base, table = self.fit.profile, self.table.with_opinions(policy)
        fitted: dict[Key, FittedHead] = {}
        signals = {}
        for number, route in enumerate(policy.answering):
            inputs = self._inputs(policy, route, table)
            if not (route.verify and inputs and is_learnable(table, route.name)):
                continue
            own, agreement = Key("answer_confidence", route.name), Key("agreement", route.name)
            is_as_recorded = route.second_opinions == table.policy.route(route.name).second_opinions
            wanted = {} if is_as_recorded and base.has(own) else {own: route.name}
            for rival in policy.answering[number + 1 :] if "answer_advantage" in route.verify.names() else ():
                key = rival_key(route.name, rival.name)
                is_certain = base.is_certain(key) and not table.routes[route.name].better.any()
                if not (is_certain or (is_as_recorded and key in base.heads)):
                    wanted[key] = rival.name
            fitted |= {key: self._head(table, route, name, inputs) for key, name in wanted.items()}
            if agreement in inputs:
                signals[agreement] = signal_fingerprint(policy, agreement, None)
        return self.fit.with_heads(fitted, signals) if fitted else self.fit

    def _inputs(self, policy: Policy, route: Route, table: Table) -> list[Key]:
        """What the route's recorded head reads, with what these opinions show in place of the recorded ones."""
        agreement = Key("agreement", route.name)
        inputs = [key for key in self.fit.evidence(route.name) if key != agreement and key in table.signals]
        if agreement not in table.signals:
            return inputs
        # How sure an opinion is can be read where it goes by the same name in the policy and in the run.
        names = [one.name for one in policy.opinions(route) if table.recorded_as(policy, one) == one.name]
        sureness = [Key("logprob_odds", name) for name in names]
        return [*inputs, agreement, *covered(table, route.name, sureness)]

    def _head(self, table: Table, route: Route, predicted: str, inputs: list[Key]) -> FittedHead:
        name = predicted, route.name, route.second_opinions, tuple(inputs)
        if name not in self._heads:
            if predicted == table.reference:  # it is right where the route's answer is no better
                unbeaten = replace(table.routes[predicted], correct=~table.routes[route.name].better)
                table = replace(table, routes={**table.routes, predicted: unbeaten})
            rows = table.routes[route.name].graded & table.routes[predicted].graded
            if rows.tobytes() not in self._fitters:
                self._fitters[rows.tobytes()] = Fitter(table, rows)
            is_known = all(table.signals[key].present[rows].any() for key in inputs)
            usable = inputs if is_known and is_learnable(table, predicted, rows=rows) else []
            fitted = self._fitters[rows.tobytes()].on(table).linear(predicted, usable)
            if not rows.all():
                fitted = replace(fitted, left_out=np.where(rows, fitted.left_out, predict(fitted.head, table)))
            self._heads[name] = fitted
        return self._heads[name]
