"""GLU (arXiv 2606.09875): token-level uncertainty, scaled by how far the hidden states wander."""

from typing import Literal

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AnswerGeometry, ProxyReading
from kenroute.signals.signal import AT_MOST_ZERO, Signal

MAX_TOP_K = 32  # logits kept per step


class TopKOptions(Options):
    top_k: int = Field(10, ge=2, le=MAX_TOP_K)
    worst_tokens: int = Field(10, ge=1)


class GluOptions(TopKOptions):
    """The paper's ablations."""

    layers: Literal["mean", "max"] = "mean"
    length_normalised: bool = True
    shrink_k: bool = False
    local: Literal["both", "aleatoric"] = "both"


def collision_entropies(grams: np.ndarray) -> np.ndarray:
    """[layers, n, n] Gram matrices -> [layers]. The Frobenius norm and trace stand in for the eigenvalues."""
    grams = grams.astype(np.float64)
    trace = np.trace(grams, axis1=1, axis2=2)
    purity = np.divide((grams**2).sum(axis=(1, 2)), trace**2, out=np.ones_like(trace), where=trace > 0)
    return np.maximum(-np.log(purity), 0.0)


def local_reliability(top_logits: np.ndarray, worst_tokens: int, *, evidential: bool = True) -> float:
    """R, from [steps, k] raw logits."""
    z = top_logits.astype(np.float64)
    logp = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
    aleatoric = -(np.exp(logp) * logp).sum(axis=1) / np.log(2)  # bits
    epistemic = z.shape[1] / (np.logaddexp(0, z) + 1).sum(axis=1) if evidential else 1.0
    return float(np.sort(-aleatoric * epistemic)[:worst_tokens].mean())


def glu_terms(answer: AnswerGeometry, options: GluOptions) -> tuple[float, float]:
    """The global term S and the local term R."""
    spread = answer.layer_entropies.mean() if options.layers == "mean" else answer.layer_entropies.max()
    if options.length_normalised:
        spread /= 1 + np.log(len(answer.top_logits))
    shrink = 1 + spread if options.shrink_k else 1
    top_k, worst_tokens = max(2, int(options.top_k / shrink)), max(1, int(options.worst_tokens / shrink))
    reliability = local_reliability(answer.top_logits[:, :top_k], worst_tokens, evidential=options.local == "both")
    return float(spread), reliability


def glu(answer: AnswerGeometry, options: GluOptions) -> float:
    spread, reliability = glu_terms(answer, options)
    return (1 + spread) * reliability


def glu_additive(answer: AnswerGeometry, options: GluOptions) -> float:
    """S + R, as the authors' ablation has it, although a larger S there counts in the answer's favour."""
    return sum(glu_terms(answer, options))


SIGNALS = (
    Signal("glu", AnswerGeometry, glu, 1, AT_MOST_ZERO, GluOptions),
    Signal("glu_additive", AnswerGeometry, glu_additive, 1, options=GluOptions),
    Signal("proxy_glu", ProxyReading, lambda p, options: glu(p.geometry, options), 1, AT_MOST_ZERO, GluOptions),
)
