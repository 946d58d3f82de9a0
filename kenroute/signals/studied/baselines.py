"""The papers' baselines: LogTokU and RAUQ as GLU's code has them, P(True), and attention-weighted surprisal."""

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.evidence import AnswerAttention, AnswerLogits, QueryAttention, TrueFalseLogits
from kenroute.signals.methods.glu import TopKOptions
from kenroute.signals.methods.internal_confidence import p_yes_map
from kenroute.signals.signal import AT_LEAST_ZERO, AT_MOST_ZERO, PROBABILITY, Signal
from kenroute.signals.templates import QueryAndAnswerTemplate

_FLOOR = 1e-12


def token_reliability(top_logits: np.ndarray) -> np.ndarray:
    """[steps, k] raw logits -> [steps]"""
    from scipy.special import digamma

    evidence, k = np.maximum(top_logits.astype(np.float64), 0), top_logits.shape[1]
    total = evidence.sum(axis=1)
    gaps = digamma(total + 1)[:, None] - digamma(evidence + 1)
    aleatoric = (evidence * gaps).sum(axis=1) / np.maximum(total, 1e-10)
    return -np.where(total < 1e-10, np.log(k), aleatoric * k / (total + k))


def logtoku(answer: AnswerLogits, options: TopKOptions) -> float:
    """Ma et al. 2025: the largest raw logits are the evidence of a Dirichlet."""
    return float(np.sort(token_reliability(answer.top_logits[:, : options.top_k]))[: options.worst_tokens].mean())


class TrueFalsePrompt(Options):
    system: str = "Judge whether the proposed answer is correct. Reply with one word: True or False."
    user: QueryAndAnswerTemplate = "Question: {query}\nProposed answer: {answer}\nTrue or False?"


class PTrueOptions(Options):
    prompt: TrueFalsePrompt = TrueFalsePrompt()
    words: tuple[str, str] = ("True", "False")


def p_true(logits: TrueFalseLogits, _: Options) -> float:
    """Renormalised over the two words, since a small model often starts its reply with neither."""
    margin = np.logaddexp.reduce(logits.true) - np.logaddexp.reduce(logits.false)
    return float(p_yes_map(margin))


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
    Signal("logtoku", AnswerLogits, logtoku, 1, AT_MOST_ZERO, TopKOptions),
    Signal("p_true", TrueFalseLogits, p_true, 1, PROBABILITY, PTrueOptions),
    Signal("rauq", AnswerAttention, rauq, -1, AT_LEAST_ZERO, RauqOptions),
    Signal("query_attention_surprisal", QueryAttention, query_attention_surprisal, -1, AT_LEAST_ZERO),
)
