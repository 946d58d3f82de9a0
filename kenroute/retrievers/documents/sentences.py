"""Finding where sentences, list items and table rows end."""

import re

_BREAK = re.compile(
    r"""(?P<stop>[.!?…؟।]["'”’)\]*_]{0,3})\s+   # a full stop, unless the words around it say otherwise
      | [。！？][」』”）]?\s*
      | \n[ \t]*\n\s*                           # a blank line
      | \n(?=[ \t]{0,12}(?:[-*+•|]|\d{1,3}[.)])\s)  # the next item or row
    """,
    re.VERBOSE,
)
_SHORTENED = re.compile(
    r"(?:(?<![\w'’°])(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Rev|Figs?|Eq|[Vv]ol|vs|cf|approx|e\.g|i\.e)"
    r"|(?:^|\n)[ \t]*\d{1,3})\Z"  # the number of a list item
)
_LABELLED = re.compile(r"^[ \t#*]*(?:user )?(?:question|query)\**:[\s*]*(\S.*)", re.IGNORECASE | re.MULTILINE)
_OWN_LINE = re.compile(r"\n([A-Z][a-z]+ \S+ .*\?)\Z")
_BEFORE_NUMBER = re.compile(r"\b(?:Nos?|pp?|c|ca|Art|Sec|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\Z")


def sentences(text: str) -> list[str]:
    """The text's sentences, each with the space after it, so that they join to give the text again."""
    found, start = [], 0
    for match in _BREAK.finditer(text):
        if match["stop"] and match[0].count("\n") < 2 and _runs_on(text, match):
            continue
        if text[start : match.end()].strip():
            found.append(text[start : match.end()])
            start = match.end()
    if text[start:].strip():
        found.append(text[start:])
    return found


def _runs_on(text: str, match: re.Match[str]) -> bool:
    if match["stop"] != ".":
        return len(match["stop"]) > 1 and text[match.end() : match.end() + 1].islower()  # "Why?" she asked
    start, following = max(0, match.start() - 16), text[match.end() : match.end() + 1]
    if following.isdigit() and _BEFORE_NUMBER.search(text, start, match.start()):
        return True
    return following.islower() or bool(_SHORTENED.search(text, start, match.start()))


def asking_part(message: str) -> tuple[int, int]:
    """Where a message asks: the line that a template calls its question, its last question, or its last sentence."""
    if labelled := list(_LABELLED.finditer(message)):
        return labelled[-1].span(1)
    parts = sentences(message) or [message]
    at = next((n for n in reversed(range(len(parts))) if parts[n].rstrip().endswith("?")), len(parts) - 1)
    start = sum(map(len, parts[:at]))
    own_line = _OWN_LINE.search(parts[at].rstrip())  # the line above it may end with no full stop
    return start + (own_line.start(1) if own_line else 0), start + len(parts[at])
