"""Boosted trees as plain arrays. Serving must not import LightGBM, whose OpenMP runtime can clash with torch's."""

from dataclasses import dataclass

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(x / 2))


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
        return sigmoid(self.value[nodes].sum(axis=1)).reshape(x.shape[:-1])

    def __post_init__(self) -> None:
        """On arrays that are not trees, `predict` might never end."""
        nodes = np.arange(len(self.value))
        if any(array.shape != nodes.shape for array in (self.feature, self.threshold, self.left, self.right)):
            raise ValueError("the trees' arrays differ in length")
        children = np.array([self.left, self.right])
        leaf = (children == nodes).all(axis=0)
        fork = ((children > nodes) & (children < len(nodes))).all(axis=0)
        if not ((leaf | fork).all() and np.isin(self.roots, nodes).all() and (self.feature >= 0).all()):
            raise ValueError("the trees' nodes are wrongly linked")
