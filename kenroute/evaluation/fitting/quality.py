"""Every signal's quality on rows that it was not fitted on."""

from collections.abc import Sequence

import numpy as np

from kenroute.evaluation.fitting.selection import Fit, covered
from kenroute.evaluation.fitting.statistics import quality
from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import MAP, WIDE, predict
from kenroute.records import Json
from kenroute.signals.registry import needs_of, raw_signal
from kenroute.signals.signal import PROBABILITY, Key

# Each score's name, the route whose grade it predicts, and its kind: "calibrated", "probe" or "raw".
Label = tuple[str, str, str]
Scores = dict[Label, np.ndarray]


def raw_scores(table: Table, fitted_on: Table | None = None) -> Scores:
    """Turned so that higher means more likely right. An unknown sign is learned on `fitted_on`, if that is given."""
    scores = {}
    for key, column in table.signals.items():
        signal, route = raw_signal(key.name), _judged(table, key)
        if signal.vector or route is None:
            continue
        sign = float(signal.direction)
        if not sign and fitted_on is not None and key in fitted_on.signals:
            rows = fitted_on.signals[key].present & fitted_on.routes[route].graded
            x, y = fitted_on.signals[key].values[rows, 0], fitted_on.routes[route].correct[rows]
            sign = -1.0 if rows.any() and (y - y.mean()) @ x < 0 else 1.0
        scores[str(key), route, "raw"] = np.where(column.present, (sign or 1.0) * column.values[:, 0], np.nan)
    return scores


def held_out_scores(fit: Fit, fitted_on: Table, table: Table) -> Scores:
    """On `table`: the heads, a probe on each wide feature alone, the searched decision centre, and the raw signals."""
    profile = fit.profile
    scores = {(str(k), profile.targets[k], "calibrated"): predict(head, table) for k, head in profile.chances.items()}
    for key, column in fitted_on.signals.items():
        route = _judged(fitted_on, key)
        if route not in fit.fitters or not (fit.evidence(route) and covered(fitted_on, route, [key])):
            continue
        if column.values.shape[1] > WIDE or key == MAP:
            scores[str(key), route, "probe"] = predict(fit.fitters[route].linear(route, [key]).head, table)
        if key == MAP:
            scores["searched centre", route, "probe"] = predict(fit.fitters[route].centre_head(route), table)
    return scores | raw_scores(table, fitted_on)


def pooled_scores(parts: Sequence[Scores], folds: np.ndarray) -> Scores:
    """The folds' scores as one column each. NaN where a fold has none."""
    scores: Scores = {}
    for fold, part in enumerate(parts):
        for label, values in part.items():
            scores.setdefault(label, np.full(len(folds), np.nan))[folds == fold] = values
    return scores


def calibrated(scores: Scores) -> dict[Key, np.ndarray]:
    return {Key.parse(name): values for (name, _, kind), values in scores.items() if kind == "calibrated"}


def qualities(table: Table, scores: Scores, rows: np.ndarray | bool = True) -> list[Json]:
    found = []
    for (name, route, kind), values in scores.items():
        at = table.routes[route].graded & ~np.isnan(values) & rows
        if at.any():
            figures = quality(
                values[at], table.routes[route].correct[at], table.groups[at], probability=_is_probability(name, kind)
            )
            found.append({"signal": name, "route": route, "kind": kind, **figures})
    order = list(table.routes)
    return sorted(
        found, key=lambda f: (order.index(f["route"]), f["kind"] != "calibrated", -(f["auroc"] or {}).get("value", 0))
    )


def _is_probability(name: str, kind: str) -> bool:
    if kind != "raw":
        return name != "searched centre"
    signal = raw_signal(Key.parse(name).name)
    return signal.bounds == PROBABILITY and signal.direction == 1


def _judged(table: Table, key: Key) -> str | None:
    """The route whose grade a signal speaks of."""
    route = table.direct or table.small
    if needs_of(key).source == "retrieval":
        route = next((one.name for one in table.policy.routes if one.retriever == key.scope), route)
    elif key.scope is not None:
        route = key.scope
    return None if route == table.reference else route
