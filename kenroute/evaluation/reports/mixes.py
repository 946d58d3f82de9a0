"""The best that can be done with no router: sending fixed shares of the queries to single routes, at random."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from kenroute.evaluation.fitting.statistics import ratio

Point = tuple[float, float]  # mean cost, and the share of right answers
_SLACK = 1e-5


def best_mix_scores(routes: Sequence[np.ndarray], costs: np.ndarray) -> np.ndarray:
    """The most that any mix of routes and declining gets right, for no more than these costs.

    Each route is [2, draws], its cost and its score. `costs` and the result are [draws, budgets].
    """
    points = [np.zeros((2, len(costs), 1)), *(point[..., None] for point in routes)]
    best = np.zeros_like(costs)
    for cost, right in points:
        best = np.where(cost <= costs * (1 + _SLACK), np.maximum(best, right), best)
    for (cost_a, right_a), (cost_b, right_b) in combinations(points, 2):
        share = ratio((costs - cost_a) * np.sign(cost_b - cost_a), np.abs(cost_b - cost_a))
        best = np.where((share >= 0) & (share <= 1), np.maximum(best, right_a + share * (right_b - right_a)), best)
    return best


def hull(points: Mapping[str, Point]) -> list[str]:
    """The routes that some best mix uses, from the cheapest to the most accurate."""
    kept: list[str] = []
    for name in sorted(points, key=lambda name: (points[name][0], -points[name][1])):
        cost, right = points[name]
        if kept and right <= points[kept[-1]][1]:
            continue
        while len(kept) > 1:
            (cost_a, right_a), (cost_b, right_b) = points[kept[-2]], points[kept[-1]]
            if (right_b - right_a) * (cost - cost_a) > (right - right_a) * (cost_b - cost_a):
                break
            kept.pop()
        kept.append(name)
    return kept


def best_mix(points: Mapping[str, Point], cost: float) -> dict[str, float]:
    """Each route's share in the best mix for this cost. What is missing from 1 is declined."""
    corners = {"": (0.0, 0.0), **points}
    names = hull(corners)
    costs = [corners[name][0] for name in names]
    shares = [float(np.interp(cost, costs, only)) for only in np.eye(len(names))]
    return {name: share for name, share in zip(names, shares, strict=True) if name and share > _SLACK}
