"""Picks policies on fitting rows, and tries them on rows that played no part in the choice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kenroute.cascades.plan import Plan
from kenroute.errors import InputError
from kenroute.evaluation.fitting.checks import Checks
from kenroute.evaluation.fitting.quality import Scores, held_out_scores, pooled_scores
from kenroute.evaluation.fitting.selection import Fit, TreeFit, fit_profile
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.candidates import Candidates, arrange, candidates, gated
from kenroute.evaluation.search.contenders import Contenders
from kenroute.evaluation.search.design import Designer
from kenroute.evaluation.search.finishing import finished, marking_verified, with_routes
from kenroute.evaluation.search.replay import replay
from kenroute.evaluation.search.search import Search, screened
from kenroute.evaluation.search.simulation import Outcomes, Predictions, Simulation
from kenroute.evaluation.search.targets import Target
from kenroute.fitting.heads import predict
from kenroute.policies.schema import Policy, Route
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key, routes_of

_ALL_SUBSETS = 4  # routes
_DESIGN_ROWS = 4000
_BUDGETS = np.r_[np.linspace(0.05, 1, 20), 1.1, 1.2, 1.35, 1.5, 1.75, 2, 3]  # times the large route's mean cost


@dataclass(frozen=True)
class Tried:
    """What one policy did on a table's rows."""

    outcomes: Outcomes
    seconds: np.ndarray
    called: np.ndarray  # [rows, routes], whether each was asked

    def calls(self, table: Table) -> dict[str, float]:
        return dict(zip(table.routes, self.called.mean(axis=0).tolist(), strict=True))


@dataclass(frozen=True)
class Trial:
    """What policies that were picked elsewhere did on a table's rows."""

    picks: Mapping[str, Tried]
    curves: Mapping[str, Sequence[Outcomes]]  # one policy for each budget
    scores: Scores


class Picker:
    def __init__(self, table: Table, given: Profile | None, *, keep_routes: bool, refit: bool = False) -> None:
        """A given profile that has seen these rows is fitted again for its out-of-fold values, or `refit` anew."""
        self.table, self.keep_routes = table, keep_routes
        self.fit = _fit(table, given, refit)
        self.profile, self._checks = self.fit.profile, Checks(table, self.fit)
        own = self._as_written()
        if not keep_routes:
            self.candidates, grids = self._proposed(own)
        elif own:
            self.candidates, grids = len(own), [own]
        else:
            raise InputError(
                "the policy reads a signal that the run does not hold or that cannot be fitted; record and "
                "calibrate it, or leave out --keep-routes" + "".join(f". In one fit, {n}" for n in self.fit.notes)
            )
        self.search = Search(table, self.fit.left_out, [replace(one, plan=self._guarded(one.plan)) for one in grids])

    def _proposed(self, own: Candidates | None) -> tuple[int, list[Candidates]]:
        """How many policies were considered, and those worth measuring on all rows."""
        table, left_out = self.table, self.fit.left_out
        contenders = Contenders(table, left_out)
        found = candidates(table, self.profile, left_out, _few_routes(table, contenders))
        count, grids = sum(map(len, found)), [*screened(table, left_out, found)]
        is_hosted = any(not table.policy.in_process(route.model) for route in table.policy.routes)
        if len(contenders.routes) > 1 and (is_hosted or len(table.routes) > _ALL_SUBSETS):
            designer = Designer(self._checks, contenders)
            scout = designer if len(table) < 2 * _DESIGN_ROWS else self._scout(contenders)
            grids += designer.grids(scout.designs())
            count += scout.tried
            grids += [own] if own else []
        return count, grids

    def _guarded(self, plan: Plan) -> Plan:
        """The user's abstaining routes stay as they are written."""
        guards = [route for route in self.table.run.policy.routes if route.abstain]
        return with_routes(plan, guards, self.table) if guards else plan

    def alone(self, route: str) -> Policy:
        policy = self.table.policy.changed(routes=(gated(self.table.policy.route(route)),))
        return self._guarded(Plan(policy, self.profile)).policy

    def finished(self, policy: Policy) -> Policy:
        return policy if self.keep_routes else finished(policy, self._checks)

    def marked(self, policy: Policy) -> Policy:
        return marking_verified(policy, self._checks)

    def profile_for(self, policy: Policy) -> Profile:
        """The profile, with the heads that this policy's arrangement adds to it."""
        return self._checks.fit_for(policy).profile

    def predictions(self, table: Table, policy: Policy) -> dict[Key, np.ndarray]:
        table = table.with_opinions(policy)
        scopes, found = {route.name for route in policy.routes}, {}
        for key, head in self.profile_for(policy).heads.items():
            if key.scope is None or routes_of(key)[0] in scopes:
                found[key] = predict(head, table)
        return found

    def simulate(self, policies: Iterable[Policy], table: Table) -> list[Simulation]:
        found, known = [], dict[str, Predictions]()  # by arrangement: thresholds change no prediction
        for policy in policies:
            name = str([(route.name, route.second_opinions, route.verify.names()) for route in policy.routes])
            if name not in known:
                known[name] = self.predictions(table, policy)
            found.append(Simulation(Plan(policy, self.profile_for(policy)), table, known[name], {}))
        return found

    def replay(self, policy: Policy, table: Table) -> tuple[Outcomes, np.ndarray]:
        return replay(policy, self.profile_for(policy), table)

    def tried(self, policy: Policy, table: Table, *, by_loop: bool = True) -> Tried:
        simulation = self.simulate([policy], table)[0]
        outcomes, seconds = self.replay(policy, table) if by_loop else (simulation.outcomes(), np.zeros(len(table)))
        return Tried(outcomes, seconds, simulation.called())

    def promised(self, policy: Policy, cross_fitted: Tried) -> Tried:
        """The bill is this very policy's, by left-out predictions: the folds' policies may cost more or less.

        Its own quality is flattered by having been picked, so the folds' stands wherever that is lower.
        """
        fit = self._checks.fit_for(policy)
        simulation = Simulation(Plan(policy, fit.profile), self.table, fit.left_out, {})
        own, folds = simulation.outcomes(), cross_fitted.outcomes
        if folds.score(self.table).sum() < own.score(self.table).sum():
            own = replace(own, route=folds.route, correct=folds.correct)
        return Tried(own, cross_fitted.seconds, simulation.called())

    def _scout(self, contenders: Contenders) -> Designer:
        """On a large run, designs are grown on a sample, and only the best of them are measured on all rows."""
        sample = self.table.groups <= np.sort(self.table.groups)[_DESIGN_ROWS]
        left_out = {key: values[sample] for key, values in self.fit.left_out.items()}
        return Designer(Checks(self.table.take(sample), Fit(self.profile, left_out)), contenders)

    def _as_written(self) -> Candidates | None:
        written = {route.name for route in self.table.run.policy.routes}
        policy = self.table.policy.changed(routes=tuple(r for r in self.table.policy.routes if r.name in written))
        fit = self._checks.fit_for(policy)
        found = arrange(self.table, fit.profile, fit.left_out, policy.routes)
        return found and replace(found, predictions=fit.left_out)

    def picks(self, target: Target) -> dict[str, Policy]:
        """The cheapest policy as good as the large route, the best for no more than its cost, and the target's."""
        cost = self.table.large_cost
        targets = {
            "match": target.matching(self.table),
            "same_cost": Target(max_cost=cost, max_abstain=target.max_abstain),
        }
        if target.given() and target.max_error is None:
            targets["target"] = target
        return {name: self.finished(self.search.policy(one.pick(self.search)[0])) for name, one in targets.items()}

    def try_on(self, table: Table, target: Target) -> Trial:
        curves = {
            "routed": self._curve(self.search, target.max_abstain),
            "never_abstaining": self._curve(self.search, 0),
        }
        small, large = (table.policy.route(name) for name in (self.table.small, self.table.large))
        alone = [gated(small, "internal_confidence"), gated(large)]
        if small is not large and (baseline := arrange(self.table, self.profile, self.fit.left_out, alone)):
            curves["internal_confidence"] = self._curve(Search(self.table, {}, [baseline]), None)
        policies = {policy.hash: policy for curve in curves.values() for policy in curve}
        simulations = self.simulate(policies.values(), table)
        outcomes = dict(zip(policies, map(Simulation.outcomes, simulations), strict=True))
        # The loop takes a millisecond a row, so it is kept for the picks that a report can lead with.
        leading = ("match", target.leading)
        return Trial(
            {name: self.tried(policy, table, by_loop=name in leading) for name, policy in self.picks(target).items()},
            {name: [outcomes[policy.hash] for policy in curve] for name, curve in curves.items()},
            held_out_scores(self.fit, self.table, table),
        )

    def _curve(self, search: Search, max_abstain: float | None) -> list[Policy]:
        unit = self.table.large_cost
        return [search.policy(Target(max_cost=b * unit, max_abstain=max_abstain).pick(search)[0]) for b in _BUDGETS]


def pooled(trials: Sequence[Trial], folds: np.ndarray) -> Trial:
    """The folds' trials as one, with the rows in their first order."""
    order = np.argsort(np.argsort(folds, kind="stable"))

    def joined(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)[order]
        return type(parts[0])(*(joined([getattr(part, name) for part in parts]) for name in vars(parts[0])))

    picks = {name: joined([trial.picks[name] for trial in trials]) for name in trials[0].picks}
    curves = {}
    for name in trials[0].curves:
        if all(name in trial.curves for trial in trials):
            curves[name] = [joined(parts) for parts in zip(*(trial.curves[name] for trial in trials), strict=True)]
    return Trial(picks, curves, pooled_scores([trial.scores for trial in trials], folds))


def _few_routes(table: Table, contenders: Contenders) -> list[Route]:
    """Those to try in every arrangement, in the policy's order. Hosted models are mostly left to the designer."""
    routes, policy = table.policy.routes, table.policy
    is_pool = all(not policy.in_process(route.model) and not route.retriever for route in routes)
    wanted = [table.large, *(route.name for route in routes if route.retriever), *([] if is_pool else [table.direct])]
    wanted += [*contenders.drafters, *contenders.ranked] if contenders.routes else []
    chosen = [name for name in dict.fromkeys(wanted) if name][: 2 if is_pool else _ALL_SUBSETS]
    return [route for route in routes if route.name in chosen]


def _fit(table: Table, given: Profile | None, refit: bool) -> Fit:
    named = any("kl_signature" in route.verify.names() for route in table.policy.routes)
    trees: TreeFit = "left out too" if named else "no"
    seen = given is not None and np.isin(table.groups, given.questions).any()
    if given is None or (seen and refit):
        return fit_profile(table, trees=trees)
    fit = fit_profile(table, like=given, trees=trees) if seen else Fit()
    direct = {key: predict(head, table) for key, head in given.heads.items() if key not in fit.left_out}
    return replace(fit, profile=given, left_out=direct | fit.left_out)
