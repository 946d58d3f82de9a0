"""The figures of a report, from held-out rows."""

from collections.abc import Sequence

import numpy as np

from kenroute.cascades.plan import ADVANTAGES
from kenroute.evaluation.fitting.quality import calibrated, qualities
from kenroute.evaluation.fitting.statistics import (
    Bootstrap,
    first_reach,
    gap_recovered,
    interval,
    ranked,
    ratio,
    reliability,
)
from kenroute.evaluation.reports.figures import Compared, Curve, Figures, Pick, RandomMix, Summary
from kenroute.evaluation.reports.mixes import best_mix, best_mix_scores
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.losses import usual_loss
from kenroute.evaluation.search.picking import Trial, Tried
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.policies.schema import Policy
from kenroute.records import Json
from kenroute.signals.signal import Key


class Scorecard:
    """Sets any policy's outcomes beside the large route's, on some of a table's rows."""

    def __init__(self, table: Table, rows: np.ndarray | bool = True) -> None:
        self._table, self._rows = table, np.broadcast_to(rows, len(table))
        self.draws = Bootstrap(table.groups[self._rows])
        self._routes = {name: self._means([r.cost, r.score]).T for name, r in table.routes.items()}
        self._large_cost, self._large_right = self._routes[table.large]

    def of_pick(self, policy: Policy, tried: Tried) -> Pick:
        reads = any(name in ADVANTAGES for route in policy.routes for name in route.signal_names)
        return Pick(
            **vars(self._compared(tried.outcomes)),
            routes=[one.model_dump(exclude_unset=True, exclude={"generation"}, mode="json") for one in policy.routes],
            cost_weight=policy.gate.cost_weight if reads else None,
            calls=tried.calls(self._table),
            waits=interval(self._means([tried.called.sum(axis=1) > 1])[:, 0]),
        )

    def _compared(self, outcomes: Outcomes) -> Compared:
        cost, right = self._means([outcomes.cost, outcomes.score(self._table)]).T
        mixed = best_mix_scores(list(self._routes.values()), cost[:, None])[:, 0]
        points = {name: (float(point[0, 0]), float(point[1, 0])) for name, point in self._routes.items()}
        shares = best_mix(points, float(cost[0]))
        mix_cost = sum(share * points[name][0] for name, share in shares.items())
        mix = RandomMix(shares, mix_cost, interval(mixed), interval(mixed - self._large_right))
        return Compared(**vars(self.of(outcomes)), over_mixing=interval(right - mixed), random_mix=mix)

    def of(self, outcomes: Outcomes) -> Figures:
        answered, checked = outcomes.route >= 0, outcomes.checked(self._table)
        columns = [outcomes.cost, outcomes.correct, ~answered, outcomes.escalated, checked, checked & ~outcomes.correct]
        score, cost, right, abstained, escalated, graded, wrong = self._means([outcomes.score(self._table), *columns]).T
        taken = outcomes.route[self._rows]
        return Figures(
            quality=interval(right),
            gain=interval(score - self._large_right),
            cost=interval(cost),
            cost_share=interval(ratio(cost, self._large_cost)),
            saving_per_1000=interval(1000 * (self._large_cost - cost)),
            error=interval(ratio(wrong, graded)),
            abstained=interval(abstained),
            escalated=interval(escalated),
            mix={name: float((taken == number).mean()) for number, name in enumerate(self._routes)},
        )

    def points(self, curve: Sequence[Outcomes]) -> list[Figures]:
        distinct = {(one.route.tobytes(), one.cost.tobytes()): one for one in curve}
        return [self.of(one) for one in distinct.values()]

    def frontier(self, curve: Sequence[Outcomes]) -> Curve:
        """A point between two neighbouring policies is reached by mixing them at random."""
        costs, rights = self._means([one.cost for one in curve]), self._means([one.score(self._table) for one in curve])
        goal = self._large_right - usual_loss(self._table)
        rising = np.maximum.accumulate(costs, axis=1)
        match = np.array([first_reach(*draw) for draw in zip(rising, rights, goal, strict=True)])
        at_cost = [
            np.interp(c, x, y, left=np.nan)
            for c, x, y in zip(self._large_cost * (1 + 1e-6), rising, rights, strict=True)
        ]
        lift = rights - best_mix_scores(list(self._routes.values()), costs)
        # Below the small route's cost a policy only declines, which is not the question.
        within = (costs[0] <= self._large_cost[0] * 1.02) & (costs[0] >= self._routes[self._table.small][0, 0] * 0.98)
        return Curve(
            cost_to_match=interval(ratio(match, self._large_cost)),
            gain_at_same_cost=interval(np.array(at_cost) - self._large_right),
            gain_over_mixing=interval(lift[:, within if within.any() else [-1]].mean(axis=1)),
        )

    def summary(self, trial: Trial) -> Summary:
        return Summary(
            **vars(self.frontier(trial.curves["routed"])),
            rows=int(self._rows.sum()),
            never_abstaining=self.frontier(trial.curves["never_abstaining"]),
            picks={name: self._compared(tried.outcomes) for name, tried in trial.picks.items()},
            always={name: self.of(always(self._table, name)) for name in self._routes},
            oracle=self.of(oracle(self._table)),
            signals=qualities(self._table, trial.scores, self._rows),
        )

    def _means(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return self.draws.means(np.array([column[self._rows] for column in columns], float))


def by_application(table: Table) -> dict[str, Scorecard]:
    apart = table.by_application
    return {name: Scorecard(table, apart[name]) for name in sorted(apart)} if len(apart) > 1 else {}


def always(table: Table, name: str) -> Outcomes:
    columns = table.routes[name]
    larger = table.policy.model_of(name) != table.policy.model_of(table.small)
    route = np.where(columns.graded, list(table.routes).index(name), -1)
    return Outcomes(route, columns.correct, columns.cost, columns.graded & larger)


def oracle(table: Table) -> Outcomes:
    """Knows the grades: takes the cheapest route that is right, or else the cheapest."""
    each = [always(table, name) for name in table.routes]
    penalty = 1 + max(one.cost.max() for one in each)
    best = np.argmin([one.cost + penalty * (3 - one.score(table) - (one.route >= 0)) for one in each], axis=0)
    columns = zip(*(vars(one).values() for one in each), strict=True)
    return Outcomes(*(np.array(column)[best, np.arange(len(table))] for column in columns))


def latency(table: Table, seconds: np.ndarray) -> dict[str, Json]:
    """Each query's share of the recording's batches. Logged answers have no time, so with any there is no figure."""
    if any(row.outcomes for row in table.rows):
        return {}
    series = {"policy": seconds}
    for name, route in table.routes.items():
        times = [sum(table.run.seconds[row.query].get(unit, 0.0) for unit in route.work) for row in table.rows]
        series[f"always {name}"] = np.array(times)[route.graded]
    return {
        name: {"mean": float(s.mean()), "median": float(np.median(s)), "p95": float(np.quantile(s, 0.95))}
        for name, s in series.items()
        if s.any()
    }


def two_routes(table: Table, trial: Trial, draws: Bootstrap) -> list[Json]:
    """APGR and CPT between the small and the large route, by each way of ranking the queries."""
    small, large, heads = table.small, table.large, calibrated(trial.scores)
    needs = {}
    if (own := heads.get(Key("route_confidence", small))) is not None:
        needs["predicted gain"] = heads.get(Key("route_confidence", large), 1.0) - own
    shown = ("internal_confidence", "first_token_entropy", "glu", "mean_logprob")
    for (name, route, kind), values in trial.scores.items():
        if route == small and (kind == "calibrated" or Key.parse(name).name in shown):
            needs[name] = -values
    weak, strong = table.routes[small].correct, table.routes[large].correct
    # A query that cannot be scored fails its condition, and so goes to the large route.
    return [
        {"by": name, **gap_recovered(np.nan_to_num(need, nan=np.inf), weak, strong, draws)}
        for name, need in needs.items()
        if small != large
    ]


def confidence_curves(table: Table, trial: Trial) -> tuple[dict[str, list[Json]], dict[str, list[Json]]]:
    """By signal: its reliability, and its risk against coverage."""
    bins, risks = {}, {}
    for (name, route, kind), values in trial.scores.items():
        rows = table.routes[route].graded & ~np.isnan(values)
        scores, correct = values[rows], table.routes[route].correct[rows]
        if rows.any() and kind == "calibrated":
            bins[name] = reliability(scores, correct)
        if rows.any() and (kind == "calibrated" or Key.parse(name).name in ("glu", "mean_logprob")):
            risk = 1 - ranked(scores, correct.astype(float)).cumsum() / np.arange(1, len(scores) + 1)
            kept = np.unique(np.ceil(np.linspace(0.04, 1, 49) * len(scores)).astype(int).clip(1, len(scores)))
            risks[name] = [{"coverage": float(k / len(scores)), "error": float(risk[k - 1])} for k in kept]
    return bins, risks
