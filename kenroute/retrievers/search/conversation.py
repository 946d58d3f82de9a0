"""Telling a follow-up, which needs the earlier turns to be understood, from a change of subject."""

import re
from collections.abc import Sequence

from kenroute.queries import Message
from kenroute.records import Passage
from kenroute.retrievers.terms import terms

_CHARACTERS = 300  # of each earlier turn: enough to name its subject
_QUESTIONS = 3  # the most that a chain of follow-ups reaches back
_CARRIES_ON = re.compile(
    r"^\W*(?:(?:ok(?:ay)?|thanks|thank you|great)\W+)?(?:and|but|or|also|so|then|for|in|what if|(?:what|how) about)\b"
    r"|\b(?:it|its|they|them|their|this|that|these|those|there|ones?|same|else|instead|too|again|former|latter)\b",
    re.IGNORECASE,
)
_PERSON = re.compile(r"\b(?:he|him|his|she|her|hers)\b", re.IGNORECASE)
_EMPTY = frozenset(terms("much many long often exactly more explain mean example really say elaborate detail go"))


def context_of(history: Sequence[Message]) -> str:
    """The last reply, after the questions since the last one that could stand alone."""
    turns = [history[-1]] if history and history[-1].role != "user" else []
    for question in [message for message in reversed(history) if message.role == "user"][:_QUESTIONS]:
        turns.insert(0, question)
        if not leans_back(question.text):
            break
    return " ".join(turn.text[:_CHARACTERS] for turn in turns)


def leans_back(question: str) -> bool:
    """Whether its wording could point to an earlier turn: "And part-time ones?", "When did he die?", "Why?"."""
    return bool(_CARRIES_ON.search(question) or _PERSON.search(question)) or len(terms(question)) <= 1


def is_follow_up(question: str, passages: Sequence[Passage], related: bool) -> bool:
    """For a question that leans back. "Is it raining?" does so too, but has nothing to do with the subject.

    `passages` were found with the earlier turns; `related` says that the question alone is near the first of them.
    """
    words = set(terms(question)) - _EMPTY
    if not words or _PERSON.search(question):
        return True
    shared = words & {term for passage in passages for term in terms(passage.shown)}
    return related or len(shared) * 2 >= len(words)
