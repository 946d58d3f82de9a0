"""What the engine asks of a model: one forward call over chunks of many sequences. Arrays are float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from kenroute.models.engine.lens import Lens


@dataclass(frozen=True)
class Span:
    """Positions of a sequence to look into. The runner hands them over in parts, so that memory stays bounded.

    `reduce` gets each part with its first position, and what it returns is joined along the first axis. A part is
    states [positions, layers, hidden], logits [positions, vocabulary], or one layer's attention weights
    [heads, positions, keys]. For attention, the layers' results are stacked along a new second axis.
    """

    start: int
    stop: int
    layers: tuple[int, ...] | None = None  # of the states, numbered as in `Lens`; None for all depth + 2
    reduce: Callable[[np.ndarray, int], np.ndarray] = lambda part, first: part
    reads: Literal["states", "logits", "attention"] = "states"
    parts: list[np.ndarray] = field(default_factory=list)

    def take(self, part: np.ndarray, first: int) -> None:
        self.parts.append(self.reduce(part, first))

    @property
    def value(self) -> np.ndarray:
        return np.concatenate(self.parts or [np.empty(0, np.float32)])


def clipped(spans: Sequence[Span], start: int, stop: int) -> list[Span]:
    """What lies of the spans between these positions. A piece shares its `parts` with the whole."""
    pieces = (replace(span, start=max(span.start, start), stop=min(span.stop, stop)) for span in spans)
    return [piece for piece in pieces if piece.start < piece.stop]


class KVCache:
    """The keys and values of one sequence."""

    length = 0

    def grow(self, count: int) -> None:
        self.length += count

    def fork(self, length: int) -> "KVCache":
        """A new sequence that starts with this one's first tokens, if the runner can branch."""
        raise NotImplementedError


@dataclass(eq=False)
class Chunk:
    """The next tokens of a sequence. Making one claims its place in the cache; running it fills the rest."""

    cache: KVCache
    tokens: Sequence[int]
    spans: Sequence[Span] = ()
    wants_logits: bool = False
    logits: np.ndarray = field(init=False)  # [vocabulary], after the last token

    def __post_init__(self) -> None:
        self.start = self.cache.length
        self.cache.grow(len(self.tokens))
        self.stop = self.cache.length
        self.spans = clipped(self.spans, self.start, self.stop)


class Runner(ABC):
    can_branch = gives_attention = False
    reads_whole = False  # a prompt must be one chunk
    lens: Lens
    lane: str  # the compute thread that calls it
    cache_bytes: int  # for each token
    memory = 0  # the bytes that jobs may hold at once

    @abstractmethod
    def new_cache(self) -> KVCache: ...

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> None:
        """Raises MemoryError if a smaller call might succeed."""

    def rest(self) -> None:  # noqa: B027
        """Called when no job is left."""
