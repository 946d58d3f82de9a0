"""A bounded memory that many callers share."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Entries are grouped by owner and size. The group that holds the most bytes gives up its least recently used.

    So a flood of entries pushes out its own kind, even where its sender cannot be told from the others.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = self._room = max_bytes
        self._entries: dict[Hashable, tuple[T, int, Hashable]] = {}  # the value, its bytes and its group
        self._order: dict[Hashable, OrderedDict[Hashable, None]] = defaultdict(OrderedDict)  # each group's keys
        self._bytes: Counter[Hashable] = Counter()  # by group

    def get(self, key: Hashable) -> T | None:
        if key not in self._entries:
            return None
        value, _, group = self._entries[key]
        self._order[group].move_to_end(key)
        return value

    def put(self, key: Hashable, value: T, size: int, owner: str = "") -> None:
        if key in self._entries:
            self._remove(key)
        if size > self._max_bytes:
            return
        group = (owner, size.bit_length())
        self._entries[key] = value, size, group
        self._order[group][key] = None
        self._bytes[group] += size
        self._room -= size
        while self._room < 0:
            [(largest, _)] = self._bytes.most_common(1)
            self._remove(next(iter(self._order[largest])))

    def _remove(self, key: Hashable) -> None:
        _, size, group = self._entries.pop(key)
        del self._order[group][key]
        self._bytes[group] -= size
        self._room += size
        if not self._order[group]:
            del self._order[group], self._bytes[group]
