"""Divergences between layers: of their outputs softmaxed as they are, and of their next-token distributions."""

from collections.abc import Sequence

import numpy as np

from kenroute.models.engine.lens import log_softmax

_TOKENS_AT_ONCE = 16


def kl_maps(outputs: np.ndarray, temperatures: Sequence[float]) -> np.ndarray:
    """[tokens, blocks, hidden] -> [temperatures, blocks, blocks], where [t, i, j] is the mean KL(p_i || p_j)."""
    blocks = outputs.shape[1]
    maps = np.zeros((len(temperatures), blocks, blocks))
    for start in range(0, len(outputs), _TOKENS_AT_ONCE):
        # In float64, since at a high temperature the divergence is a small difference of large sums.
        part = outputs[start : start + _TOKENS_AT_ONCE].swapaxes(0, 1).astype(np.float64, order="C")
        for total, temperature in zip(maps, temperatures, strict=True):
            logp = log_softmax(part / temperature).reshape(blocks, -1)
            cross = np.exp(logp) @ logp.T
            total += cross.diagonal()[:, None] - cross
    return np.maximum(maps / len(outputs), 0).astype(np.float32)


def js_steps(logits: np.ndarray) -> np.ndarray:
    """[..., states, vocabulary] -> [..., states - 1]: the Jensen-Shannon divergence of each from the next, in nats."""

    def entropy(p: np.ndarray) -> np.ndarray:
        return -(p * np.log(p)).sum(-1)

    # The floor keeps the logarithm finite, and the arithmetic clear of slow subnormal numbers.
    p = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -60))
    p /= p.sum(-1, keepdims=True)
    own = entropy(p)
    mixed = entropy((p[..., 1:, :] + p[..., :-1, :]) / 2)
    return np.clip(mixed - (own[..., 1:] + own[..., :-1]) / 2, 0, float(np.log(2)))
