"""Belief-Trajectory Energy's readings: layers' states through the output head, a few tokens at a time."""

from functools import partial

import numpy as np

from kenroute.measures.case import Measured
from kenroute.measures.inside.second_pass import SecondPass, second_pass
from kenroute.models.engine.lens import Lens
from kenroute.models.engine.reading import Text
from kenroute.models.engine.runner import Span
from kenroute.models.engine.scheduler import Job
from kenroute.signals.evidence import AnswerBeliefProfile, AnswerBeliefs, Beliefs, QueryBeliefProfile, QueryBeliefs
from kenroute.signals.studied.bte import window

_LOGITS_AT_ONCE = 2**22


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


def energy_span(lens: Lens, start: int, stop: int, transitions: range, max_tokens: int) -> Span:
    """[tokens, transitions], at up to `max_tokens` evenly spaced positions."""
    positions = np.linspace(start, stop - 1, min(max_tokens, stop - start)).round().astype(int)
    layers = (*transitions, transitions.stop)
    norm = lens.normed if transitions.stop == lens.depth else lens.norm
    at_once = max(1, _LOGITS_AT_ONCE // (len(layers) * lens.vocabulary))

    def reduce(states: np.ndarray, first: int) -> np.ndarray:
        rows = positions[(positions >= first) & (positions < first + len(states))] - first
        found = np.empty((len(rows), len(transitions)), np.float32)
        for at in range(0, len(rows), at_once):
            some = slice(at, at + at_once)
            found[some] = js_steps(lens.logits(norm(states[rows[some]])))
        return found

    return Span(start, stop, layers, reduce)


def _beliefs(name: str, kind: type[Beliefs], again: SecondPass) -> Job[Measured]:
    lens, options, tokens = again.engine.lens, again.policy.options(name), again.tokens
    if again.route and tokens[-1] in again.engine.ends:
        tokens = tokens[:-1]
    text = Text(again.prompt + tokens)
    stop, count = len(text.ids), len(tokens) or 1  # an empty answer has only the position that ended it
    transitions = window(lens.depth, options.window) if hasattr(options, "window") else range(lens.depth)
    energies = text.watch(energy_span(lens, stop - count, stop, transitions, options.max_tokens))
    heads = (len(transitions) + 1) * min(count, options.max_tokens)
    return again.job(name, text, lambda: kind(energies.value), 2 * lens.hidden * lens.vocabulary * heads / 1e12)


answer_beliefs = second_pass(partial(_beliefs, "bte", AnswerBeliefs))
answer_profile = second_pass(partial(_beliefs, "bte_profile", AnswerBeliefProfile))
query_beliefs = second_pass(partial(_beliefs, "query_bte", QueryBeliefs))
query_profile = second_pass(partial(_beliefs, "query_bte_profile", QueryBeliefProfile))
