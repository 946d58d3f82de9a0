"""Signals that need nothing from inside a model, and so can choose among hosted ones."""

from kenroute.grading.final import final_answer, same_answer
from kenroute.options import ModelName, Options
from kenroute.signals.evidence import Opinions, PromptSize, QueryEmbedding
from kenroute.signals.signal import AT_LEAST_ZERO, PROBABILITY, Signal


class EmbeddingOptions(Options):
    embedder: ModelName | None = None  # None: the one that indexes documents by default
    revision: str | None = None


def agreement(opinions: Opinions, _: object) -> float:
    """The share of the second opinions whose final answer is the route's."""
    own, *others = (final_answer(text, calls, opinions.question) for text, calls in opinions.replies)
    return sum(same_answer(own, other) for other in others) / len(others)


SIGNALS = (
    Signal("prompt_bytes", PromptSize, lambda prompt, _: prompt.bytes, -1, AT_LEAST_ZERO),
    Signal("query_embedding", QueryEmbedding, lambda query, _: query.vector, 0, options=EmbeddingOptions, vector=True),
    Signal("agreement", Opinions, agreement, 1, PROBABILITY),
)
