"""Signals of the retrieved passages, and of the words that an answer shares with them."""

import re

import numpy as np

from kenroute.signals.evidence import AnswerText, Pasted, Retrieved
from kenroute.signals.signal import AT_LEAST_ZERO, PROBABILITY, Signal

FUNCTION_WORDS = frozenset(
    """a an the of in on at to by for from with as and or is are was were be do does did it its they their he she this
    that these there i what which who when where why how""".split()  # noqa: SIM905
)


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) - FUNCTION_WORDS


def _share(part: set[str], whole: set[str]) -> float:
    return len(part & whole) / len(part) if part else 0.0


def _passage_words(evidence: Retrieved | AnswerText) -> set[str]:
    return words(" ".join(passage.text for passage in evidence.passages))


def retrieval_score(retrieved: Retrieved, _: object) -> float:
    return max((passage.score for passage in retrieved.passages), default=-1.0)


def retrieval_shape(retrieved: Retrieved, _: object) -> np.ndarray:
    """The share of the question's words that the passages hold, and the passages' length."""
    found = _passage_words(retrieved)
    return np.array([_share(words(retrieved.question), found), np.log1p(len(found))])


def passage_overlap(answer: AnswerText, _: object) -> float:
    """The share of the answer's new words (not the question's) that the passages hold."""
    return _share(words(answer.text) - words(answer.question), _passage_words(answer))


def question_overlap(answer: AnswerText, _: object) -> float:
    """The share of the answer's words that only repeat the question."""
    return _share(words(answer.text), words(answer.question))


SIGNALS = (
    Signal("retrieval_score", Retrieved, retrieval_score, 1, (-1.0, 1.0)),
    Signal("coverage", Retrieved, lambda retrieved, _: retrieved.coverage, 1, (-2.0, 2.0)),
    Signal("pasted_passages", Pasted, lambda pasted, _: pasted.passages, 0, AT_LEAST_ZERO),
    Signal("tool_results", Pasted, lambda pasted, _: pasted.tool_results, 0, AT_LEAST_ZERO),
    Signal("retrieval_shape", Retrieved, retrieval_shape, 0, vector=True),
    Signal("passage_overlap", AnswerText, passage_overlap, 1, PROBABILITY),
    Signal("question_overlap", AnswerText, question_overlap, -1, PROBABILITY),
)
