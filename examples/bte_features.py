"""Any text's Belief-Trajectory Energies, and the paper's features of them. bte_detector.py fits a detector on these."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from kenroute.calls import Call
from kenroute.errors import TooLong
from kenroute.measures.inside.studied import energy_span
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Text, read

FeatureSet = Literal["shape", "mean", "spread", "position", "dynamics"]
_BINS = 4


def text_energies(
    engine: Engine, texts: Sequence[tuple[str, str]], transitions: range | None = None, max_tokens: int = 32
) -> list[np.ndarray]:
    """[tokens, transitions] for each (context, text). The context is read and not scored; no chat template is used."""
    chat, lens = engine.chat, engine.lens
    jobs, spans = [], []
    for context, text in texts:
        opening = (chat.start, *chat.encode_text(context))
        ids = opening + chat.encode_text(text)
        if not len(opening) < len(ids) <= chat.context:
            raise TooLong(f"a text is empty, or longer than the {chat.context:,} tokens of {engine.name}")
        spans.append(energy_span(lens, len(opening), len(ids), transitions or range(lens.depth), max_tokens))
        jobs.append(engine.job(read(engine.runner, [Text(ids, spans=spans[-1:])]), Call(), len(ids)))
    for error in filter(None, engine.run(jobs)):
        raise error
    return [span.value for span in spans]


def features(energies: np.ndarray, up_to: FeatureSet = "dynamics") -> np.ndarray:
    """[tokens, transitions] -> the paper's feature sets. From "mean" on, each adds to the one before."""
    x = energies.astype(np.float64)
    mean = x.mean(axis=0)
    if up_to == "shape":
        return mean / (mean.sum() or 1)
    centred = x - mean
    power, lagged = (centred**2).sum(axis=0), (centred[1:] * centred[:-1]).sum(axis=0)
    rows = [
        mean,
        x.std(axis=0),
        *np.percentile(x, [10, 50, 90], axis=0),
        *(part.mean(axis=0) if len(part) else mean for part in np.array_split(x, _BINS)),
        np.divide(lagged, power, out=np.zeros_like(power), where=np.ptp(x, axis=0) > 0),
        np.sort(x, axis=0)[-((len(x) + 9) // 10) :].mean(axis=0),
    ]
    return np.concatenate(rows[: {"mean": 1, "spread": 5, "position": 9, "dynamics": 11}[up_to]])
