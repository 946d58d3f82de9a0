"""Reading hidden states through the model's own final norm and output head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Finisher = Callable[[Any], Any]  # from the head's output to the logits


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def largest(logits: np.ndarray, k: int) -> np.ndarray:
    """[..., vocabulary] -> [..., k], falling."""
    return -np.sort(np.partition(-logits, k - 1)[..., :k])


def fitted_finish(bare: Any, expected: Any, cap: float | None, scale: float | None, tanh: Any) -> Finisher:
    """What a model does to its head's `bare` logits: a cap, a scale either way, or nothing. For arrays or tensors."""
    options: list[Finisher] = []
    if cap:
        options.append(lambda z: tanh(z / cap) * cap)
    if scale:
        options += [lambda z: z * scale, lambda z: z / scale]
    options.append(lambda z: z)
    return min(options, key=lambda finish: float(((finish(bare) - expected) ** 2).sum()))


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
    def logits_of(self, states: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """[..., hidden] -> [..., len(tokens)]"""

    def logits(self, states: np.ndarray) -> np.ndarray:
        """[..., hidden] -> [..., vocabulary], for a model that gives `Capability.LAYERS`."""
        raise NotImplementedError

    def normed(self, states: np.ndarray) -> np.ndarray:
        """[..., depth + 1, hidden] as transformers returns them -> all of them normed once."""
        return np.concatenate([self.norm(states[..., :-1, :]), states[..., -1:, :]], axis=-2)
