"""LogTokU (Ma et al. 2025), as GLU's code has it: the largest raw logits are the evidence of a Dirichlet."""

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AnswerLogits
from kenroute.signals.methods.glu import MAX_TOP_K
from kenroute.signals.signal import AT_MOST_ZERO, Signal


class LogTokUOptions(Options):
    top_k: int = Field(10, ge=2, le=MAX_TOP_K)
    worst_tokens: int = Field(10, ge=1)


def token_reliability(top_logits: np.ndarray) -> np.ndarray:
    """[steps, k] raw logits -> [steps]"""
    from scipy.special import digamma

    evidence, k = np.maximum(top_logits.astype(np.float64), 0), top_logits.shape[1]
    total = evidence.sum(axis=1)
    gaps = digamma(total + 1)[:, None] - digamma(evidence + 1)
    aleatoric = (evidence * gaps).sum(axis=1) / np.maximum(total, 1e-10)
    return -np.where(total < 1e-10, np.log(k), aleatoric * k / (total + k))


def logtoku(answer: AnswerLogits, options: LogTokUOptions) -> float:
    return float(np.sort(token_reliability(answer.top_logits[:, : options.top_k]))[: options.worst_tokens].mean())


SIGNALS = (Signal("logtoku", AnswerLogits, logtoku, 1, AT_MOST_ZERO, LogTokUOptions),)
