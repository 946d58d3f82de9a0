"""What the methods ask of an NLI model, and `passage_support`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from kenroute.options import Options, PolicyPath
from kenroute.signals.evidence import Support
from kenroute.signals.signal import PROBABILITY, Signal

DEFAULT_NLI = "cross-encoder/nli-deberta-v3-xsmall"
_DEFAULT_REVISION = "a150876415327c80daeff35ca6f68f5ed8cf5c24"
# Noncharacters stand for the markers, so that "[MASK]" in anyone's text stays text.
TRUNC, MASK = "\ufdd0", "\ufdd1"
Pair = tuple[str, str]  # premise, hypothesis


def unmarked(text: str) -> str:
    return text.replace(TRUNC, "").replace(MASK, "")


@dataclass(frozen=True)
class Judge:
    """A request. The reply is [pairs, classes] of probabilities, with entailment first."""

    pairs: tuple[Pair, ...]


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
        return self.revision or (_DEFAULT_REVISION if self.hf == DEFAULT_NLI else None)


class NliSpec(EncoderSpec):
    hf: EncoderName = DEFAULT_NLI
    tuning: PolicyPath | None = None


class SupportOptions(Options):
    nli: NliSpec = NliSpec()
    sentences: int = Field(2, ge=1)  # of a passage in one premise


def passage_support(support: Support, _: Options) -> float:
    """The least supported sentence of the answer, by its best premise."""
    return float(support.entailment.max(axis=1).min()) if support.entailment.size else 0.0


SIGNALS = (Signal("passage_support", Support, passage_support, 1, PROBABILITY, SupportOptions),)
