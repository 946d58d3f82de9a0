"""Numbers, codes and names: the words whose swap changes a fact and leaves the wording."""

import re
from collections.abc import Iterator

from kenroute.measures.nli.claims import terms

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
    stated, found = terms(statement), []
    for own in _values(statement):
        at = next((value.start() for value in _values(premise) if value[0] == own[0]), None)
        if at is None or terms(own[0]) <= asked:
            continue
        for other in _values(premise):
            between = premise[min(at + len(own[0]), other.end()) : max(at, other.start())]
            if other.lastgroup == own.lastgroup and not terms(other[0]) <= stated and not _LISTED.fullmatch(between):
                found.append((abs(other.start() - at), statement[: own.start()] + other[0] + statement[own.end() :]))
    return list(dict.fromkeys(text for _, text in sorted(found)))[:_MOST_RIVALS]


def _values(text: str) -> Iterator[re.Match[str]]:
    return (value for value in _VALUE.finditer(text) if terms(value[0]))
