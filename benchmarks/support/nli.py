"""Grading an NLI model on labelled pairs."""

import numpy as np

from kenroute.evaluation.nli_tuning import Labelled
from kenroute.models.encoders.nli import Nli


def is_right(nli: Nli, pairs: list[Labelled]) -> np.ndarray:
    predicted = nli.judge([nli.row(pair[:2]) for pair in pairs]).argmax(axis=1)
    return predicted == np.array([nli.labels.index(pair.label) for pair in pairs])
