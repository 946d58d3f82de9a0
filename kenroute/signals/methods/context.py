"""What a request brings besides its question, as counts of hashed words. They need no model, and take no time."""

import re
import zlib
from functools import lru_cache

import numpy as np

from kenroute.signals.evidence import Context
from kenroute.signals.signal import Signal

_WORD = re.compile(r"[^\W\d]+|\b\d{1,3}\b")  # a longer number is an id or a date
_FRAME, _TURNS = 40_000, 2000  # characters that are read from each end


def hashed(text: str, ends: int, size: int) -> np.ndarray:
    return _hashed(text if len(text) <= 2 * ends else f"{text[:ends]} {text[-ends:]}", size)


@lru_cache(maxsize=64)
def _hashed(text: str, size: int) -> np.ndarray:
    codes = np.array([zlib.crc32(word.encode()) for word in set(_WORD.findall(text.lower()))], np.int64)
    return np.bincount(codes % size, np.where(codes >> 31, 1.0, -1.0), size)


SIGNALS = (
    Signal("application_words", Context, lambda c, _: hashed(c.frame, _FRAME, 256), 0, vector=True),
    Signal("tool_result_words", Context, lambda c, _: hashed(c.tool_results, _TURNS, 256), 0, vector=True),
    Signal("history_words", Context, lambda c, _: hashed(c.history, _TURNS, 128), 0, vector=True),
)
