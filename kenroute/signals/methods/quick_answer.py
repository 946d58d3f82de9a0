"""Readings of the position where a short answer would begin. No token is decoded."""

import numpy as np

from kenroute.options import Options
from kenroute.signals.evidence import QuickAnswer
from kenroute.signals.methods.overlap import FUNCTION_WORDS, words
from kenroute.signals.signal import AT_LEAST_ZERO, Signal
from kenroute.signals.templates import Example, ProbePrompt

TOP_K = 20  # the most that OpenAI's API, vLLM and Ollama list


class QuickPrompt(ProbePrompt):
    system: str = "Give only the answer, in a few words."


class QuickAnswerOptions(Options):
    prompt: QuickPrompt = QuickPrompt()
    examples: tuple[Example, ...] = (
        Example(query="What is the capital of Japan?", answer="Tokyo"),
        Example(query="What gas do plants absorb?", answer="carbon dioxide"),
    )


def top_k_entropy(quick: QuickAnswer, _: Options) -> float:
    """Of the likeliest tokens alone, scaled to add up to 1. It is smaller than the whole vocabulary's."""
    logprobs = quick.top_logprobs - np.logaddexp.reduce(quick.top_logprobs)
    return float(-(np.exp(logprobs) * logprobs).sum())


def first_token_shape(quick: QuickAnswer, _: Options) -> np.ndarray:
    """How peaked the distribution is, and whether its peak starts an answer or only restates the question."""
    p = np.exp(quick.top_logprobs)
    tokens = np.array([token.strip().lower() for token in quick.top_tokens])
    asked = words(quick.question)
    filler = np.array([token in FUNCTION_WORDS or not any(map(str.isalnum, token)) for token in tokens])
    echo = ~filler & np.array([len(token) > 2 and any(w.startswith(token) for w in asked) for token in tokens])
    digit = np.array([token.isdigit() for token in tokens])
    short = np.array([len(token) <= 2 for token in tokens]) & ~filler & ~digit
    # "Oxygen" and "oxygen" are one guess.
    guesses = np.sort([p[tokens == token].sum() for token in set(tokens[~filler & ~echo])] + [0.0, 0.0])[::-1]
    peak = [quick.top_logprobs[0], p[0], p[0] - p[1], p.sum(), quick.top_logits[0], quick.top_logits[:10].mean()]
    kinds = [p[kind].sum() for kind in (filler, echo, digit, short)] + [filler[0], echo[0], digit[0]]
    return np.array([*peak, *kinds, guesses[0], guesses[0] - guesses[1], np.log(guesses[0] + 1e-3)])


SIGNALS = (
    Signal("first_token_entropy", QuickAnswer, lambda q, _: q.entropy, -1, AT_LEAST_ZERO, QuickAnswerOptions),
    Signal("top_k_entropy", QuickAnswer, top_k_entropy, -1, AT_LEAST_ZERO, top_k_suffices=True),
    Signal("first_token_shape", QuickAnswer, first_token_shape, 0, vector=True),
    Signal("first_token_state", QuickAnswer, lambda q, _: q.state, 0, vector=True),
)
