"""The log-probabilities of an answer's own tokens. Open servers list the thinking's tokens before them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

_ROUNDING = 1e-3  # how far above 0 a true log-probability can come out


def of_answer(entries: Sequence[Any], answer: str) -> Sequence[Any]:
    """The entries from the answer's first token on."""
    tokens = [_bytes(entry) for entry in entries]
    joined, wanted = b"".join(tokens), answer.strip().encode()
    start = joined.rfind(wanted)
    if start < 0 or len(joined) - start - len(wanted) > 64:  # spelt another way, or found only in the thinking
        closers = [n for n, token in enumerate(tokens) if b"</think>" in token]
        if closers:
            return entries[closers[-1] + 1 :]
        start = len(joined) - len(wanted)
    ends = accumulate(map(len, tokens))
    return entries[next((n for n, end in enumerate(ends) if end > start), len(entries)) :]


def values(entries: Sequence[Any]) -> np.ndarray | None:
    """None unless each is a log-probability. A server that sends raw logits would pass any threshold."""
    found = [entry.get("logprob") if isinstance(entry, dict) else None for entry in entries]
    if not found or not all(isinstance(v, int | float) and math.isfinite(v) and v <= _ROUNDING for v in found):
        return None
    return np.minimum(np.array(found, dtype=np.float64), 0)


def alternatives(entries: Sequence[Any]) -> tuple[tuple[str, float], ...]:
    """The likeliest tokens at the first step."""
    listed = (entries[0].get("top_logprobs") if entries and isinstance(entries[0], dict) else None) or ()
    found = values(listed) if isinstance(listed, list) else None
    return () if found is None else tuple((str(e.get("token")), float(v)) for e, v in zip(listed, found, strict=True))


def _bytes(entry: Any) -> bytes:
    if not isinstance(entry, dict):
        return b""
    try:
        return bytes(list(entry["bytes"])) or str(entry["token"]).encode(errors="replace")
    except (KeyError, TypeError, ValueError):
        return str(entry.get("token") or "").encode(errors="replace")
