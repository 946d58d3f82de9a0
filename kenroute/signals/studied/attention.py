"""Signals of attention weights: RAUQ as GLU's code has it, and the query's attention-weighted surprisal."""

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AnswerAttention, QueryAttention
from kenroute.signals.signal import AT_LEAST_ZERO, Signal

_FLOOR = 1e-12


class RauqOptions(Options):
    alpha: float = Field(0.2, ge=0, le=1)


def rauq(answer: AnswerAttention, options: RauqOptions) -> float:
    depth, p = len(answer.previous), np.exp(answer.logprobs.astype(np.float64))
    middle = answer.previous[depth // 3 : 2 * depth // 3 + 1]
    attention = middle[np.arange(len(middle)), middle.sum(axis=2).argmax(axis=1)]  # [layers, steps - 1]
    confidence = [np.full(len(middle), p[0])]
    for p_t, a_t in zip(p[1:], attention.T, strict=True):
        confidence.append(options.alpha * p_t + (1 - options.alpha) * a_t * confidence[-1])
    return float(abs(np.log(np.maximum(confidence, _FLOOR)).mean(axis=0).min()))


def query_attention_surprisal(query: QueryAttention, _: Options) -> float:
    return float(abs(query.received @ query.logprobs) / max(query.received.sum(), _FLOOR))


SIGNALS = (
    Signal("rauq", AnswerAttention, rauq, -1, AT_LEAST_ZERO, RauqOptions),
    Signal("query_attention_surprisal", QueryAttention, query_attention_surprisal, -1, AT_LEAST_ZERO),
)
