"""The rows that stand or fall together, and so never straddle a split: a conversation, and its repeats."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from kenroute.evaluation.runs.run import RunRow
from kenroute.evaluation.sources.conversations import Links

_MOST_VARIANTS = 12  # of one question; with more, as with "Summarise the above", the question lies elsewhere


def groups_of(rows: Sequence[RunRow], links: Links) -> np.ndarray:
    """A hash of what the user and the tools said, however cased or spaced."""
    conversations = links.conversations()
    longest = [max((rows[number] for number in numbers), key=lambda row: row.trail.length) for numbers in conversations]
    hashes = [(_hash(row, ("user", "tool")), _hash(row)) for row in longest]
    variants: dict[int, set[int]] = defaultdict(set)
    for asked, whole in hashes:
        variants[asked].add(whole)
    groups = np.zeros(len(rows), np.int64)
    for numbers, (asked, whole) in zip(conversations, hashes, strict=True):
        groups[numbers] = asked if len(variants[asked]) <= _MOST_VARIANTS else whole
    return groups


def _hash(row: RunRow, roles: Collection[str] = ()) -> int:
    messages = [message for message in row.messages if message["role"] in roles] or row.messages
    text = unicodedata.normalize("NFKC", " ".join(str(message["content"]) for message in messages))
    return int.from_bytes(hashlib.sha256(" ".join(text.casefold().split()).strip(" ?!.").encode()).digest()[:7])
