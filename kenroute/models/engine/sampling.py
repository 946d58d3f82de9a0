"""Choosing the next token."""

from collections.abc import Sequence

import numpy as np

from kenroute.messages.queries import Settings
from kenroute.models.engine.lens import log_softmax


def sample(logits: np.ndarray, so_far: Sequence[int], settings: Settings, random: np.random.Generator) -> int:
    if so_far and (settings.frequency_penalty or settings.presence_penalty):
        counts = np.bincount(so_far, minlength=len(logits))
        logits = logits - (settings.frequency_penalty or 0) * counts - (settings.presence_penalty or 0) * (counts > 0)
    if not settings.temperature:
        return int(logits.argmax())
    p = np.exp(log_softmax((logits - logits.max()).astype(np.float64) / settings.temperature))
    if settings.top_p is not None and settings.top_p < 1:
        order = np.argsort(-p)
        mass_before = p[order].cumsum()[:-1]
        p[order[1:][mass_before >= settings.top_p]] = 0
    return int(random.choice(len(p), p=p / p.sum()))
