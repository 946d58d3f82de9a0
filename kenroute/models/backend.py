"""What every back end is asked and gives back."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kenroute.calls import Call
from kenroute.concurrency import blocking, gathered, interruptible
from kenroute.errors import KenrouteError, Unsupported
from kenroute.messages.native import Native, Piece
from kenroute.messages.queries import Settings, Turns
from kenroute.models.prices import Price
from kenroute.records import Json, ToolCall, Usage


@dataclass(frozen=True)
class Capture:
    """What to keep while an answer is generated. Only local models give more than `logprobs`."""

    logprobs: bool = False
    top_k: int = 0  # raw logits per step
    states: bool = False
    # Each turns the finished `Trace` into one kind of evidence, so that the states need not outlive the row.
    readers: Mapping[type, Callable[[Any], object]] = field(default_factory=dict)


Cap = Literal["request", "period"]  # the widest spend cap that holds


@dataclass(frozen=True, kw_only=True)
class Ceiling(Usage):
    """The most that an attempt can use with `limit` as its token limit, which a cap may lower."""

    base: Usage  # the same with a limit of 0
    limit: int
    least: int  # the lowest limit that may be sent
    usual: int  # the lowest that this model's usual answer fits, thinking included


async def _no_budget(worst: Usage) -> None:
    pass


@dataclass(frozen=True)
class Prompt:
    messages: Turns
    settings: Settings  # the caller's over the policy's; a remote model may get no max_tokens or temperature
    call: Call = field(default_factory=Call)
    seed: int = 0  # by query and route, for local sampling
    capture: Capture = Capture()
    fixed: Turns = ()  # the policy's own opening turns, which a local model caches
    resume: object = None  # the gate's reading of this prompt, which a local model continues from
    on_text: Callable[[str], None] | None = None  # if set, text goes here as it is decoded
    on_piece: Callable[[Piece], None] | None = None  # the same for thinking, and for events that pass through
    native: Native | None = None
    # Called around each attempt. `reserve` gets the most that it can use and may raise BudgetError; `settle` gets
    # what it used. A back end that never calls `settle` is billed for the usage of its Generation.
    # For a Ceiling, `reserve` may return the token limit to send, and then stands until `settle`, however late that is.
    reserve: Callable[[Usage], Awaitable[int | None]] = _no_budget
    settle: Callable[[Usage], None] = lambda used: None
    cap: Cap | None = None
    price: Price | None = None  # the policy's own for this model
    # If set, it is shown the answer so far, once, at `watch_after` tokens. On False the answer ends there, "stopped".
    watch: "Callable[[Generation], Awaitable[bool]] | None" = None
    watch_after: int = 0
    defaults: frozenset[str] = frozenset()  # a token limit that nobody chose; a temperature not the caller's

    @property
    def media(self) -> list[Json]:
        return [part for message in self.messages for part in message.media]


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # stop, length, tool_calls, content_filter or stopped
    usage: Usage
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: np.ndarray | None = None  # [steps], if asked for and the model gives them
    evidence: Mapping[type, object] = field(default_factory=dict)  # by `Capture.readers`
    tokens: tuple[int, ...] = ()  # local models only, end-of-sequence included
    cached_tokens: int = 0  # of the input: the policy's fixed opening, which a local model computes only once
    warnings: tuple[str, ...] = ()
    thinking: str = ""  # kept out of `text` and `logprobs`
    alternatives: tuple[tuple[str, float], ...] = ()  # a remote model's likeliest first tokens, with log-probabilities
    raw_logprobs: Json | None = None  # in OpenAI's form, if the caller asked for them
    refused: bool = False  # `text` is the model's refusal
    state: Json = field(default_factory=dict)  # the provider's own fields on its message
    version: str = ""  # the model that a server says has answered, where that is not the name that it was asked by
    is_cut_by_us: bool = False  # it ended at a token limit that neither the caller nor the policy chose
    pieces: tuple[Piece, ...] = ()  # for the caller, if this answer is served
    is_opaque: bool = False  # it passes through, and holds something that we cannot read


@dataclass(frozen=True)
class Identity:
    """What a stored run or profile remembers of a model."""

    name: str
    revision: str = ""
    precision: str = ""
    template: str = ""  # a hash of the chat template and its options


class Backend:
    """A model, ready to answer. What it can give is declared by its spec."""

    name: str  # the model's own name, for results

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        """Why this model cannot take the prompt, found without generating or loading weights."""
        return None

    def passes_through(self, prompt: Prompt) -> bool:
        """Whether the model gets the request as its client sent it."""
        return False

    async def answer(self, prompt: Prompt) -> Generation:
        """Runs on the shared loop, and stops when its task is cancelled. Raises KenrouteError."""
        raise NotImplementedError

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation | KenrouteError]:
        """The blocking form, for many prompts at once. A row that fails gives its error and spares the others."""

        async def one(prompt: Prompt) -> Generation | KenrouteError:
            try:
                async with interruptible(prompt.call):
                    return await self.answer(prompt)
            except KenrouteError as error:
                return error

        return blocking(gathered(map(one, prompts)))

    def identity(self) -> Identity:
        """Loads no weights."""
        return Identity(self.name)

    def count_parameters(self) -> float:
        """For a cost in TFLOP, or 0 if the count is unknown."""
        return 0.0

    def load(self) -> None:
        """Do now what the first call would do."""

    def close(self) -> None:
        """Release connections and weights."""
