"""Signals of the user's own."""

from collections.abc import Callable
from typing import Any, Literal

from kenroute.errors import InputError, suggest
from kenroute.signals.evidence import AnswerLogprobs, AnswerText, Evidence, QueryText, Retrieved
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Signal

_NEEDS: dict[str, type[Evidence]] = {
    "query": QueryText,
    "passages": Retrieved,
    "answer": AnswerText,
    "logprobs": AnswerLogprobs,
}
_BUILT_IN = frozenset(REGISTRY) | {"any"}


def register_signal(
    name: str, compute: Callable[[Any], float], *, needs: str, direction: Literal[1, -1, 0] = 1
) -> None:
    """Let policies that are loaded from now on name a signal of your own.

    `needs` chooses the stage and the record that `compute` gets. Under `when`: "query" (`.text`) or "passages"
    (`.question`, `.passages`). Under `verify`: "answer" (`.question`, `.text`, `.finish_reason`, `.passages`) or
    "logprobs" (`.logprobs`). `direction` is 1 if higher is better, -1 if lower is, and 0 if unknown.
    """
    if name in _BUILT_IN or not name.isidentifier():
        raise InputError(f"'{name}' cannot name a signal: it is built in, or not an identifier. Choose another")
    if needs not in _NEEDS:
        raise InputError(f"a signal cannot need '{needs}'; {suggest(needs, _NEEDS)}")
    REGISTRY[name] = Signal(name, _NEEDS[needs], lambda evidence, _: compute(evidence), direction)
