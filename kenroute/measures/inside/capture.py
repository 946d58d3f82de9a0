"""Evidence that is captured while a local model decodes, so that verifying needs no second pass."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np

from kenroute.capabilities import Capability
from kenroute.models.backend import Capture
from kenroute.models.engine.decoding import Trace
from kenroute.models.engine.runner import log_softmax
from kenroute.policies.schema import Policy
from kenroute.signals.evidence import (
    AnswerGeometry,
    AnswerLogits,
    AnswerLogprobs,
    AnswerState,
    Evidence,
    Kind,
    LayerDivergences,
    NewWords,
)
from kenroute.signals.methods.glu import MAX_TOP_K, collision_entropies
from kenroute.signals.methods.overlap import words
from kenroute.signals.studied.kl import TEMPERATURES

_GRAM_VALUES = 2**24  # held at once
_TOKENS_AT_ONCE = 16
_PROMPT_END = 96  # tokens, which hold the question


def feature_layer(depth: int) -> int:
    """The state that calibration reads as a feature: two thirds deep."""
    return round(depth * 2 / 3)


def _geometry(_: Policy, trace: Trace) -> AnswerGeometry:
    layers = trace.states[:, : trace.lens.depth + 1].swapaxes(0, 1)  # [layers, steps, hidden]
    if layers.shape[1] > layers.shape[2]:  # both Gram matrices have the same spectrum; take the smaller
        layers = layers.swapaxes(1, 2)
    entropies = []
    at_once = max(1, _GRAM_VALUES // layers.shape[1] ** 2)
    for start in range(0, len(layers), at_once):
        part = layers[start : start + at_once]
        entropies.append(collision_entropies(part @ part.swapaxes(1, 2)))
    return AnswerGeometry(trace.top_logits, np.concatenate(entropies))


def _at_answer_tokens(trace: Trace) -> np.ndarray:
    """The states that have read an answer token, which leaves out end-of-sequence; else the prompt's last."""
    return trace.states[1:] if len(trace.states) > 1 else trace.states


def kl_maps(outputs: np.ndarray, temperatures: Sequence[float]) -> np.ndarray:
    """[tokens, blocks, hidden] -> [temperatures, blocks, blocks], where [t, i, j] is the mean KL(p_i || p_j)."""
    blocks = outputs.shape[1]
    maps = np.zeros((len(temperatures), blocks, blocks))
    for start in range(0, len(outputs), _TOKENS_AT_ONCE):
        # In float64, since at a high temperature the divergence is a small difference of large sums.
        part = outputs[start : start + _TOKENS_AT_ONCE].swapaxes(0, 1).astype(np.float64, order="C")
        for total, temperature in zip(maps, temperatures, strict=True):
            logp = log_softmax(part / temperature).reshape(blocks, -1)
            cross = np.exp(logp) @ logp.T
            total += cross.diagonal()[:, None] - cross
    return np.maximum(maps / len(outputs), 0).astype(np.float32)


def _divergences(policy: Policy, trace: Trace) -> LayerDivergences:
    states, depth = _at_answer_tokens(trace), trace.lens.depth
    if policy.options("kl_map").tokens == "last":
        states = states[-1:]
    return LayerDivergences(kl_maps(states[:, [*range(1, depth), depth + 1]], TEMPERATURES))


def _state(_: Policy, trace: Trace) -> AnswerState:
    return AnswerState(_at_answer_tokens(trace)[:, feature_layer(trace.lens.depth)].mean(0))


def _new_words(_: Policy, trace: Trace) -> NewWords:
    pieces = [trace.chat.decode([token]) for token in trace.tokens]
    ends, known = np.cumsum([len(piece) for piece in pieces]), words(trace.chat.decode(trace.prompt[-_PROMPT_END:]))
    is_new, is_name = np.zeros((2, len(pieces)), bool)
    for word in re.finditer(r"\w+", "".join(pieces)):
        if words(word[0]) - known:
            own = slice(ends.searchsorted(word.start(), "right"), ends.searchsorted(word.end()) + 1)
            is_new[own], is_name[own] = True, not word[0].islower() or not word[0].isalpha()
    steps = np.flatnonzero(is_new) if is_new.any() else np.arange(len(pieces))
    end_state = trace.states[-1, feature_layer(trace.lens.depth)].copy()
    return NewWords(trace.logprobs[steps], trace.top_logits[steps], is_name[steps], end_state)


_READERS: dict[type, Callable[[Policy, Trace], Evidence]] = {
    AnswerLogits: lambda _, trace: AnswerLogits(trace.top_logits),
    AnswerGeometry: _geometry,
    LayerDivergences: _divergences,
    AnswerState: _state,
    NewWords: _new_words,
}


def capture_for(policy: Policy, kinds: Collection[Kind]) -> Capture:
    return Capture(
        logprobs=AnswerLogprobs in kinds or NewWords in kinds,
        top_k=MAX_TOP_K if {AnswerLogits, AnswerGeometry, NewWords}.intersection(kinds) else 0,
        states=any(kind.needs_answerer is Capability.STATES for kind in kinds),
        readers={kind: partial(read, policy) for kind, read in _READERS.items() if kind in kinds},
    )
