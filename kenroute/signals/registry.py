"""Every signal that a policy can name, by name."""

import math

from kenroute.capabilities import Capability
from kenroute.signals.methods import glu, internal_confidence, likelihood, overlap, pool, query, quick_answer, support
from kenroute.signals.signal import Calibrated, Signal
from kenroute.signals.studied import baselines, bte, kl, semantic

_STUDIED = (baselines, kl, bte, semantic)
_METHODS = (internal_confidence, quick_answer, query, pool, overlap, likelihood, glu, *_STUDIED, support)
_CALIBRATED = (
    Calibrated("factual", "when", per_route=False),
    Calibrated("confidence", "when", per_route=False),
    Calibrated("route_confidence", "when"),
    Calibrated("advantage", "when", bounds=(-math.inf, 1.0)),
    Calibrated("expected_cost", "when", bounds=(0.0, math.inf)),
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
