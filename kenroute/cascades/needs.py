"""What the route loop asks for, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kenroute.cascades.contract import EMPTY
from kenroute.errors import KenrouteError
from kenroute.measures.case import Spend
from kenroute.records import Passage, ToolCall, Usage
from kenroute.signals.signal import Key, Keys, Value, Values

# By unit of work. Work that several replies rest on (the shared prompt, a search) appears in each of them under
# one name, and is paid for once.
Spent = Mapping[str, tuple[Spend, ...]]
Work = Mapping[str, float]  # what each unit cost
CUT = "the answer reached a token limit that neither the caller nor the policy set"


@dataclass(frozen=True)
class Admit:
    """Can this route take the query at all?"""

    route: str


@dataclass(frozen=True)
class Read:
    """The values of training-free signals."""

    keys: Keys


@dataclass(frozen=True)
class Answer:
    route: str


@dataclass(frozen=True)
class Consult:
    """The answers of several routes, asked for at the same time. None of their text reaches the caller meanwhile."""

    routes: tuple[str, ...]


@dataclass(frozen=True)
class Finish:
    """Let a draft that waits under `verify_after` go on to its end, or stop it. The reply holds all of its cost."""

    route: str
    keep: bool


Need = Admit | Read | Answer | Consult | Finish


def fixed(work: Work) -> Spent:
    """Costs that no tokens explain."""
    return {unit: (Spend(cost=cost),) for unit, cost in work.items()}


@dataclass(frozen=True, kw_only=True)
class Done:
    """Anything that took work."""

    spent: Spent = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def has_tokens(self) -> bool:
        return any(spend.model for spends in self.spent.values() for spend in spends)

    @property
    def work(self) -> Work:
        return {unit: sum(spend.cost for spend in spends) for unit, spends in self.spent.items()}


@dataclass(frozen=True)
class Reading(Done):
    value: Value | KenrouteError


@dataclass(frozen=True)
class Draft(Done):
    """A route's answer, or with `error` its failure, which may have cost something too."""

    text: str = ""
    finish_reason: str = "stop"
    tool_calls: tuple[ToolCall, ...] = ()
    sources: tuple[Passage, ...] = ()
    model: str | None = None
    usage: Usage = Usage()
    tokens: tuple[int, ...] = ()  # of a local answer, from which more signals can be read later
    error: KenrouteError | None = None
    released: bool = False  # some of its text has reached the caller, so no other route may follow
    checked: tuple[int, int] | None = None  # under `verify_after`: the characters and tokens that `verify` sees
    broken: str | None = None  # how it breaks the request's contract
    version: str = ""  # the model behind the alias `model`, where its server names one
    is_opaque: bool = False  # it holds something that only its caller can read

    @property
    def fault(self) -> str | None:
        """Why it cannot be served. Logs and older runs hold no `broken`, but an empty answer shows."""
        return self.broken or (None if self.text.strip() or self.tool_calls or self.is_opaque else EMPTY)

    @property
    def has_fixed_cost(self) -> bool:
        """Whether it is an answer whose tokens nobody counted, which no new price can change."""
        return not (self.error or self.has_tokens)

    @property
    def is_only_cut(self) -> bool:
        """Such a draft gives way to a later route. Where none can follow, it is an answer like any other."""
        return self.broken == CUT


class Fitted(Protocol):
    """A profile, as the loop uses it. Keys are those of calibrated signals other than the two advantages."""

    def inputs(self, key: Key) -> Keys:
        """The signals that this one is computed from. Raises PolicyError if the profile cannot give it."""

    def predict(self, key: Key, values: Values) -> float: ...

    def prompt_cost(self, route: str, size: Any) -> Any:
        """The part of the route's `expected_cost` that is for a prompt of so many bytes."""

    def caveats(self, key: Key, values: Values) -> tuple[str, ...]:
        """Reasons to trust this prediction less, such as a query unlike those that it was fitted on."""
