"""Fits one head: narrow signals go in as they are, and wide ones as the left-out scores of their probes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import PoissonRegressor

from kenroute.fitting.boosting import fit_trees
from kenroute.fitting.readings import Readings
from kenroute.fitting.regression import Groups, RidgeProbe, fit_logistic
from kenroute.signals.methods.internal_confidence import centre_weights
from kenroute.signals.profile import CLIP, Head, LinearHead, TreeHead, squash
from kenroute.signals.registry import needs_of, raw_signal
from kenroute.signals.signal import Key
from kenroute.signals.trees import sigmoid

WIDE = 32  # features; a block past this size is summed up by probes
MAP = Key("p_yes_map")
_OF_QUERY = ("free", "gate", "embedder")
_NOVELTY = 2.0  # times the farthest fitted row's mean square z-score
_TREE_FOLDS = 3
_LENGTH_PENALTY = 20.0  # in rows


@dataclass(frozen=True)
class Scaled:
    squashed: bool
    mean: np.ndarray
    scale: np.ndarray
    z: np.ndarray  # [rows, size], clipped; 0 where the signal is absent
    limit: float


@dataclass(frozen=True)
class Columns:
    """What one signal gives the logistic regression: `values`, which `mixing` makes from its z-scores."""

    values: np.ndarray  # [rows, columns]
    mixing: np.ndarray  # [size, columns]


@dataclass(frozen=True)
class FittedHead:
    route: str  # whose grade or cost it predicts
    head: Head
    left_out: np.ndarray  # a probability for each of the table's rows; NaN where there is none
    losses: np.ndarray | float = np.nan  # their log-loss, on the fitted rows


class Fitter:
    """Fits the heads of the routes that were graded on these rows, sharing the work on each signal."""

    def __init__(self, table: Readings, rows: np.ndarray) -> None:
        self._table, self._rows = table, rows
        self._groups = Groups(table.groups[rows])
        self._scaled: dict[Key, Scaled] = {}
        self._ridges: dict[Key, RidgeProbe] = {}
        self._columns: dict[tuple[Key, str | None], Columns] = {}
        self.centres: dict[str, tuple[int, int]] = {}  # by route: the best (position, layer) of the P(Yes) map

    def on(self, table: Readings) -> "Fitter":
        """For the same rows under other second opinions, still sharing the work on every other signal."""
        other = copy.copy(self)
        other._table = table
        return other

    def linear(self, route: str, inputs: Sequence[Key]) -> FittedHead:
        y = self._grades(route).astype(float)
        parts = [self.columns(key, route) for key in inputs]
        kinds = [
            (needs_of(key).__name__, key.scope, len(p.mixing) > WIDE) for key, p in zip(inputs, parts, strict=True)
        ]
        blocks = [kinds.index(kind) for kind, part in zip(kinds, parts, strict=True) for _ in part.values.T]
        x = np.column_stack([np.zeros((len(y), 0)), *(part.values for part in parts)])
        fit = fit_logistic(x, y, np.array(blocks), self._groups)
        head = self._head(inputs, _unmixed(parts, fit.weights[1:]), float(fit.weights[0]))
        # With no inputs, leaving a row out would only reveal its grade.
        logits = fit.left_out if inputs else np.full(len(y), fit.weights[0])
        return FittedHead(route, head, self._spread(sigmoid(logits), inputs), fit.losses)

    def length(self, lengths: np.ndarray, inputs: Sequence[Key]) -> tuple[LinearHead, np.ndarray]:
        """A head whose score is the logarithm of the mean length, and its prediction for each of the table's rows."""
        y = lengths[self._rows]
        relative = y / y.mean()
        parts = []
        for key in inputs:
            z = self.scaled(key).z
            # Lengths have a long tail, which holds most of the bill: one probe sees the usual rows, and one the tail.
            is_wide = z.shape[1] > WIDE
            parts.append(self._probes(key, [np.log(relative + 0.01), relative]) if is_wide else _as_it_is(z))
        x = np.column_stack([part.values for part in parts]).astype(float)
        fit = PoissonRegressor(alpha=_LENGTH_PENALTY / len(y), max_iter=1000).fit(x, relative)
        head = self._head(inputs, _unmixed(parts, fit.coef_), float(fit.intercept_ + np.log(y.mean())))
        return head, self._spread(fit.predict(x) * y.mean(), inputs)

    def centre_head(self, route: str) -> LinearHead:
        """Ranks rows as Internal Confidence does at the searched centre."""
        return self._head([MAP], [self.columns(MAP, route).mixing[:, -1]], 0.0)

    def trees(self, route: str, key: Key, *, left_out: bool) -> FittedHead:
        """Boosted trees on `kl_map`, at the temperature whose linear probe does best on left-out rows."""
        signal, y = self._table.signals[key], self._grades(route)
        width, z = signal.values.shape[1] // signal.shape[0], self.scaled(key).z
        starts = range(0, z.shape[1], width)
        errors = [((y - y.mean() - RidgeProbe(z[:, s : s + width], self._groups).fit(y)[1]) ** 2).sum() for s in starts]
        start = starts[int(np.argmin(errors))]
        x, folds = signal.values[self._rows, start : start + width], self._table.folds(_TREE_FOLDS)[self._rows]
        scores = np.full(len(y), np.nan)
        for fold in np.unique(folds) if left_out else ():
            scores[folds == fold] = fit_trees(x[folds != fold], y[folds != fold]).predict(x[folds == fold])
        head = TreeHead((key,), start, start + width, fit_trees(x, y))
        return FittedHead(route, head, self._spread(scores, [key]))

    def scaled(self, key: Key) -> Scaled:
        if key not in self._scaled or key.name == "agreement":  # which differs from one arrangement to the next
            column = self._table.signals[key]
            squashed = bool(np.isinf(raw_signal(key.name).bounds).sum() == 1)  # bounded on one side, long on the other
            x, present = column.values[self._rows], column.present[self._rows]
            x = squash(x) if squashed else x
            mean, scale = x[present].mean(0).astype(np.float32), x[present].std(0).astype(np.float32)
            flat = scale <= 1e-5 * np.abs(mean) + 1e-9
            scale[flat] = 1.0
            z = (x - mean) / scale
            z[~present] = 0
            limit = _NOVELTY * max(float((z**2).mean(1).max()), CLIP**2 if z.shape[1] == 1 else 1.0)
            z[:, flat] = 0
            self._scaled[key] = Scaled(squashed, mean, scale, np.clip(z, -CLIP, CLIP, out=z), round(limit, 3))
        return self._scaled[key]

    def columns(self, key: Key, route: str) -> Columns:
        z = self.scaled(key).z
        if z.shape[1] <= WIDE and key != MAP:
            return _as_it_is(z)
        # Unless a route adds a target of its own, every route's head reads the same probes.
        name = key, route if key == MAP or Key("mean_logprob", route) in self._table.signals else None
        if name not in self._columns:
            self._columns[name] = self._probes(
                key, self._targets(key, route), [self._centre(route)] if key == MAP else []
            )
        return self._columns[name]

    def _grades(self, route: str) -> np.ndarray:
        return self._table.routes[route].correct[self._rows]

    def _probes(
        self, key: Key, targets: Sequence[np.ndarray], more: Sequence[tuple[np.ndarray, np.ndarray]] = ()
    ) -> Columns:
        if key not in self._ridges:
            self._ridges[key] = RidgeProbe(self.scaled(key).z, self._groups)
        fits = [*map(self._ridges[key].fit, targets), *more]
        mixing, values = (np.column_stack(side) for side in zip(*fits, strict=True))
        spread = _deviation(values)
        return Columns(values / spread, mixing / spread)

    def _targets(self, key: Key, route: str) -> list[np.ndarray]:
        """The grade, and what goes with it: a probe learns more from them all than from a few hundred 0s and 1s."""
        table, rows, sureness = self._table, self._rows, Key("mean_logprob", route)
        grades = [columns.correct[rows] for columns in table.routes.values() if columns.graded[rows].all()]
        targets = [grade.astype(float) for grade in grades]
        before_answer = needs_of(key).stage == "when"
        if before_answer and sureness in table.signals and table.signals[sureness].present[rows].mean() > 0.5:
            targets.append(self.scaled(sureness).z[:, 0])
        return targets

    def _centre(self, route: str) -> tuple[np.ndarray, np.ndarray]:
        """Internal Confidence at the decision centre that best follows the grade, searched without the row's fold."""
        scaled, (positions, layers) = self.scaled(MAP), self._table.signals[MAP].shape
        locality = self._table.policy.options("internal_confidence").locality
        over = [np.column_stack([centre_weights(n, c, locality) for c in range(n)]) for n in (positions, layers)]
        mixing = np.kron(*over) * scaled.scale[:, None]
        scores = scaled.z @ mixing.astype(np.float32)
        spread = _deviation(scores)
        scores, y = scores / spread, self._grades(route)
        folds, values = self._table.folds(7)[self._rows], np.zeros(len(y))
        for fold in np.unique(folds):
            rest = folds != fold
            values[~rest] = scores[~rest, np.argmax(((y - y[rest].mean()) * rest) @ scores)]
        best = int(np.argmax((y - y.mean()) @ scores))
        self.centres[route] = divmod(best, layers)
        return mixing[:, best] / spread[best], values

    def _head(self, inputs: Sequence[Key], weights: Sequence[np.ndarray], bias: float) -> LinearHead:
        scaled = [self.scaled(key) for key in inputs]
        sizes = tuple(len(one.mean) for one in scaled)
        # Only the query is judged for novelty: an odd answer is what verification is for.
        watched = [needs_of(key).source in _OF_QUERY and key.scope is None for key in inputs]
        limits = tuple(one.limit if watch else None for one, watch in zip(scaled, watched, strict=True))
        squashed = np.flatnonzero([one.squashed for one in scaled for _ in one.mean]).astype(np.int32)
        arrays = ([one.mean for one in scaled], [one.scale for one in scaled], weights)
        joined = [np.concatenate([(), *parts]).astype(np.float32) for parts in arrays]
        return LinearHead(tuple(inputs), sizes, limits, bias, squashed, *joined)

    def _spread(self, values: np.ndarray, inputs: Sequence[Key]) -> np.ndarray:
        full = np.full(len(self._table), np.nan)
        full[self._rows] = values
        for key in inputs:
            full[~self._table.signals[key].present] = np.nan
        return full


def _as_it_is(z: np.ndarray) -> Columns:
    return Columns(z, np.eye(z.shape[1]))


def _deviation(columns: np.ndarray) -> np.ndarray:
    """Dividing by it turns a flat column into zeros."""
    deviation = columns.std(0)
    return np.where(deviation > 1e-9, deviation, np.inf)


def _unmixed(parts: Sequence[Columns], weights: np.ndarray) -> list[np.ndarray]:
    """Turns the weights of the regression's columns into those of each signal's z-scores."""
    split = np.split(weights, np.cumsum([part.values.shape[1] for part in parts], dtype=int))
    return [part.mixing @ own for part, own in zip(parts, split, strict=False)]


def predict(head: Head, table: Readings) -> np.ndarray:
    """A probability for each row; NaN where an input is absent."""
    if any(key not in table.signals for key in head.inputs):
        return np.full(len(table), np.nan)
    present = np.all([np.ones(len(table), bool), *(table.signals[key].present for key in head.inputs)], axis=0)
    parts = np.array_split(table.features(head.inputs), 1 + len(table) // 500)  # `predict` makes float64 copies
    return np.where(present, np.concatenate([head.predict(part) for part in parts]), np.nan)
