"""What signals are computed from. A signal names one of these records, and only named records are ever measured."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from kenroute.capabilities import Capability
from kenroute.records import Citation, Passage, ToolCall

Stage = Literal["when", "verify"]
# free: at hand. gate: the gate's one forward call. retrieval: a search. embedder: its pass over the question.
# generation: captured while the answer is decoded.
# extra: further model calls, made only when the condition gets that far.
Source = Literal["free", "gate", "retrieval", "embedder", "generation", "extra"]


class Evidence:
    stage: ClassVar[Stage] = "when"
    source: ClassVar[Source] = "free"
    needs_gate: ClassVar[Capability | None] = None  # from the gate's model
    needs_answerer: ClassVar[Capability | None] = None  # from the model that answered
    needs_passages: ClassVar[bool] = False  # the route must have a retriever


@dataclass(frozen=True)
class QueryText(Evidence):
    text: str
    structured: bool = False  # the request offers tools or asks for JSON


@dataclass(frozen=True)
class PromptSize(Evidence):
    bytes: int  # of every message, the tools and the response format


@dataclass(frozen=True)
class QueryEmbedding(Evidence):
    source = "embedder"
    vector: np.ndarray


@dataclass(frozen=True)
class QueryLength(Evidence):
    needs_gate = Capability.TOKENS
    tokens: int  # of the question and the turns before it, without system prompts


@dataclass(frozen=True)
class Assessment(Evidence):
    source = "gate"
    needs_gate = Capability.STATES
    margins: np.ndarray  # [positions, hidden states]: the Yes logit less the No logit


@dataclass(frozen=True)
class QuickAnswer(Evidence):
    """The next-token distribution where a short answer would begin."""

    source = "gate"
    needs_gate = Capability.STATES
    entropy: float  # nats
    top_logits: np.ndarray  # [k], falling
    top_logprobs: np.ndarray  # [k]
    top_tokens: tuple[str, ...]
    state: np.ndarray  # [hidden], two thirds deep
    question: str


@dataclass(frozen=True)
class QueryTokens(Evidence):
    source = "gate"
    needs_gate = Capability.LOGITS
    logprobs: np.ndarray  # of the question's tokens after the first


@dataclass(frozen=True)
class QueryState(Evidence):
    source = "gate"
    needs_gate = Capability.STATES
    state: np.ndarray  # [hidden]: the mean over the question's tokens, two thirds deep


@dataclass(frozen=True)
class Retrieved(Evidence):
    source = "retrieval"
    question: str
    passages: tuple[Passage, ...]  # best first
    coverage: float = -1.0  # 0 or more where the documents cover the question


@dataclass(frozen=True)
class AnswerText(Evidence):
    stage = "verify"
    question: str
    text: str
    finish_reason: str
    tokens: int
    passages: tuple[Passage, ...]


@dataclass(frozen=True)
class Opinions(Evidence):
    stage = "verify"
    question: str
    replies: tuple[tuple[str, tuple[ToolCall, ...]], ...]  # the route's text and calls, then each second opinion's


@dataclass(frozen=True)
class AnswerLogprobs(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.LOGPROBS
    logprobs: np.ndarray  # [steps], end-of-sequence included where the model reports it


@dataclass(frozen=True)
class AnswerLogits(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.LOGITS
    top_logits: np.ndarray  # [steps, k], raw and falling


@dataclass(frozen=True)
class AnswerGeometry(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.STATES
    top_logits: np.ndarray  # [steps, k], raw and falling
    layer_entropies: np.ndarray  # [hidden states]: the collision entropy of each layer's trajectory


@dataclass(frozen=True)
class ProxyReading(Evidence):
    """Another model's answer, read through the gate's model."""

    stage, source = "verify", "extra"
    needs_gate = Capability.STATES
    logprobs: np.ndarray
    geometry: AnswerGeometry


@dataclass(frozen=True)
class LayerDivergences(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.STATES
    maps: np.ndarray  # [temperatures, blocks, blocks]


@dataclass(frozen=True)
class AnswerState(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.STATES
    state: np.ndarray  # [hidden]: the mean over the answer's tokens, two thirds deep


@dataclass(frozen=True)
class TrueFalseLogits(Evidence):
    """The answering model's judgement of its own answer."""

    stage, source = "verify", "extra"
    needs_answerer = Capability.LOGITS
    true: np.ndarray  # the logit of each spelling
    false: np.ndarray


@dataclass(frozen=True)
class AnswerAttention(Evidence):
    stage, source = "verify", "extra"
    needs_answerer = Capability.LAYERS
    logprobs: np.ndarray  # [steps]
    previous: np.ndarray  # [layers, heads, steps - 1]: each token's attention to the one before it


@dataclass(frozen=True)
class QueryAttention(Evidence):
    source = "extra"
    needs_gate = Capability.LAYERS
    logprobs: np.ndarray  # of the question's tokens after the first
    received: np.ndarray  # by each of those: the mean over layers, heads and the tokens that can see it


@dataclass(frozen=True)
class Beliefs(Evidence):
    """Its four kinds differ in whose tokens are read, and over a window of layers or all of them."""

    source = "extra"
    energies: np.ndarray  # [tokens, transitions]


class AnswerBeliefs(Beliefs):
    stage = "verify"
    needs_answerer = Capability.LAYERS


class AnswerBeliefProfile(AnswerBeliefs):
    pass


class QueryBeliefs(Beliefs):
    needs_gate = Capability.LAYERS


class QueryBeliefProfile(QueryBeliefs):
    pass


@dataclass(frozen=True)
class Samples(Evidence):
    """Further answers to the same prompt, grouped by meaning."""

    stage, source = "verify", "extra"
    log_weights: np.ndarray  # [samples]: log p - log q
    controls: np.ndarray  # [samples]: surprisal less entropy, summed over steps; 0 where the model hides its logits
    clusters: np.ndarray  # [samples, turns]
    texts: tuple[tuple[str, ...], ...]  # by sample and turn


class SampledPairs(Samples):
    """Each second answer was asked for with the first in view."""


@dataclass(frozen=True)
class Support(Evidence):
    stage, source, needs_passages = "verify", "extra", True
    citations: tuple[Citation, ...]  # one for each sentence that states something
    relevance: float = 1.0  # how surely those sentences answer the question
