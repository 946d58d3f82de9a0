"""What signals are computed from. A signal names one of these records, and only named records are ever measured."""

from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

import numpy as np

from kenroute.capabilities import Capability
from kenroute.records import Citation, Passage, ToolCall

Stage = Literal["when", "verify"]
# free: at hand. gate: the gate's one forward call. retrieval: a search. embedder: its pass over the question.
# generation: captured while the answer is decoded.
# extra: further model calls, made only when the condition gets that far.
Source = Literal["free", "gate", "retrieval", "embedder", "generation", "extra"]


@dataclass_transform(frozen_default=True)
class Evidence:
    """Each subclass is a frozen dataclass."""

    stage: ClassVar[Stage] = "when"
    source: ClassVar[Source] = "free"
    needs_gate: ClassVar[Capability | None] = None  # from the gate's model
    needs_answerer: ClassVar[Capability | None] = None  # from the model that answered
    needs_passages: ClassVar[bool] = False  # the route must have a retriever

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)


Kind = type[Evidence]


class _OfGate(Evidence):
    source = "gate"
    needs_gate = Capability.STATES


class _Captured(Evidence):
    stage, source = "verify", "generation"
    needs_answerer = Capability.STATES


class _AfterAnswer(Evidence):
    stage, source = "verify", "extra"


class QueryText(Evidence):
    text: str
    structured: bool = False  # the request offers tools or asks for JSON


class Pasted(Evidence):
    passages: int  # that the prompt itself holds
    tool_results: int  # since the question


class PromptSize(Evidence):
    bytes: int  # of every message, the tools and the response format


class Context(Evidence):
    frame: str  # the system prompt, the tools and the schema
    tool_results: str  # those that end the request
    history: str  # the turns before the question, and the tools that were called since


class QueryEmbedding(Evidence):
    source = "embedder"
    vector: np.ndarray


class QueryLength(Evidence):
    needs_gate = Capability.TOKENS
    tokens: int  # of the question and the turns before it, without system prompts


class Assessment(_OfGate):
    margins: np.ndarray  # [positions, hidden states]: the Yes logit less the No logit


class AssessmentState(_OfGate):
    state: np.ndarray  # [hidden]: where Yes or No would begin, two thirds deep


class QuickAnswer(_OfGate):
    """The next-token distribution where a short answer would begin."""

    entropy: float  # nats
    top_logits: np.ndarray  # [k], falling
    top_logprobs: np.ndarray  # [k]
    top_tokens: tuple[str, ...]
    state: np.ndarray  # [hidden], two thirds deep
    question: str


class QueryTokens(_OfGate):
    needs_gate = Capability.LOGITS
    logprobs: np.ndarray  # of the question's tokens after the first


class QueryState(_OfGate):
    state: np.ndarray  # [hidden]: the mean over the question's tokens, two thirds deep


class PromptState(_OfGate):
    state: np.ndarray  # [hidden]: where the reply would begin, two thirds deep


class Retrieved(Evidence):
    source = "retrieval"
    question: str
    passages: tuple[Passage, ...]  # best first
    coverage: float = -1.0  # 0 or more where the documents cover the question


class AnswerText(Evidence):
    stage = "verify"
    question: str
    text: str
    finish_reason: str
    tokens: int
    passages: tuple[Passage, ...]


class Opinions(Evidence):
    stage = "verify"
    question: str
    replies: tuple[tuple[str, tuple[ToolCall, ...]], ...]  # the route's text and calls, then each second opinion's


class AnswerLogprobs(_Captured):
    needs_answerer = Capability.LOGPROBS
    logprobs: np.ndarray  # [steps], end-of-sequence included where the model reports it


class AnswerLogits(_Captured):
    needs_answerer = Capability.LOGITS
    top_logits: np.ndarray  # [steps, k], raw and falling


class AnswerGeometry(_Captured):
    top_logits: np.ndarray  # [steps, k], raw and falling
    layer_entropies: np.ndarray  # [hidden states]: the collision entropy of each layer's trajectory


class ProxyReading(_AfterAnswer):
    """Another model's answer, read through the gate's model."""

    needs_gate = Capability.STATES
    logprobs: np.ndarray
    geometry: AnswerGeometry


class LayerDivergences(_Captured):
    maps: np.ndarray  # [temperatures, blocks, blocks]


class AnswerState(_Captured):
    state: np.ndarray  # [hidden]: the mean over the answer's tokens, two thirds deep


class NewWords(_Captured):
    """The tokens of the answer's own words: those that the prompt's end lacks, less the function words."""

    logprobs: np.ndarray  # [tokens]
    top_logits: np.ndarray  # [tokens, k]
    is_name: np.ndarray  # [tokens]: its word has a capital or a digit
    end_state: np.ndarray  # [hidden]: at the answer's last token, two thirds deep


class TrueFalseLogits(_AfterAnswer):
    """The answering model's judgement of its own answer."""

    needs_answerer = Capability.LOGITS
    true: np.ndarray  # the logit of each spelling
    false: np.ndarray


class AnswerAttention(_AfterAnswer):
    needs_answerer = Capability.LAYERS
    logprobs: np.ndarray  # [steps]
    previous: np.ndarray  # [layers, heads, steps - 1]: each token's attention to the one before it


class QueryAttention(Evidence):
    source = "extra"
    needs_gate = Capability.LAYERS
    logprobs: np.ndarray  # of the question's tokens after the first
    received: np.ndarray  # by each of those: the mean over layers, heads and the tokens that can see it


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


class Samples(_AfterAnswer):
    """Further answers to the same prompt, grouped by meaning."""

    log_weights: np.ndarray  # [samples]: log p - log q
    controls: np.ndarray  # [samples]: surprisal less entropy, summed over steps; 0 where the model hides its logits
    clusters: np.ndarray  # [samples, turns]
    texts: tuple[tuple[str, ...], ...]  # by sample and turn


class SampledPairs(Samples):
    """Each second answer was asked for with the first in view."""


class Support(_AfterAnswer):
    needs_passages = True
    citations: tuple[Citation, ...]  # one for each sentence that states something
    relevance: float = 1.0  # how surely those sentences answer the question
