"""Picks policies on fitting rows, and tries them on rows that played no part in the choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from kenroute.cascades.plan import Plan
from kenroute.errors import InputError
from kenroute.evaluation.fitting.heads import predict
from kenroute.evaluation.fitting.quality import Label, fitted_scores, raw_scores
from kenroute.evaluation.fitting.selection import Fit, Trees, fit_profile, with_quantiles
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.candidates import arrange, candidates, gated
from kenroute.evaluation.search.replay import replay
from kenroute.evaluation.search.search import Search, screened
from kenroute.evaluation.search.simulation import Outcomes, Simulation
from kenroute.evaluation.search.targets import Target
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile
from kenroute.signals.signal import Key

AGREEMENT_GOAL = 0.95  # a reference agrees with itself, so matching it outright would mean always calling it
_BUDGETS = np.r_[np.linspace(0.05, 1, 20), 1.1, 1.2, 1.35, 1.5, 1.75, 2, 3]  # times the large route's mean cost


@dataclass(frozen=True)
class Trial:
    """What policies that were picked elsewhere did on a table's rows."""

    picks: Mapping[str, Outcomes]  # replayed through the serving loop
    seconds: Mapping[str, np.ndarray]  # by pick
    curves: Mapping[str, Sequence[Outcomes]]  # one policy for each budget
    scores: Mapping[Label, np.ndarray]


class Picker:
    def __init__(self, table: Table, given: Profile | None, *, keep_routes: bool, refit: bool = False) -> None:
        """A given profile that has seen these rows is fitted again for its out-of-fold values, or `refit` anew."""
        self.table = table
        self.fit = _fit(table, given, refit)
        self.profile = self.fit.profile
        found = candidates(table, self.profile, self.fit.left_out, keep_routes=keep_routes)
        if not found:
            raise InputError(
                "the policy reads a signal that the run does not hold or that cannot be fitted; record and calibrate "
                "it, or leave out --keep-routes" + "".join(f". In one fit, {note}" for note in self.fit.notes)
            )
        self.candidates = sum(map(len, found))
        self.search = Search(table, self.fit.left_out, screened(table, self.fit.left_out, found))

    def predictions(self, table: Table) -> dict[Key, np.ndarray]:
        return {key: predict(head, table) for key, head in self.profile.heads.items()}

    def picks(self, target: Target) -> dict[str, Policy]:
        """The cheapest policy as good as the large route, the best for no more than its cost, and the target's."""
        large = self.table.routes[self.table.large]
        goal = AGREEMENT_GOAL if self.table.run.grading.reference else float(large.correct.mean())
        targets = {
            "match": Target(min_accuracy=goal, max_abstain=target.max_abstain),
            "same_cost": Target(max_cost=float(large.cost.mean()), max_abstain=target.max_abstain),
        }
        if target.given() and target.max_error is None:
            targets["target"] = target
        return {name: self.search.policy(one.pick(self.search)[0]) for name, one in targets.items()}

    def try_on(self, table: Table, target: Target) -> Trial:
        predictions = self.predictions(table)
        curves = {
            "routed": self._curve(self.search, target.max_abstain),
            "never_abstaining": self._curve(self.search, 0),
        }
        small, large = (table.policy.route(name) for name in (self.table.small, self.table.large))
        alone = [gated(small, "internal_confidence"), gated(large)]
        if small is not large and (baseline := arrange(self.table, self.profile, self.fit.left_out, alone)):
            curves["internal_confidence"] = self._curve(Search(self.table, {}, [baseline]), None)
        simulated: dict[str, Outcomes] = {}
        for policy in {policy.hash: policy for curve in curves.values() for policy in curve}.values():
            simulated[policy.hash] = Simulation(Plan(policy, self.profile), table, predictions, {}).outcomes()
        replayed = {name: replay(policy, self.profile, table) for name, policy in self.picks(target).items()}
        return Trial(
            {name: outcomes for name, (outcomes, _) in replayed.items()},
            {name: seconds for name, (_, seconds) in replayed.items()},
            {name: [simulated[policy.hash] for policy in curve] for name, curve in curves.items()},
            fitted_scores(self.fit, self.table, table) | raw_scores(table, self.table),
        )

    def _curve(self, search: Search, max_abstain: float | None) -> list[Policy]:
        unit = float(self.table.routes[self.table.large].cost.mean())
        return [search.policy(Target(max_cost=b * unit, max_abstain=max_abstain).pick(search)[0]) for b in _BUDGETS]


def pooled(trials: Sequence[Trial], folds: np.ndarray) -> Trial:
    """The folds' trials as one, with the rows in their first order."""
    order = np.argsort(np.argsort(folds, kind="stable"))

    def joined(parts: Sequence[Outcomes]) -> Outcomes:
        return Outcomes(*(np.concatenate([getattr(p, f.name) for p in parts])[order] for f in fields(Outcomes)))

    sizes, first = np.bincount(folds), trials[0]
    return Trial(
        {name: joined([trial.picks[name] for trial in trials]) for name in first.picks},
        {name: np.concatenate([trial.seconds[name] for trial in trials])[order] for name in first.seconds},
        {
            name: [joined(parts) for parts in zip(*(trial.curves[name] for trial in trials), strict=True)]
            for name in first.curves
            if all(name in trial.curves for trial in trials)
        },
        {
            label: np.concatenate(
                [t.scores.get(label, np.full(n, np.nan)) for t, n in zip(trials, sizes, strict=True)]
            )[order]
            for label in dict.fromkeys(label for trial in trials for label in trial.scores)
        },
    )


def _fit(table: Table, given: Profile | None, refit: bool) -> Fit:
    named = any("kl_signature" in route.verify.names() for route in table.policy.routes)
    trees: Trees = "left out too" if named else "no"
    seen = given is not None and np.isin(table.groups, given.questions).any()
    if given is None or (seen and refit):
        fit = fit_profile(table, trees=trees)
        return replace(fit, profile=with_quantiles(fit.profile, fit.left_out))
    fit = fit_profile(table, like=given, trees=trees) if seen else Fit()
    direct = {key: predict(head, table) for key, head in given.heads.items() if key not in fit.left_out}
    return replace(fit, profile=given, left_out=direct | fit.left_out)
