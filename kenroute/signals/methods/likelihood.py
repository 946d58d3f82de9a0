"""Signals of the answer's length and token probabilities."""

import numpy as np

from kenroute.signals.evidence import AnswerLogprobs, AnswerText, ProxyReading
from kenroute.signals.signal import AT_LEAST_ZERO, AT_MOST_ZERO, PROBABILITY, Signal


def mean_logprob(answer: AnswerLogprobs | ProxyReading, _: object) -> float:
    return float(answer.logprobs.mean())


def logprob_odds(mean: float) -> float:
    """The log-odds of a typical token. Sure answers crowd just below 0, and -0.001 differs from -0.05 only here."""
    mean = min(max(mean, -20.0), 0.0)  # OpenAI writes -9999 for a token that it calls impossible
    return float(mean - np.log(1e-6 - np.expm1(mean)))


def logprob_shape(answer: AnswerLogprobs, _: object) -> np.ndarray:
    lp = answer.logprobs
    return np.array([lp[0], lp[-1], np.exp(lp.sum()), np.exp(lp.min()), np.log1p(-lp.sum()), lp.std()])


SIGNALS = (
    Signal("mean_logprob", AnswerLogprobs, mean_logprob, 1, AT_MOST_ZERO),
    Signal("logprob_odds", AnswerLogprobs, lambda a, o: logprob_odds(mean_logprob(a, o)), 1),
    Signal("min_logprob", AnswerLogprobs, lambda a, _: a.logprobs.min(), 1, AT_MOST_ZERO),
    Signal("logprob_shape", AnswerLogprobs, logprob_shape, 0, vector=True),
    Signal("proxy_logprob", ProxyReading, mean_logprob, 1, AT_MOST_ZERO),
    Signal("cut_off", AnswerText, lambda a, _: a.finish_reason == "length", -1, PROBABILITY),
    Signal("answer_tokens", AnswerText, lambda a, _: a.tokens, -1, AT_LEAST_ZERO),
)
