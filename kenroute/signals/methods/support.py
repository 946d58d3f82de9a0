"""`passage_support`: whether the passages that a model read support its answer."""

import math

from pydantic import Field

from kenroute.options import Options
from kenroute.signals.encoders import RankerSpec, SupportNliSpec
from kenroute.signals.evidence import Support
from kenroute.signals.signal import PROBABILITY, Signal

SUPPORTED = 0.5  # the least support of a sentence that is cited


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
