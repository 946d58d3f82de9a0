"""An answer of a few words, joined with its question into a statement. English only.

The statements are seldom grammatical, which an NLI model forgives. It does not forgive a question.
"""

import re

from kenroute.retrievers.documents.sentences import asking_part

_BE = "am|is|are|was|were"
_AUXILIARY = rf"{_BE}|do|does|did|has|have|had|can|could|may|must|should|will|would"
_YES_OR_NO = re.compile(rf"(?:{_AUXILIARY})\s+", re.IGNORECASE)
_ASKING = r"\b(?:how (?:many|much|long|often|far|old|big|large)|how|what|which|whom?|when|where|why)\b"
_WHAT_IS = re.compile(rf"(?:what|which|who)(?: (?P<be>{_BE})|['’]s) (?P<rest>.+)", re.IGNORECASE)
# The subject comes after the verb: "when does the ferry leave", but not "which app is used".
_INVERTED = re.compile(
    rf"""(?P<lead>\w+\ )?(?:when|where|why|how(?!\ m[au])(?:\ \w+)?)\ (?:{_AUXILIARY})\ (?P<rest>.+)
       | (?P<lead2>\w+\ )?(?-x:{_ASKING})(?P<noun>(?:\ \S+){{0,3}}?)
         \ (?:do|does|did|(?:{_AUXILIARY})(?=\ (?:the|an?|I|we|you|my|our)\ ))\ (?P<rest2>.+)""",
    re.VERBOSE | re.IGNORECASE,
)
_ASKS_AMOUNT = re.compile(
    r"\bhow (?:many|much|long|old)\b|\b(?:what|which) year\b|\bwhat is the (?:maximum|minimum)\b", re.IGNORECASE
)
_AMOUNT = re.compile(
    r"\b(?:no|none|nothing|free|any|all|unlimited|forever|indefinitely|until|once|half|dozens?|hundreds?|thousands?"
    r"|millions?|billions?|an? (?:second|minute|hour|day|week|month|year|decade|century|third|quarter))\b",
    re.IGNORECASE,
)
_LONGEST = 300  # characters
_FRAGMENT = 8  # words


def asked(question: str) -> str:
    start, stop = asking_part(question)
    return " ".join(question[start:stop].split())[-_LONGEST:]


def affirmed(question: str) -> str:
    """What "yes" says."""
    start = _YES_OR_NO.match(question)
    return question[start.end() if start else 0 :].rstrip("?") + "."


def answered(question: str, answer: str) -> str:
    """What the answer says, with the question's words around it."""
    question, answer = question.rstrip("?. "), answer.rstrip(".")
    if found := _WHAT_IS.fullmatch(question):
        return f"{found['rest']} {found['be'] or 'is'} {answer}."
    if found := _INVERTED.fullmatch(question):
        lead = found["lead"] or found["lead2"] or ""
        return f"{found['rest'] or found['rest2']} {lead.lower()}{answer}{found['noun'] or ''}."
    if found := re.search(_ASKING, question, re.IGNORECASE):
        return f"{question[: found.start()]}{answer}{question[found.end() :]}."
    return f"{question}: {answer}."


def is_fragment(answer: str, question: str) -> bool:
    """Whether the answer means nothing without its question: it is short, and does not take up the question's words."""
    said, before = (set(re.findall(r"\w{3,}", text.lower())) - {"the"} for text in (answer, question))
    return len(answer.split()) <= _FRAGMENT and len(said & before) < 2 and not _YES_OR_NO.match(question)


def lacks_amount(answer: str, new: frozenset[str], question: str) -> bool:
    """Whether the question asks for an amount and the answer gives none. `new` is what it adds to the question."""
    gives = _AMOUNT.search(answer) or any(re.match(r"-?\d", term) for term in new)
    return bool(_ASKS_AMOUNT.search(question)) and not gives
