"""The caches of the latest conversations, so that a next turn reads only what is new."""

from typing import TYPE_CHECKING, NamedTuple

from kenroute.models.chat.chat_format import Ids, common_length

if TYPE_CHECKING:
    from kenroute.models.engine.runner import KVCache

_MOST = 16
_MOST_BYTES = 2**29
SHORTEST = 64  # tokens of its own. A shorter one is quickly read again


class Known(NamedTuple):
    ids: Ids
    cache: "KVCache"


class Conversations:
    """Only the compute thread uses it."""

    def __init__(self) -> None:
        self._kept: list[Known] = []  # the oldest first

    def keep(self, new: Known, token_bytes: int) -> None:
        """The newest stays, however long it is."""
        self._kept = [old for old in self._kept if new.ids[: len(old.ids)] != old.ids][1 - _MOST :] + [new]
        while len(self._kept) > 1 and sum(len(one.ids) for one in self._kept) * token_bytes > _MOST_BYTES:
            del self._kept[0]

    def nearest(self, ids: Ids) -> tuple[int, "KVCache | None"]:
        """The longest start of `ids` that one of them holds."""
        found = [(common_length(one.ids, ids), one.cache) for one in reversed(self._kept)]
        return max(found, key=lambda pair: pair[0], default=(0, None))
