"""Semantic entropy and mutual information from importance-weighted samples (arXiv 2510.21310)."""

from typing import Literal

import numpy as np
from pydantic import Field

from kenroute.options import Options
from kenroute.signals.encoders import EncoderSpec, NliSpec
from kenroute.signals.evidence import SampledPairs, Samples
from kenroute.signals.signal import AT_LEAST_ZERO, Signal
from kenroute.signals.templates import AnswerTemplate, QueryAndAnswerTemplate


class Steering(Options):
    """With `strength: 0` and the rates left alone, sampling is plain."""

    strength: float | None = Field(default=None, ge=0)  # lambda at an answer's start. None: 1, or 0 on a remote model
    max_strength: float = Field(default=5.0, ge=0, le=100)
    token_rate: float | None = Field(default=None, ge=0)  # None: 0.5, or 0 where `strength` is 0
    target_similarity: float = Field(default=0.3, ge=0, le=1)
    answer_rate: float = Field(default=0.0, ge=0)
    target_variance: float = Field(default=0.01, ge=0)
    candidates: int = Field(default=8, ge=2, le=256)
    min_probability: float = Field(default=0.01, ge=0, le=1)  # of a candidate
    penalty: Literal["max", "mean", "median"] = "max"


class MaskedSpec(EncoderSpec):
    template: QueryAndAnswerTemplate = "Question: {query} Answer: {answer}."
    length: int = Field(3, ge=1, le=256)
    per_step: int = Field(1, ge=1)


class SamplingOptions(Options):
    samples: int = Field(16, ge=2, le=256)
    temperature: float = Field(1.0, gt=0, le=100)
    max_tokens: int = Field(64, ge=1)
    early_stop: bool = True
    control_variate: bool = False
    steering: Steering = Steering()
    nli: NliSpec = NliSpec()
    masked: MaskedSpec | None = None  # draw from this model in place of the route's


class InformationOptions(SamplingOptions):
    samples: int = Field(8, ge=2, le=256)
    follow_up: AnswerTemplate = "One answer to this question is: {answer}\nWhat is the answer?"


def weights(samples: Samples) -> np.ndarray:
    return np.exp(samples.log_weights - np.logaddexp.reduce(samples.log_weights))


def effective_size(samples: Samples) -> float:
    return float(1 / (weights(samples) ** 2).sum())


def _log_share(w: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each sample, the log of the weight of all those with its labels."""
    groups = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    return np.log(np.maximum(np.bincount(groups, w)[groups], np.finfo(float).tiny))


def control_slope(w: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    x, y = x - w @ x, y - w @ y
    variance = w @ x**2
    return float(w @ (x * y) / variance) if variance > 1e-12 else 0.0


def estimate(samples: Samples, control_variate: bool = False) -> float:
    """The entropy of the clusters, or for pairs the mutual information between the two turns."""
    w, clusters = weights(samples), samples.clusters
    terms = -_log_share(w, clusters)
    if clusters.shape[1] == 2:
        terms = -terms - _log_share(w, clusters[:, 0]) - _log_share(w, clusters[:, 1])
    value = w @ terms
    if control_variate:
        # The controls have mean 0 under the model. The paper centres on the sample's mean, which corrects nothing.
        value -= control_slope(w, samples.controls, terms) * (w @ samples.controls)
    return abs(float(np.clip(value, 0, np.log(len(w)))))


def settled(estimates: list[float], effective: float) -> bool:
    """Whether to stop, given the estimate after each draw so far."""
    return len(estimates) >= 4 and effective >= 3 and bool((np.abs(np.diff(estimates[-3:])) < 0.05).all())


def semantic_shape(samples: Samples, _: Options) -> np.ndarray:
    """Clusters found, samples drawn, their effective number, and the entropy with the control variate."""
    found = len(np.unique(samples.clusters))
    return np.array([found, len(samples.clusters), effective_size(samples), estimate(samples, True)])


def _value(samples: Samples, options: SamplingOptions) -> float:
    return estimate(samples, options.control_variate)


SIGNALS = (
    Signal("semantic_entropy", Samples, _value, -1, AT_LEAST_ZERO, SamplingOptions),
    Signal("semantic_shape", Samples, semantic_shape, 0, vector=True),
    Signal("mutual_information", SampledPairs, _value, -1, AT_LEAST_ZERO, InformationOptions),
)
