"""Guessing an answer's next tokens from its prompt and its own start. The model checks a guess in one call."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 4  # tokens


class Guesser:
    def __init__(self, prompt: Sequence[int], room: int) -> None:
        self._tokens, self._length = np.empty(len(prompt) + room, np.int32), len(prompt)
        self._tokens[: len(prompt)] = prompt

    def add(self, token: int) -> None:
        self._tokens[self._length] = token
        self._length += 1

    def guess(self, most: int) -> list[int]:
        """What followed the last place that ends as the text does now. The longer the match, the longer the guess."""
        tokens = self._tokens[: self._length]
        ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        if not len(ends):
            return []
        while matched < min(_LONGEST_MATCH, len(tokens)):
            longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        return tokens[ends[-1] + 1 :][: min(most, 2 * matched - 1)].tolist()
