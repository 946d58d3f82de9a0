"""The small encoders that signals bring with them: how a policy names one, and what is asked of an NLI model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field

from kenroute.options import ModelName, Options, PolicyPath

DEFAULT_NLI = "cross-encoder/nli-deberta-v3-xsmall"
SUPPORT_NLI = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"  # four times the work, and far fewer swaps get past it
DEFAULT_RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_REVISIONS = {
    DEFAULT_NLI: "a150876415327c80daeff35ca6f68f5ed8cf5c24",
    SUPPORT_NLI: "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
    DEFAULT_RANKER: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}
T = TypeVar("T")
Inquiry = Generator[Any, Any, T]  # a method without I/O: it yields requests to models, and is sent their replies
# Noncharacters stand for the markers, so that "[MASK]" in anyone's text stays text.
TRUNC, MASK = "\ufdd0", "\ufdd1"
Pair = tuple[str, str]  # premise, hypothesis
# What must be exact in a judgement: its probabilities, only its likeliest class, or nothing.
Precision = Literal["exact", "class", "rough"]


def unmarked(text: str) -> str:
    return text.replace(TRUNC, "").replace(MASK, "")


@dataclass(frozen=True)
class Judge:
    """A request. The reply is [pairs, classes] of probabilities, with entailment first."""

    pairs: tuple[Pair, ...]
    precision: Precision = "exact"


class Judgements:
    """One row's pairs at one precision, each asked for once."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._known: dict[Pair, np.ndarray] = {}

    def of(self, pairs: Sequence[Pair]) -> Inquiry[list[np.ndarray]]:
        new = tuple(dict.fromkeys(pair for pair in pairs if pair not in self._known))
        if new:
            self._known.update(zip(new, (yield Judge(new, self._precision)), strict=True))
        return [self._known[pair] for pair in pairs]


class EncoderSpec(Options):
    hf: ModelName
    revision: str | None = None
    device: str = Field(default="cpu", pattern=r"^(cpu|mps|cuda(:\d+)?)$")

    @property
    def pinned(self) -> str | None:
        return self.revision or _REVISIONS.get(self.hf)


class NliSpec(EncoderSpec):
    hf: ModelName = DEFAULT_NLI
    tuning: PolicyPath | None = None


class SupportNliSpec(NliSpec):
    hf: ModelName = SUPPORT_NLI


class RankerSpec(EncoderSpec):
    hf: ModelName = DEFAULT_RANKER
