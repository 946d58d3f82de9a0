"""What the methods ask of an NLI model, and `passage_support`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from kenroute.options import Options, PolicyPath
from kenroute.signals.evidence import Support
from kenroute.signals.signal import PROBABILITY, Signal

DEFAULT_NLI = "cross-encoder/nli-deberta-v3-xsmall"
SUPPORT_NLI = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"  # four times the work, and far fewer swaps get past it
DEFAULT_RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_REVISIONS = {
    DEFAULT_NLI: "a150876415327c80daeff35ca6f68f5ed8cf5c24",
    SUPPORT_NLI: "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
    DEFAULT_RANKER: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}
SUPPORTED = 0.5  # the least support of a sentence that is cited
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


def _hub_name_or_folder(name: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder", Path.cwd()) / Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() or name.startswith((".", "~")) else name


EncoderName = Annotated[str, Field(min_length=1), AfterValidator(_hub_name_or_folder)]


class EncoderSpec(Options):
    hf: EncoderName
    revision: str | None = None
    device: str = Field(default="cpu", pattern=r"^(cpu|mps|cuda(:\d+)?)$")

    @property
    def pinned(self) -> str | None:
        return self.revision or _REVISIONS.get(self.hf)


class NliSpec(EncoderSpec):
    hf: EncoderName = DEFAULT_NLI
    tuning: PolicyPath | None = None


class SupportNliSpec(NliSpec):
    hf: EncoderName = SUPPORT_NLI


class RankerSpec(EncoderSpec):
    hf: EncoderName = DEFAULT_RANKER


class SupportOptions(Options):
    nli: SupportNliSpec = SupportNliSpec()
    relevance: RankerSpec | None = RankerSpec()
    sentences: int = Field(2, ge=1)  # neighbours that are read together


def passage_support(support: Support, _: Options) -> float:
    """That every sentence is supported, and that they answer the question. 0 for an answer that states nothing."""
    if not support.citations:
        return 0.0
    return math.prod(citation.support for citation in support.citations) * support.relevance


SIGNALS = (Signal("passage_support", Support, passage_support, 1, PROBABILITY, SupportOptions, method=2),)
