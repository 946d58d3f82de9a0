"""How well a score tells right answers from wrong ones. Intervals are 95%, and count repeats of a question once."""

from typing import Any, TypedDict

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm, rankdata

from kenroute.records import Json

BINS = 10
_Z = float(norm.ppf(0.975))


class Interval(TypedDict):
    """Each is a float, or None where the figure is undefined or infinite, such as a cost never reached."""

    value: Any
    low: Any
    high: Any


def auroc(scores: np.ndarray, correct: np.ndarray, groups: np.ndarray) -> Interval | None:
    """With DeLong's interval, clustered by group and taken on the logit scale. None if all grades are the same."""
    right, wrong = int(correct.sum()), int((~correct).sum())
    if not right or not wrong:
        return None
    ranks, placed = rankdata(scores), np.zeros(len(scores))
    placed[correct] = (ranks[correct] - rankdata(scores[correct])) / wrong
    placed[~correct] = 1 - (ranks[~correct] - rankdata(scores[~correct])) / right
    value = float(placed[correct].mean())
    influence = (placed - value) / np.where(correct, right, wrong)
    error = np.sqrt((np.bincount(np.unique(groups, return_inverse=True)[1], influence) ** 2).sum())
    if min(right, wrong) < 2:
        return {"value": value, "low": 0.0, "high": 1.0}
    if not 0 < value < 1:  # perfect separation has no variance, so fall back on the rule of three
        slack = min(3 / min(right, wrong), 1.0)
        return {"value": value, "low": max(value - slack, 0.0), "high": min(value + slack, 1.0)}
    low, high = expit(logit(value) + np.array([-_Z, _Z]) * error / (value * (1 - value)))
    return {"value": value, "low": float(low), "high": float(high)}


def ranked(scores: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Quality from the highest score down, averaged within ties."""
    _, tie, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    return np.repeat(np.bincount(tie, quality) / counts, counts)


def prr(scores: np.ndarray, correct: np.ndarray) -> float | None:
    """Prediction-rejection ratio: 0 for rejecting at random, 1 for rejecting the wrong answers first."""
    quality, kept = correct.astype(float), np.arange(1, len(correct) + 1)
    if quality.min() == quality.max():
        return None
    area, oracle = ((ranked(by, quality).cumsum() / kept).mean() for by in (scores, quality))
    return float((area - quality.mean()) / (oracle - quality.mean()))


def reliability(probabilities: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    """The bins of equal width that hold any row."""
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    masks = [bins == number for number in np.unique(bins)]
    return [
        {"predicted": float(probabilities[m].mean()), "observed": float(correct[m].mean()), "rows": int(m.sum())}
        for m in masks
    ]


def quality(scores: np.ndarray, correct: np.ndarray, groups: np.ndarray, *, probability: bool) -> Json:
    """Higher scores are taken to mean more likely right. ECE and Brier are given for probabilities only."""
    area = auroc(scores, correct, groups)
    ece = brier = None
    if probability:
        ece = sum(b["rows"] * abs(b["predicted"] - b["observed"]) for b in reliability(scores, correct)) / len(scores)
        brier = float(((scores - correct) ** 2).mean())
    beats = area is not None and area["low"] > 0.5
    return {
        "rows": len(scores),
        "auroc": area,
        "prr": prr(scores, correct),
        "ece": ece,
        "brier": brier,
        "beats_chance": beats,
    }


def standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    """Of their mean, where a group's rows go together."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    return float(np.sqrt((sums**2).sum()) / len(values))


class Bootstrap:
    """Resamples whole groups. Every statistic sees the same draws, so the intervals of differences are paired."""

    def __init__(self, groups: np.ndarray, draws: int = 400) -> None:
        names, member = np.unique(groups, return_inverse=True)
        picks = np.random.default_rng(0).integers(len(names), size=(draws, len(names)))
        counts = [np.ones(len(names)), *(np.bincount(pick, minlength=len(names)) for pick in picks)]
        self.weights = np.array(counts, np.float32)[:, member]  # [1 + draws, rows]; the first is the sample itself

    def means(self, values: np.ndarray) -> np.ndarray:
        """[..., rows] -> [1 + draws, ...]"""
        totals = self.weights.sum(axis=1, dtype=np.float64)
        means = (np.asarray(values, np.float32) @ self.weights.T / totals).T
        means[0] = np.mean(values, axis=-1)  # in full precision
        return means


def interval(draws: np.ndarray) -> Interval:
    """From `Bootstrap`'s draws."""
    others = draws[1:][~np.isnan(draws[1:])]
    bounds = np.quantile(others, [0.025, 0.975], method="nearest") if len(others) else [np.nan, np.nan]
    value, low, high = (float(figure) if np.isfinite(figure) else None for figure in (draws[0], *bounds))
    return {"value": value, "low": low, "high": high}


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)


def gap_recovered(need: np.ndarray, weak: np.ndarray, strong: np.ndarray, draws: Bootstrap) -> Json:
    """APGR and CPT (arXiv 2406.18665) of sending rows to the strong route in falling order of `need`.

    APGR is the mean share of the accuracy gap that is recovered, over all shares of strong calls: 0.5 at random.
    CPT is the least share of strong calls that recovers 50% or 80% of the gap.
    """
    _, tie = np.unique(-need, return_inverse=True)
    gain, found = strong.astype(float) - weak, np.full((len(draws.weights), 3), np.nan)
    for number, weights in enumerate(draws.weights):
        calls, gained = (np.r_[0, np.bincount(tie, weights * amount).cumsum()] for amount in (1.0, gain))
        if gained[-1] > 0:
            calls, gained = calls / calls[-1], gained / gained[-1]
            found[number] = (
                np.trapezoid(gained, calls),
                first_reach(calls, gained, 0.5),
                first_reach(calls, gained, 0.8),
            )
    return {name: interval(column) for name, column in zip(("apgr", "cpt_50", "cpt_80"), found.T, strict=True)}


def first_reach(x: np.ndarray, y: np.ndarray, level: float) -> float:
    """The first x, along the line through these points, at which y reaches `level`; infinite if it never does."""
    reached = np.flatnonzero(y >= level - 1e-7)
    if not len(reached) or (at := reached[0]) == 0:
        return float(x[0]) if len(reached) else np.inf
    return float(np.interp(level, y[at - 1 : at + 1], x[at - 1 : at + 1]))
