"""What the engine asks of a model: one forward call over many sequences, and a lens on its states. All is float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from kenroute.models.engine.conversations import Conversations

Finisher = Callable[[Any], Any]  # from the head's output to the logits


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def largest(logits: np.ndarray, k: int) -> np.ndarray:
    """[..., vocabulary] -> [..., k], falling."""
    return -np.sort(np.partition(-logits, k - 1)[..., :k])


def fitted_finish(bare: Any, expected: Any, cap: float | None, scale: float | None, tanh: Any) -> Finisher:
    """What a model does to its head's `bare` logits: a cap, a scale either way, or nothing. For arrays or tensors."""
    options: list[Finisher] = []
    if cap:
        options.append(lambda z: tanh(z / cap) * cap)
    if scale:
        options += [lambda z: z * scale, lambda z: z / scale]
    options.append(lambda z: z)
    return min(options, key=lambda finish: float(((finish(bare) - expected) ** 2).sum()))


class Lens(ABC):
    """States are numbered as transformers returns them: 0 is the embedding and `depth` is the last, already normed.
    `depth + 1` is the last block's output before that norm.
    """

    depth: int
    hidden: int
    vocabulary: int

    @abstractmethod
    def norm(self, states: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def logits_of(self, states: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """[..., hidden] -> [..., len(tokens)]"""

    def logits(self, states: np.ndarray) -> np.ndarray:
        """[..., hidden] -> [..., vocabulary], for a model that gives `Capability.LAYERS`."""
        raise NotImplementedError

    def normed(self, states: np.ndarray) -> np.ndarray:
        """[..., depth + 1, hidden] as transformers returns them -> all of them normed once."""
        return np.concatenate([self.norm(states[..., :-1, :]), states[..., -1:, :]], axis=-2)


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

    def cut(self, length: int) -> None:
        """Forget the tokens from here on, if the runner has `free_rows`."""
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
    free_rows = 1  # a call of this many tokens takes little longer than a call of one

    @property
    def step_tokens(self) -> int:
        """Bounds a call's activations, and how long decoding rows wait. A wide model's would leave a CPU's cache."""
        return 128 if self.lane == "cpu" and self.lens.hidden >= 2048 else 512

    @cached_property
    def conversations(self) -> Conversations:
        return Conversations()

    @abstractmethod
    def new_cache(self) -> KVCache: ...

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> None:
        """Raises MemoryError if a smaller call might succeed."""

    def rest(self) -> None:  # noqa: B027
        """Called when no job is left."""
