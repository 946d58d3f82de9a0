"""Belief-Trajectory Energy (arXiv 2610.05114): how far the next-token distribution moves from layer to layer."""

import numpy as np
from pydantic import Field, NonNegativeInt

from kenroute.errors import SignalError
from kenroute.options import Options
from kenroute.signals.evidence import AnswerBeliefProfile, AnswerBeliefs, Beliefs, QueryBeliefProfile, QueryBeliefs
from kenroute.signals.signal import Signal

_BOUNDS = (0.0, float(np.log(2)))


class BteProfileOptions(Options):
    max_tokens: int = Field(32, ge=1)  # evenly spaced; each costs the output head once per layer


class BteOptions(BteProfileOptions):
    window: tuple[NonNegativeInt, NonNegativeInt] | None = None  # the first and last transition


def window(depth: int, chosen: tuple[int, int] | None = None) -> range:
    """The transitions to average; by default the middle quarter. Transition l leads from state l to l + 1."""
    if chosen is None:
        size = max(1, (depth + 2) // 4)
        return range((depth - size) // 2, (depth - size) // 2 + size)
    if not chosen[0] <= chosen[1] < depth:
        raise SignalError(f"the window {list(chosen)} does not fit the model; give [first, last] from 0 to {depth - 1}")
    return range(chosen[0], chosen[1] + 1)


def _scalar(beliefs: Beliefs, _: Options) -> float:
    return float(beliefs.energies.mean())


def _profile(beliefs: Beliefs, _: Options) -> np.ndarray:
    return beliefs.energies.mean(axis=0)


SIGNALS = (
    Signal("bte", AnswerBeliefs, _scalar, 0, _BOUNDS, BteOptions),
    Signal("bte_profile", AnswerBeliefProfile, _profile, 0, options=BteProfileOptions, vector=True),
    Signal("query_bte", QueryBeliefs, _scalar, 0, _BOUNDS, BteOptions),
    Signal("query_bte_profile", QueryBeliefProfile, _profile, 0, options=BteProfileOptions, vector=True),
)
