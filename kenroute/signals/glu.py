"""GLU (arXiv 2606.09875): token-level uncertainty, scaled by how far the hidden states wander."""

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AnswerGeometry, ProxyReading
from kenroute.signals.signal import AT_MOST_ZERO, Signal

MAX_TOP_K = 32  # logits kept per step


class GluOptions(Options):
    top_k: int = Field(10, ge=2, le=MAX_TOP_K)
    worst_tokens: int = Field(10, ge=1)


def collision_entropies(grams: np.ndarray) -> np.ndarray:
    """[layers, n, n] Gram matrices -> [layers]. The Frobenius norm and trace stand in for the eigenvalues."""
    grams = grams.astype(np.float64)
    trace = np.trace(grams, axis1=1, axis2=2)
    purity = np.divide((grams**2).sum(axis=(1, 2)), trace**2, out=np.ones_like(trace), where=trace > 0)
    return np.maximum(-np.log(purity), 0.0)


def local_reliability(top_logits: np.ndarray, worst_tokens: int) -> float:
    """R, from [steps, k] raw logits."""
    z = top_logits.astype(np.float64)
    logp = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    aleatoric = -(np.exp(logp) * logp).sum(axis=1) / np.log(2)  # bits
    epistemic = z.shape[1] / (np.logaddexp(0, z) + 1).sum(axis=1)
    return float(np.sort(-aleatoric * epistemic)[:worst_tokens].mean())


def glu(answer: AnswerGeometry, options: GluOptions) -> float:
    spread = answer.layer_entropies.mean() / (1 + np.log(len(answer.top_logits)))
    return float((1 + spread) * local_reliability(answer.top_logits[:, : options.top_k], options.worst_tokens))


SIGNALS = (
    Signal("glu", AnswerGeometry, glu, 1, AT_MOST_ZERO, GluOptions),
    Signal("proxy_glu", ProxyReading, lambda p, options: glu(p.geometry, options), 1, AT_MOST_ZERO, GluOptions),
)
