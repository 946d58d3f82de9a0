"""Fitting the classifier of `kl_signature` with LightGBM, and turning it into arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kenroute.errors import InputError
from kenroute.signals.trees import Trees

_MAX_TREES, _PATIENCE = 500, 30
_HELD_OUT = 5  # every fifth row of each label decides when to stop
# No class weights, which would distort the probabilities. One thread keeps the result the same on every machine.
_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "num_leaves": 15,
    "min_data_in_leaf": 20,
    "feature_fraction": 0.3,
    "lambda_l2": 1.0,
    "max_bin": 63,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "seed": 0,
    "verbosity": -1,
}


def fit_trees(features: np.ndarray, labels: np.ndarray) -> Trees:
    """[rows, features] and [rows] of 0 or 1 -> a classifier for label 1."""
    return trees_of(fit_booster(features, labels))


def fit_booster(features: np.ndarray, labels: np.ndarray) -> Any:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise InputError(f"fitting kl_signature needs LightGBM ({error}); install kenroute[lightgbm]") from None
    x, y = np.asarray(features, np.float32), np.asarray(labels, np.int64)
    rarer = min(y.sum(), len(y) - y.sum())
    if rarer < 2:
        raise InputError(f"kl_signature needs both right and wrong answers, and has {rarer} of one; record more rows")
    order = np.random.default_rng(0).permutation(len(y))
    held = np.concatenate([order[y[order] == label][::_HELD_OUT] for label in (0, 1)])
    kept = np.setdiff1d(order, held)
    train = lightgbm.Dataset(x[kept], y[kept], params=_SETTINGS)
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    return lightgbm.train(_SETTINGS, train, _MAX_TREES, [train.create_valid(x[held], y[held])], callbacks=[stop])


def trees_of(booster: Any) -> Trees:
    nodes: list[tuple[int, float, int, int, float]] = []

    def add(node: Mapping[str, Any]) -> int:
        own = len(nodes)
        nodes.append((0, 0.0, own, own, node.get("leaf_value", 0.0)))
        if "split_feature" in node:
            children = add(node["left_child"]), add(node["right_child"])
            nodes[own] = (node["split_feature"], node["threshold"], *children, 0.0)
        return own

    roots = [add(tree["tree_structure"]) for tree in booster.dump_model()["tree_info"]]
    return Trees(np.array(roots), *(np.array(column) for column in zip(*nodes, strict=True)))
