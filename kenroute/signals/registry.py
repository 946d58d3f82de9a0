"""Every signal that a policy can name, built in or the user's own."""

import math
from collections.abc import Callable
from typing import Any, Literal

from kenroute.capabilities import Capability
from kenroute.errors import InputError, suggest
from kenroute.signals.evidence import AnswerLogprobs, AnswerText, Kind, QueryText, Retrieved
from kenroute.signals.methods import (
    context,
    glu,
    internal_confidence,
    likelihood,
    overlap,
    pool,
    query,
    quick_answer,
    support,
)
from kenroute.signals.signal import AT_LEAST_ZERO, Calibrated, Key, Signal
from kenroute.signals.studied import baselines, bte, kl, semantic

_STUDIED = (baselines, kl, bte, semantic)
_METHODS = (internal_confidence, quick_answer, query, pool, context, overlap, likelihood, glu, *_STUDIED, support)
KINDS = (Key("factual"), Key("claims"), Key("time_sensitive"))  # of request. No grade teaches these
_CALIBRATED = (
    *(Calibrated(kind.name, "when", per_route=False) for kind in KINDS),
    Calibrated("confidence", "when", per_route=False),
    Calibrated("route_confidence", "when"),
    Calibrated("advantage", "when", bounds=(-math.inf, 1.0)),
    Calibrated("expected_cost", "when", bounds=AT_LEAST_ZERO),
    Calibrated("answer_confidence", "verify"),
    Calibrated("answer_advantage", "verify", bounds=(-math.inf, 1.0)),
    Calibrated("rival_confidence", "verify", vector=True),  # one for each later route, behind answer_advantage
    Calibrated("kl_signature", "verify", needs_answerer=Capability.STATES),
)

REGISTRY: dict[str, Signal | Calibrated] = {s.name: s for method in _METHODS for s in method.SIGNALS}
REGISTRY |= {s.name: s for s in _CALIBRATED}
STUDIED = frozenset(s.name for method in _STUDIED for s in method.SIGNALS)  # recorded only on request


def raw_signal(name: str) -> Signal:
    """The training-free signal of this name."""
    signal = REGISTRY[name]
    if not isinstance(signal, Signal):
        raise KeyError(f"{name} is calibrated, not measured")
    return signal


def needs_of(key: Key) -> Kind:
    return raw_signal(key.name).needs


def is_calibrated(name: str) -> bool:
    return isinstance(REGISTRY[name], Calibrated)


_NEEDS: dict[str, Kind] = {
    "query": QueryText,
    "passages": Retrieved,
    "answer": AnswerText,
    "logprobs": AnswerLogprobs,
}
BUILT_IN = frozenset(REGISTRY) | {"any"}


def register_signal(
    name: str, compute: Callable[[Any], float], *, needs: str, direction: Literal[1, -1, 0] = 1
) -> None:
    """Let policies that are loaded from now on name a signal of your own.

    `needs` chooses the stage and the record that `compute` gets. Under `when`: "query" (`.text`) or "passages"
    (`.question`, `.passages`). Under `verify`: "answer" (`.question`, `.text`, `.finish_reason`, `.passages`) or
    "logprobs" (`.logprobs`). `direction` is 1 if higher is better, -1 if lower is, and 0 if unknown.
    """
    if name in BUILT_IN or not name.isidentifier():
        raise InputError(f"'{name}' cannot name a signal: it is built in, or not an identifier. Choose another")
    if needs not in _NEEDS:
        raise InputError(f"a signal cannot need '{needs}'; {suggest(needs, _NEEDS)}")
    REGISTRY[name] = Signal(name, _NEEDS[needs], lambda evidence, _: compute(evidence), direction)
