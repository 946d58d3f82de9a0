"""Reading hidden states through the model's own final norm and output head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def largest(logits: np.ndarray, k: int) -> np.ndarray:
    """[..., vocabulary] -> [..., k], falling."""
    return -np.sort(np.partition(-logits, k - 1)[..., :k])


class Lens(ABC):
    """States are numbered as transformers returns them: 0 is the embedding and `depth` is the last, already normed.
    `depth + 1` is the last block's output before that norm.
    """

    depth: int
    hidden: int
    vocabulary: int

    @abstractmethod
    def norm(self, states: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def logits(self, states: np.ndarray) -> np.ndarray:
        """[..., hidden] -> [..., vocabulary]"""

    def logits_of(self, states: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """[..., hidden] -> [..., len(tokens)]"""
        return self.logits(states)[..., list(tokens)]

    def normed(self, states: np.ndarray) -> np.ndarray:
        """[..., depth + 1, hidden] as transformers returns them -> all of them normed once."""
        return np.concatenate([self.norm(states[..., :-1, :]), states[..., -1:, :]], axis=-2)
