"""What every tier, local or remote, is asked and gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from kenroute.errors import KenrouteError, Unsupported
from kenroute.queries import Call, Message, Settings
from kenroute.records import ToolCall, Usage


@dataclass(frozen=True)
class Capture:
    """What to keep while an answer is generated. Only local models give more than `logprobs`."""

    logprobs: bool = False
    top_k: int = 0  # raw logits per step
    states: bool = False
    # Each turns the finished `Trace` into one kind of evidence, so that the states need not outlive the row.
    readers: Mapping[type, Callable[[Any], object]] = field(default_factory=dict)


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Message, ...]
    settings: Settings  # the caller's over the policy's; max_tokens and temperature are always set
    call: Call = field(default_factory=Call)
    seed: int = 0  # by query and route, for local sampling
    capture: Capture = Capture()
    fixed: tuple[Message, ...] = ()  # the policy's own opening turns, which a local model caches
    resume: object = None  # the gate's reading of this prompt, which a local model continues from
    on_text: Callable[[str], None] | None = None  # if set, text goes here as it is decoded
    # A remote tier calls these around each attempt that may be billed. `reserve` gets the most that the attempt
    # can use and may raise BudgetError; `settle` gets what it used, or the same worst case if that is unknown.
    reserve: Callable[[Usage], None] = lambda worst: None
    settle: Callable[[Usage], None] = lambda used: None


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # stop, length, tool_calls or content_filter
    usage: Usage
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: np.ndarray | None = None  # [steps], if asked for and the tier gives them
    evidence: Mapping[type, object] = field(default_factory=dict)  # by `Capture.readers`
    tokens: tuple[int, ...] = ()  # local models only, end-of-sequence included
    cached_tokens: int = 0  # of the input: the policy's fixed opening, which a local model computes only once
    warnings: tuple[str, ...] = ()


class Backend(Protocol):
    """A tier. Safe to call from many threads."""

    name: str  # the model's own name, for results

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        """Why this tier cannot take the prompt, found without generating or loading weights."""

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation | KenrouteError]:
        """One entry per prompt, in order. A row that fails gives its error and spares the others."""

    def load(self) -> None:
        """Do now what the first call would do."""

    def close(self) -> None:
        """Release connections and weights."""
