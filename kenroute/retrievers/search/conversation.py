"""Telling a follow-up, which needs the earlier turns to be understood, from a change of subject."""

import re
from collections.abc import Sequence

from kenroute.messages.queries import Message
from kenroute.records import Passage
from kenroute.retrievers.terms import search_terms

_CHARACTERS = 300  # of each earlier turn: enough to name its subject
_QUESTIONS = 3  # the most that a chain of follow-ups reaches back
_CARRIES_ON = re.compile(
    r"^\W*(?:(?:ok(?:ay)?|thanks|thank you|great)\W+)?(?:and|but|or|also|so|then|for|what if|(?:what|how) about)\b"
    r"|\b(?:it|this|that|there|one|same|else|instead|too|again)\b",
    re.IGNORECASE,
)
# Unlike "it" and "that", these nearly always stand for something that was named.
_PRONOUN = re.compile(r"\b(?:he|him|his|she|her|hers|its|they|them|their|these|those|ones|former|latter)\b", re.I)
_NAME = re.compile(r"(?<=[a-z,] )[A-Z]\w+")
_PLEASANTRY = re.compile(r"(?:\W*(?:ok(?:ay)?|thanks|thank you|great|hello|hi|bye|goodbye)\b)+\W*", re.IGNORECASE)
_EMPTY = frozenset(
    search_terms(
        "much many long often exactly more explain mean example really say elaborate detail go all don get not time"
    )
)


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
    return bool(_CARRIES_ON.search(question)) or _has_pronoun(question) or len(_subject(question)) <= 1


def share_held(question: str, passages: Sequence[Passage]) -> float:
    """The largest share of the question's own words that one passage has."""
    words = _subject(question)
    held = max((len(words.intersection(search_terms(passage.shown))) for passage in passages), default=0)
    return held / len(words) if words else 0.0


def has_all_words(question: str, passage: Passage) -> bool:
    return len(_subject(question)) > 1 and share_held(question, [passage]) == 1


def is_follow_up(question: str, passages: Sequence[Passage], related: bool) -> bool:
    """Whether a question goes on with the subject. "Is it raining?" leans back, but does not.

    `passages` were found with the earlier turns; `related` says that the question alone is near one of them.
    """
    known = {term for passage in passages for term in search_terms(passage.shown)}
    if _PLEASANTRY.fullmatch(question) or set(search_terms(" ".join(_NAME.findall(question)))) - known:
        return False
    if not _subject(question) or _has_pronoun(question):
        return True
    share = share_held(question, passages)
    if leans_back(question):
        return related or share >= 0.5
    return share > 0.5 or (related and share >= 0.5)


def _subject(question: str) -> set[str]:
    return set(search_terms(question)) - _EMPTY


def _has_pronoun(question: str) -> bool:
    """One that comes too early to stand for a word of the question, as it does in "Do cats purr when they sleep?"."""
    found = _PRONOUN.search(question)
    return found is not None and len(_subject(question[: found.start()])) <= 1
