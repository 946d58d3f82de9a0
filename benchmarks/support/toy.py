"""Samplers small enough to enumerate. An answer means the set of its letters, and is as like another as those are."""

import itertools
import math
from collections import Counter

import numpy as np

from kenroute.measures.metering import in_lockstep
from kenroute.signals.encoders import MASK, Judge
from kenroute.signals.studied.steering import draw_autoregressive, draw_masked


def letters(text):
    return frozenset(text) & set("abc")


def toy_nli(a, b):
    a, b = letters(a), letters(b)
    entailment = 0.9 if a == b else 0.45 * len(a & b) / len(a | b)
    return [entailment, 1 - entailment]


def run(*tasks, nli=toy_nli, asked=None):
    def serve(requests):
        (asked if asked is not None else []).extend(pair for request in requests for pair in request.pairs)
        return [np.array([nli(*pair) for pair in request.pairs]) for request in requests]

    return in_lockstep(tasks, {Judge: serve})


def at_once(value):
    return value
    yield


def next_token(tokens):  # a, b, c, end
    return np.array([0.75, 0.15, 0.1, 1e-9] if not tokens else np.roll([0.4, 0.1, 0.05], tokens[-1]).tolist() + [0.45])


def read(tokens):
    return "".join("abc"[t] for t in tokens if t < 3), tokens[-1] == 3 or len(tokens) == 3


def autoregressive(path, first):
    return draw_autoregressive(path, lambda tokens: at_once(np.log(next_token(tokens))), read)


def exact_autoregressive(tokens=(), mass=1.0):
    if tokens and read(tokens)[1]:
        return Counter({letters(read(tokens)[0]): mass})
    return sum((exact_autoregressive((*tokens, t), mass * p) for t, p in enumerate(next_token(tokens))), Counter())


def filling(state, position):
    """Not the conditionals of any one joint distribution, so the order of filling matters."""
    p = np.array([0.7, 0.2 + 0.1 * position, 0.1]) + [0.5 * state.count(token) for token in range(3)]
    return p / p.sum()


def show(state):
    return "".join(MASK if token is None else "abc"[token] for token in state)


def masked(per_step):
    def logits_of(state, positions):
        return at_once(np.log([filling(state, position) for position in positions]))

    return lambda path, first: draw_masked(path, logits_of, show, 3, per_step)


def exact_masked(per_step):
    found = Counter()
    for order, tokens in itertools.product(itertools.permutations(range(3)), itertools.product(range(3), repeat=3)):
        mass = 1 / 6
        for step, position in enumerate(order):
            seen = order[: step - step % per_step]
            mass *= filling([tokens[i] if i in seen else None for i in range(3)], position)[tokens[position]]
        found[letters(show(tokens))] += mass
    return found


def entropy(masses):
    return -sum(p * math.log(p) for p in masses.values())
