"""What the route loop asks of a retriever."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kenroute.records import Passage


@dataclass(frozen=True)
class Hits:
    passages: tuple[Passage, ...]  # best first, each with its cosine; may be empty
    tflop: float = 0.0  # 2 x the embedder's parameters x the tokens that it read for this query
    warnings: tuple[str, ...] = ()
    coverage: float = -1.0  # the best cosine minus the one from which these documents cover a question


class Retriever(Protocol):
    """Safe to call from many threads. Raises KenrouteError when it fails."""

    def search(
        self, texts: Sequence[str], top_k: int, *, read_tokens: int | None = None, contexts: Sequence[str] = ()
    ) -> list[Hits]:
        """`contexts` holds, for each text, the earlier turns of its conversation."""

    def load(self) -> object:
        """Do now what the first search would do."""
