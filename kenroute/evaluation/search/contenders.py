"""The few routes of a pool that are worth arranging, by what each gives for its cost."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.search import GRADE_SHARE, HANDICAP
from kenroute.evaluation.search.simulation import Predictions, column
from kenroute.signals.signal import Key

_DRAFTERS = 6
_SPEAKERS = 4
_STRONGEST = 2
_MAX_TAIL = 6
_DRAFT_SHARE = 0.7  # of the best route's cost; a dearer draft cannot pay for being rejected


class Contenders:
    def __init__(self, table: Table, predictions: Predictions) -> None:
        self._table, self._predictions = table, predictions
        self.cost = {name: route.mean_cost for name, route in table.routes.items()}
        self.accuracy = {name: float(route.score.mean()) for name, route in table.routes.items()}
        self.routes = self.by_cost(route.name for route in table.policy.routes if route.retriever is None)

    def by_cost(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: (self.cost[name], -self.accuracy[name])))

    def by_accuracy(self, names: Iterable[str]) -> tuple[str, ...]:
        """The least accurate first."""
        return tuple(sorted(names, key=lambda name: (self.accuracy[name], -self.cost[name])))

    @cached_property
    def weights(self) -> np.ndarray:
        """Of cost against accuracy: from where the best route is nearly free, to where only the cheapest pay."""
        best = self.cost[self.by_accuracy(self.routes)[-1]] or self._table.cost_scale
        cheapest = min((cost for cost in self.cost.values() if cost), default=best)
        return np.geomspace(0.01 / best, max(0.1 / cheapest, 1 / best), 10)

    @cached_property
    def ranked(self) -> list[str]:
        """By how near each comes to being the best buy, at the weight that suits it most."""
        worth = np.array([self.accuracy[name] - np.r_[0, self.weights] * self.cost[name] for name in self.routes])
        behind = dict(zip(self.routes, (worth.max(axis=0) - worth).min(axis=1), strict=True))
        return sorted(self.routes, key=lambda name: (behind[name], -self.accuracy[name]))

    @cached_property
    def drafters(self) -> list[str]:
        """The routes whose answers are cheap enough to look at and throw away."""
        limit = _DRAFT_SHARE * self.cost[self.by_accuracy(self.routes)[-1]]
        reference = self._table.reference
        names = [name for name in self.ranked if name != reference and not self._table.policy.route(name).stream]
        return [name for name in names if self.cost[name] <= limit][:_DRAFTERS]

    @cached_property
    def speakers(self) -> list[str]:
        """The drafters whose text the run holds, so that they can be compared."""
        return [name for name in self.drafters if self._table.routes[name].has_text][:_SPEAKERS]

    def above(self, route: str) -> tuple[str, ...]:
        """Where a doubtful answer of this route could be sent: the strongest routes, and the next best buy."""
        better = [name for name in self.ranked if self.accuracy[name] > self.accuracy[route]]
        best_buys = self.by_cost(name for name in self.ranked[:_DRAFTERS] if name in better)
        return self.by_cost({*self.by_accuracy(better)[-_STRONGEST:], *best_buys[:1]})

    @cached_property
    def tails(self) -> list[tuple[str, ...]]:
        """Sets of routes to choose among by the prompt alone, each grown one route at a time for one weight."""
        table = self._table
        chances = {name: column(table, self._predictions, Key("route_confidence", name)) for name in self.routes}
        names = [name for name in self.routes if not np.isnan(chances[name]).all()]
        if len(names) < 2:
            return []
        chance = np.nan_to_num([chances[name] for name in names])  # [routes, rows], as are the rest
        expected = np.array([self._expected_cost(name) for name in names])
        right = GRADE_SHARE * np.array([table.routes[name].correct for name in names]) + (1 - GRADE_SHARE) * chance
        right = right + np.array([table.routes[name].better for name in names])
        cost = np.array([table.routes[name].cost for name in names])
        refused = np.array([table.routes[name].refused for name in names])
        found = []
        for weight in self.weights:
            scores, worth = np.where(refused, -np.inf, chance - weight * expected), right - weight * cost
            chosen = [int(worth.mean(axis=1).argmax())]
            best_score, best_worth = scores[chosen[0]], worth[chosen[0]]
            while len(chosen) < _MAX_TAIL:
                with_each = np.where(scores > best_score, worth, best_worth)
                gains = with_each.mean(axis=1) - best_worth.mean()
                if gains.max() <= HANDICAP / 2:
                    break
                chosen.append(int(gains.argmax()))
                best_score, best_worth = np.maximum(best_score, scores[chosen[-1]]), with_each[chosen[-1]]
            found.append(self.by_cost(names[number] for number in chosen))
        # Between two neighbouring best buys lies every cost, even where the prompt tells little.
        buys = self.by_cost({names[int(np.argmax((right - w * cost).mean(axis=1)))] for w in (0, *self.weights)})
        found += zip(buys, buys[1:], strict=False)
        return [tail for tail in dict.fromkeys(found) if len(tail) > 1]

    def _expected_cost(self, route: str) -> np.ndarray:
        predicted = column(self._table, self._predictions, Key("expected_cost", route))
        scale = self._table.cost_scale
        if self._table.routes[route].cache and np.nansum(predicted) > 0:  # it is of a cold call
            scale = self.cost[route] / np.nanmean(predicted)
        return np.where(np.isnan(predicted), self.cost[route], predicted * scale)
