"""Numbers, codes and names: the words whose swap changes a fact and leaves the wording."""

import re

from kenroute.measures.support.claims import terms

_VALUE = re.compile(
    r"""(?<![\w./-])(?:(?P<flag>--?[A-Za-z][\w-]*)
      | (?P<path>(?:/[\w.-]*\w){2,})
      | (?P<number>\d+(?:[.,:]\d+)*)(?![\w(])
      | (?P<code>[A-Za-z]+[\d_]\w*|\d+[A-Za-z]+\b)
      | (?P<name>[A-Z][A-Za-z+]+))""",
    re.VERBOSE,
)
_LISTED = re.compile(r"(?: \w+)?, |,? (?:and|or) |/")  # between aliases, or the items of a list
_MOST_RIVALS = 2


def exact_terms(text: str) -> frozenset[str]:
    """The terms of its numbers, codes, options and paths, which have no synonyms."""
    return frozenset().union(*(terms(value[0]) for value in _VALUE.finditer(text) if not value["name"]))


def rivals(statement: str, premise: str, asked: frozenset[str]) -> list[str]:
    """The statement with one of its values replaced by another of the same kind, the nearest in the premise first."""
    stated, given = terms(statement), _values(premise)
    others = [other for other in given.values() if not terms(other[0]) <= stated]
    found = []
    for text, own in _values(statement).items():
        if text in given and not terms(text) <= asked:
            place = given[text]
            for other in others:
                gap = min(place.end(), other.end()), max(place.start(), other.start())
                if other.lastgroup == own.lastgroup and not _LISTED.fullmatch(premise, *gap):
                    found.append((abs(other.start() - place.start()), own.start(), own.end(), other[0]))
    return [statement[:start] + text + statement[end:] for _, start, end, text in sorted(found)[:_MOST_RIVALS]]


def _values(text: str) -> dict[str, re.Match[str]]:
    """Where each first stands."""
    first = {value[0]: value for value in reversed(list(_VALUE.finditer(text)))}
    return {word: value for word, value in first.items() if terms(word)}
