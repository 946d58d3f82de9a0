"""Signals of the answer's length and token probabilities."""

import numpy as np

from kenroute.signals.evidence import AnswerLogprobs, AnswerText, NewWords, ProxyReading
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


def new_word_shape(new: NewWords, _: object) -> np.ndarray:
    """In a sentence, the doubt that matters is about its names and numbers, and not about how to word it."""
    logp = new.top_logits - np.logaddexp.reduce(new.top_logits, axis=1, keepdims=True)
    entropy, found = -(np.exp(logp) * logp).sum(1), []
    for chosen in (np.ones(len(logp), bool), new.is_name if new.is_name.any() else slice(None)):
        lp, spread, top = new.logprobs[chosen], entropy[chosen], new.top_logits[chosen, 0]
        found += [logprob_odds(one) for one in (lp[0], lp[:3].sum(), lp.min(), lp.mean())]
        found += [*np.log(np.array([spread[0], spread.max(), spread.mean(), len(lp)]) + 0.01), top[0], top.min()]
    return np.array([*found, new.is_name.mean()])


SIGNALS = (
    Signal("mean_logprob", AnswerLogprobs, mean_logprob, 1, AT_MOST_ZERO),
    Signal("logprob_odds", AnswerLogprobs, lambda a, o: logprob_odds(mean_logprob(a, o)), 1),
    Signal("min_logprob", AnswerLogprobs, lambda a, _: a.logprobs.min(), 1, AT_MOST_ZERO),
    Signal("logprob_shape", AnswerLogprobs, logprob_shape, 0, vector=True),
    Signal("new_word_shape", NewWords, new_word_shape, 0, vector=True),
    Signal("answer_end_state", NewWords, lambda new, _: new.end_state, 0, vector=True),
    Signal("proxy_logprob", ProxyReading, mean_logprob, 1, AT_MOST_ZERO),
    Signal("cut_off", AnswerText, lambda a, _: a.finish_reason == "length", -1, PROBABILITY),
    Signal("answer_tokens", AnswerText, lambda a, _: a.tokens, -1, AT_LEAST_ZERO),
)
