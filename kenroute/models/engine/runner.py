"""What the engine asks of a model: one forward call over chunks of many sequences. Arrays are float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from kenroute.models.engine.lens import Lens


@dataclass(frozen=True)
class Span:
    """Positions of a sequence whose hidden states are wanted."""

    start: int
    stop: int
    layers: tuple[int, ...] | None = None  # numbered as in `Lens`; None for all depth + 2
    # If set, it gets each layer's attention weights [heads, positions, keys] and the first position, and the span
    # yields its results stacked over layers in place of states.
    attention: Callable[[np.ndarray, int], np.ndarray] | None = None
    # If set, it gets the logits [positions, vocabulary] a part at a time, with the part's first position, and the span
    # yields its results joined in place of states.
    logits: Callable[[np.ndarray, int], np.ndarray] | None = None


class KVCache(Protocol):
    """The keys and values of one sequence."""

    length: int

    def grow(self, count: int) -> None: ...

    def fork(self, length: int) -> "KVCache":
        """A new sequence that starts with this one's first tokens, if the runner can branch."""


@dataclass
class Chunk:
    """The next tokens of a sequence. Making one claims its place in the cache; running it fills the outputs."""

    cache: KVCache
    tokens: Sequence[int]
    spans: Sequence[Span] = ()
    wants_logits: bool = False
    start: int = field(init=False)
    kept: list[np.ndarray] = field(init=False)  # by span: [positions, layers, hidden]
    logits: np.ndarray = field(init=False)  # [vocabulary], after the last token

    def __post_init__(self) -> None:
        self.start = self.cache.length
        self.cache.grow(len(self.tokens))


class Runner(Protocol):
    can_branch: bool
    gives_attention: bool
    reads_whole: bool  # a prompt must be one chunk
    lane: str  # the compute thread that calls it
    cache_bytes: int  # for each token
    memory: int  # the bytes that jobs may hold at once

    @property
    def lens(self) -> Lens: ...

    def new_cache(self) -> KVCache: ...

    def run(self, chunks: Sequence[Chunk]) -> None:
        """Raises MemoryError if a smaller call might succeed."""

    def rest(self) -> None:
        """Called when no job is left."""
