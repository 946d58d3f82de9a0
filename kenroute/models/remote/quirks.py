"""What models are known to refuse, by name. Anything else is learnt from their errors."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from kenroute.models.providers import family_of

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# The changes that a request may need.
ONE_SYSTEM = "one system"  # the leading system messages are joined, and later ones become the user's
NO_MARKS = "no marks"
SHORT_IDS = "short ids"
FUNCTIONS_ONLY = "functions only"
NO_FORCING = "no forcing"  # of a tool
NO_SAMPLING = "no sampling"  # temperature and top_p
BUDGET = "thinking budget"  # Claude's older form of thinking, in place of an effort
NO_BUDGET = "no thinking budget"
NEW_LIMIT_NAME = "new limit name"


@dataclass(frozen=True)
class Quirks:
    most_output: int | None = None  # tokens
    efforts: tuple[str, ...] | None = None  # None: not known
    needs: frozenset[str] = frozenset()
    is_by_openai: bool = False  # it takes custom tools, and system messages anywhere

    def effort(self, asked: str) -> str | None:
        """The nearest that it takes."""
        if self.efforts is None or asked not in EFFORTS:
            return asked
        return min(self.efforts, key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(asked)), default=None)


_USUAL = ("low", "medium", "high")
# Every line that matches counts, and a later value replaces an earlier one.
_TABLE: list[tuple[str, dict[str, Any], set[str]]] = [
    (r"gpt-\d|o\d", {"is_by_openai": True}, {NO_MARKS}),
    (r"gpt-4o", {"most_output": 16_384, "efforts": ()}, set()),
    (r"gpt-4\.1", {"most_output": 32_768, "efforts": ()}, set()),
    (r"o\d", {"efforts": _USUAL}, {NEW_LIMIT_NAME}),
    (r"gpt-[5-9]", {"most_output": 128_000}, {NEW_LIMIT_NAME}),
    (r"gpt-5\.[2-9]", {"efforts": ("none", *_USUAL, "xhigh")}, set()),
    (r"gpt-6", {"efforts": (*_USUAL, "xhigh", "max")}, set()),
    (r"gpt-6(-sol|.*-luna)", {"efforts": ("none", *_USUAL, "xhigh", "max")}, set()),
    (r"claude-\w+-4[-.]5", {"most_output": 64_000}, {BUDGET, ONE_SYSTEM}),
    (r"claude-\w+-4[-.]6", {"most_output": 128_000, "efforts": ("none", *_USUAL, "max")}, {ONE_SYSTEM}),
    (r"claude-\w+-(4[-.][7-9]|[5-9])", {"most_output": 128_000}, {NO_SAMPLING, NO_BUDGET}),
    (r"claude-\w+-4[-.]7", {}, {ONE_SYSTEM}),
    (r"claude-(opus|sonnet)-5[-.][5-9]|claude-(fable|mythos)-5[-.]\d", {}, {NO_FORCING}),
    (r"gemini-[2-9]", {"most_output": 65_536}, set()),
    (r"gemini-3\.[6-9]", {"efforts": _USUAL}, {NO_SAMPLING}),
    (r"deepseek-chat", {"most_output": 8192}, set()),
    (r"gpt-oss|qwen|gemma|m\w+stral", {}, {ONE_SYSTEM}),  # gpt-oss drops a later one without a word
    (r"m\w+stral|codestral|devstral", {}, {SHORT_IDS}),
]


@cache
def quirks_of(name: str) -> Quirks:
    found, family = Quirks(), family_of(name).rpartition("/")[2]
    for pattern, values, needs in _TABLE:
        if re.match(pattern, family):
            found = replace(found, **values, needs=found.needs | needs)
    return found
