"""Boosted trees as plain arrays. Serving must not import LightGBM, whose OpenMP runtime can clash with torch's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np


@dataclass(frozen=True)
class Trees:
    """A binary classifier. The nodes of all trees are numbered together, a child always after its parent.

    A leaf is its own left and right child. A row goes left where its feature is at most the threshold.
    """

    roots: np.ndarray  # [trees]
    feature: np.ndarray  # [nodes], as are the rest
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray  # log-odds, summed over the leaves that a row reaches

    def predict(self, x: np.ndarray) -> np.ndarray:
        """[..., features] -> [...], the probability of label 1."""
        rows = np.reshape(x, (-1, x.shape[-1]))
        nodes = np.broadcast_to(self.roots, (len(rows), len(self.roots)))
        while (self.left[nodes] != nodes).any():
            low = np.take_along_axis(rows, self.feature[nodes], axis=1) <= self.threshold[nodes]
            nodes = np.where(low, self.left[nodes], self.right[nodes])
        return (0.5 * (1 + np.tanh(self.value[nodes].sum(axis=1) / 2))).reshape(x.shape[:-1])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Trees":
        """Raises ValueError for arrays that are not trees, on which `predict` might never end."""
        trees = cls(**{field.name: arrays[field.name] for field in fields(cls)})
        nodes = np.arange(len(trees.value))
        if any(array.shape != nodes.shape for array in (trees.feature, trees.threshold, trees.left, trees.right)):
            raise ValueError("the trees' arrays differ in length")
        leaf = (trees.left == nodes) & (trees.right == nodes)
        fork = (np.minimum(trees.left, trees.right) > nodes) & (np.maximum(trees.left, trees.right) < len(nodes))
        if not ((leaf | fork).all() and np.isin(trees.roots, nodes).all() and (trees.feature >= 0).all()):
            raise ValueError("the trees' nodes are wrongly linked")
        return trees
