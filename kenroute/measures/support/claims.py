"""The statements that an answer makes, and the words by which they are looked up in passages. English only."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import Stemmer

from kenroute.grading.words import words_of
from kenroute.measures.support.questions import affirmed
from kenroute.retrievers.documents.sentences import sentences

_GRAMMAR = """
    a about above across after again against all almost along already also although always am among an and another
    any anything are arent around as at be because been before being below between both but by can cannot cant could
    did didnt do does doesnt doing done dont down during each either else etc even ever every for from further had
    has have having he her here hers him his how i if im in into is isnt it its itself ive just ll many may me might
    more most much must my neither no none nor not now of off often on once only onto or other others otherwise our
    out over own per rather re s same several shall she should since so some something still such than that the
    their them themselves then there these they this those though through throughout thus to too toward towards
    under unless until up upon us ve very via was wasnt we well were werent what whatever when where whereas whether
    which while who whom whose why will with within without wont would yes yet you youll your youre yours yourself
    youve"""
# Words with which an answer arranges its facts or speaks of its sources. They add no fact of their own.
_SIGNPOSTS = """
    according additionally alternatively answer appear based certainly conclusion context describe document example
    finally first follow former furthermore generally given however important include indicate information instance
    lastly latter like main make mean mention moreover need next note okay overall passage please provide question
    refer say second seem source specifically state step suggest summary sure text therefore typically ultimately
    use usually various way"""

_SOURCE = r"(?:the )?(?:(?:given|provided|above|first|second|third) )?(?:passages?|documents?|context|sources?|text)"
_NUMBERS = r"(?: \d(?:(?:,|,? and| &) (?:passage )?\d)*\b)?"
_CITED = f"(?-x:(?:the information \\w+ in )?{_SOURCE}{_NUMBERS})"
_FRAME = re.compile(
    rf"""^\s*(?:[-*+•>]\s+|\#+\s+|\d{{1,3}}[.)]\s+(?=\S)|step\ \d+[:.])  # a list's marker
      | \*\*|```\w*|`|(?<!\w)\[\d+\]
      | \((?:(?:see|from|as\ \w+\ in)\ )?{_CITED}\)
      | \b(?:based\ on|according\ to|as\ \w+\ in)\ {_CITED}(?:\ provided)?,?
      | ^{_CITED}(?::|(?:\ also)?\ \w+\ that\b)
      | ^(?:however|therefore|additionally|finally|overall|in\ summary|also|sure|on\ the\ other\ hand)[,!]
      | ^(?:the\ )?(?:correct\ )?answer(?:\ to\ (?:the|your)\ question)?(?:\ is\b:?|:)
      | \bpassages?\ \d(?-x:(?:(?:,|,? and| &) \d)*)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What an answer says of its sources or of itself, and not of the subject.
_ASIDE = re.compile(
    r"""\b(?:do|does|did)(?:\ not|n['’]t)\ (?:\w+ly\ )?(?:mention|(?:provide|give|contain)\ (?:\w+\ ){0,2}information)
      | \b(?:passages?|documents?|context)\b[^.;]{0,30}\b(?:do|does|did)(?:\ not|n['’]t)\ (?:\w+ly\ )?
        (?:provide|say|state|specify|contain|give|include|answer|explain|address)
      | ^[^.;(]{0,80}\b(?:no|not|none)\b[^.;]{0,60}\b(?:in|from|by|of)\ the
        \ (?:given\ |provided\ )?(?:passages?|context)\b
      | \bno\ (?:\w+\ )?mention\b|\bunable\ to\ (?:answer|provide)
      | \bI(?:\ am|['’]m)\ (?:sorry|unable|not\ (?:able|sure))
      | \bI\ (?:cannot|can['’]t|could\ not|do\ not|don['’]t)\ (?:know|find|answer|have|tell|say|provide|determine)
      | \bI\ can\ help\b|\bhope\ (?:this|that)\ helps|\blet\ me\ know\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SHORT_FLAG = re.compile(r"(?<![\w-])-[A-Za-z]\b")
# Options, paths and names from code are terms as they stand, besides their words: -r is not -R.
_WHOLE = re.compile(r"(?<![\w/-])(?:-[A-Za-z]\b|--[A-Za-z][\w-]*|(?:/[\w.-]*\w){2,}|[^\W_]+_\w+)")
_PRONOUN = re.compile(r"\b(?:one['’]s|(?<=the )one|one(?= (?:should|can|may|must)\b))", re.IGNORECASE)
_CAMEL = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b")
_HEADING = 2  # terms
_TIMES = {"twice": "2", "thrice": "3"}
_TURN = re.compile(r"\b(?:but|however|though|although)\b,?|[;:]", re.IGNORECASE)
_YES_OR_NO = re.compile(
    r"(?:yes|(?P<no>no))(?:,? (?:it|they|you|I|we|he|she|there) \w+(?: not|['’]t)?)?[.!]?", re.IGNORECASE
)


def _stems(words: list[str]) -> list[str]:
    return Stemmer.Stemmer("english").stemWords(words)  # a new one each time: a stemmer is not thread-safe


_GRAMMAR_WORDS = frozenset(_GRAMMAR.split())
SIGNPOSTS = frozenset(_stems(_SIGNPOSTS.split()))


def terms(text: str) -> frozenset[str]:
    """The stems of the words that carry facts. A number is one term however it is written."""
    plain = _CAMEL.sub(" ", _PRONOUN.sub(" ", _SHORT_FLAG.sub(" ", text)))
    words = [_TIMES.get(word, word) for word in words_of(_ORDINAL.sub("", plain)) if word not in _GRAMMAR_WORDS]
    whole = [found if found.startswith("-") else found.casefold() for found in _WHOLE.findall(text)]
    return frozenset([*_stems(words), *whole])


@dataclass(frozen=True)
class Claim:
    """One sentence of an answer, which is `answer[start:end]`."""

    start: int
    end: int
    text: str  # without list markers and phrases such as "according to the passage"
    terms: frozenset[str]
    denied: bool = False  # the answer says that `text` is false


def claims(answer: str, question: str) -> list[Claim]:
    """The sentences that state something. A bare yes or no states the question, or denies it."""
    found, at = [], 0
    for line in answer.splitlines(keepends=True):
        for start, end in spans(line):
            text = _stated(line[start:end])
            if bare := _YES_OR_NO.fullmatch(text):
                text = affirmed(question)
            if terms(text):
                found.append(Claim(at + start, at + end, text, terms(text), bool(bare and bare["no"])))
        at += len(line)
    return found if len(found) == 1 else [claim for claim in found if not _only_leads_on(claim)]


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Where each sentence starts and ends, without the space around it."""
    at = 0
    for sentence in sentences(text):
        yield at + len(sentence) - len(sentence.lstrip()), at + len(sentence.rstrip())
        at += len(sentence)


def _only_leads_on(claim: Claim) -> bool:
    """Such as "Here are the steps", or a short heading."""
    return len(claim.terms - SIGNPOSTS) <= (_HEADING if claim.text.endswith(":") else 0)


def _stated(sentence: str) -> str:
    if aside := _ASIDE.search(sentence):  # "I am not sure, but it is 12" still states something
        turn = _TURN.search(sentence, aside.end())
        sentence = sentence[turn.end() :] if turn else ""
    for _ in range(3):  # frames nest
        sentence = _FRAME.sub("", sentence).strip()
    return sentence
