"""Layer-pair KL signatures (arXiv 2603.22299): the features of `kl_signature`, and those of its baseline."""

from typing import Literal

from kenroute.options import Options
from kenroute.signals.evidence import AnswerState, LayerDivergences
from kenroute.signals.signal import Signal

TEMPERATURES = (1.0, 4.0, 16.0, 64.0)  # calibration chooses one


class KlOptions(Options):
    tokens: Literal["mean", "last"] = "mean"


SIGNALS = (
    Signal("kl_map", LayerDivergences, lambda found, _: found.maps, 0, options=KlOptions, vector=True),
    Signal("answer_state", AnswerState, lambda found, _: found.state, 0, vector=True),
)
