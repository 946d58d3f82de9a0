"""Divergences between layers: of their outputs softmaxed as they are, and of their next-token distributions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_TOKENS_AT_ONCE = 16


def kl_maps(outputs: "Tensor", temperatures: Sequence[float]) -> np.ndarray:
    """[tokens, blocks, hidden] -> [temperatures, blocks, blocks], where [t, i, j] is the mean KL(p_i || p_j)."""
    maps = np.zeros((len(temperatures), outputs.shape[1], outputs.shape[1]))
    for part in outputs.split(_TOKENS_AT_ONCE):
        # In float64, since at a high temperature the divergence is a small difference of large sums.
        part = part.cpu().double().transpose(0, 1).contiguous()
        for total, temperature in zip(maps, temperatures, strict=True):
            logp = (part / temperature).log_softmax(-1).flatten(1)
            cross = (logp.exp() @ logp.T).numpy()
            total += cross.diagonal()[:, None] - cross
    return np.maximum(maps / len(outputs), 0).astype(np.float32)


def js_steps(logits: "Tensor") -> "Tensor":
    """[..., states, vocabulary] -> [..., states - 1]: the Jensen-Shannon divergence of each from the next, in nats."""

    def entropy(p: "Tensor") -> "Tensor":
        return -p.log().mul_(p).sum(-1)

    p = logits.softmax(-1).clamp_min_(1e-30)
    own = entropy(p)
    mixed = entropy((p[..., 1:, :] + p[..., :-1, :]).mul_(0.5))
    return (mixed - (own[..., 1:] + own[..., :-1]) / 2).clamp_(0, np.log(2))
