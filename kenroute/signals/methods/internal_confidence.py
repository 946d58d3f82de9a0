"""Internal Confidence (arXiv 2506.09669): P(Yes) over layers and positions, weighted around a decision centre."""

from typing import Literal

import numpy as np
from pydantic import Field

from kenroute.errors import SignalError
from kenroute.options import Options
from kenroute.signals.evidence import Assessment
from kenroute.signals.signal import PROBABILITY, Signal
from kenroute.signals.templates import Example, ProbePrompt, QueryTemplate
from kenroute.signals.trees import sigmoid


class AssessmentPrompt(ProbePrompt):
    system: str = "Decide whether you know the answer to the question. Reply with one word: Yes or No."
    user: QueryTemplate = "Question: {query}"


class Centre(Options):
    """Indices into the map; negative ones count from the end, and layer 0 is the embedding."""

    position: int = -1
    layer: int = -1


class InternalConfidenceOptions(Options):
    prompt: AssessmentPrompt = AssessmentPrompt()
    examples: tuple[Example, ...] = ()
    words: tuple[str, str] = ("Yes", "No")
    positions: int = Field(default=6, ge=1, le=64)
    centre: Centre = Centre()
    locality: float = Field(default=1.0, ge=0)
    lens: Literal["raw", "normed"] = "raw"


def p_yes_map(margins: np.ndarray) -> np.ndarray:
    return sigmoid(margins.astype(np.float64))


def centre_weights(size: int, centre: int, locality: float) -> np.ndarray:
    if not -size <= centre < size:
        raise SignalError(f"internal_confidence's centre {centre} is off the map; use {-size} to {size - 1}")
    weights = np.exp(-locality * (np.arange(size) - centre % size) ** 2)
    return weights / weights.sum()


def internal_confidence(assessment: Assessment, options: InternalConfidenceOptions) -> float:
    p = p_yes_map(assessment.margins)
    over_positions = centre_weights(p.shape[0], options.centre.position, options.locality)
    over_layers = centre_weights(p.shape[1], options.centre.layer, options.locality)
    return float(over_positions @ p @ over_layers)


SIGNALS = (
    Signal("internal_confidence", Assessment, internal_confidence, 1, PROBABILITY, InternalConfidenceOptions),
    Signal("p_yes", Assessment, lambda a, _: p_yes_map(a.margins)[-1, -1], 1, PROBABILITY, top_k_suffices=True),
    Signal("p_yes_mean", Assessment, lambda a, _: p_yes_map(a.margins).mean(), 1, PROBABILITY),
    Signal("p_yes_map", Assessment, lambda a, _: p_yes_map(a.margins), 0, vector=True),
)
