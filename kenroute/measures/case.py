"""One request's state, and what a measurement gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kenroute.calls import Call
from kenroute.errors import KenrouteError
from kenroute.messages.queries import Query
from kenroute.models.backend import Generation, Prompt
from kenroute.records import Passage, Usage
from kenroute.signals.evidence import Evidence, Kind


@dataclass(frozen=True)
class Spend:
    """Tokens through one of the policy's models, or the arithmetic of a side model such as the embedder."""

    model: str | None = None
    usage: Usage = Usage()
    tflop: float = 0.0
    cost: float = 0.0  # in the policy's unit, once priced. It is fixed where no tokens explain it, as in a log


@dataclass(frozen=True)
class Measured:
    evidence: Evidence | KenrouteError
    work: Mapping[str, Spend] = field(default_factory=dict)  # by unit of work; equal names are paid once
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answered:
    """A route's answer, with what led to it."""

    prompt: Prompt
    passages: tuple[Passage, ...]
    generation: Generation


@dataclass(eq=False)
class Case:
    query: Query
    call: Call = field(default_factory=Call)
    will_answer: bool = True  # False under `decide`, where no cache is worth keeping
    measured: dict[tuple[Kind, str | None], Measured] = field(default_factory=dict)  # by (kind, scope)
    answered: dict[str, Answered] = field(default_factory=dict)  # by route
    resume: object = None  # the gate's cache of the answer's prompt

    def reserve(self, spend: Spend) -> None:
        """Call with the most that some work can cost before doing it. Raises BudgetError."""
