"""Turning a log's scores into grades."""

import re
from collections.abc import Collection
from typing import Any

from kenroute.errors import InputError, suggest

PASS_MARK = 0.5
_WORDS = dict.fromkeys(("c", "correct", "pass", "passed", "true", "yes", "good"), True)
_WORDS |= dict.fromkeys(("i", "p", "n", "incorrect", "fail", "failed", "false", "no", "bad"), False)  # P is partial
_ABOUT_RIGHTNESS = re.compile(r"(?<!in)correct|accura|exact|match|^pass", re.IGNORECASE)
_ABOUT_ELSE = re.compile(r"incorrect|toxic|halluc|harm|bias|error|latency|cost|length|pii", re.IGNORECASE)


def passed(value: Any, mark: float | None = None) -> bool | None:
    """None if it tells neither way. Without a mark, only a number from 0 to 1 does."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return _WORDS.get(str(value).strip().lower())
    if mark is None:
        return number >= PASS_MARK if 0 <= number <= 1 else None
    return number >= mark if number == number else None


def chosen_score(names: Collection[str], asked: str | None) -> str | None:
    """The one asked for, the only one, or the only one that is named for rightness."""
    if asked:
        if asked not in names:
            raise InputError(f"no score is named '{asked}'; {suggest(asked, names) if names else 'the logs hold none'}")
        return asked
    likely = [name for name in names if not _ABOUT_ELSE.search(name)]
    if len(names) > 1:
        likely = [name for name in likely if _ABOUT_RIGHTNESS.search(name)]
    return likely[0] if len(likely) == 1 else None
