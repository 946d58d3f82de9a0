"""Recent replies of the Responses API, which a later request may name instead of sending them back."""

import threading
from dataclasses import dataclass
from typing import Any

from kenroute.errors import TooLong
from kenroute.recent import Recent
from kenroute.serving.apis.wire import Json, decoded, encoded
from kenroute.serving.failures import HttpError

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 400  # a name and its place in the tables


@dataclass(frozen=True)
class _Entry:
    """An item, or what one response added to its conversation."""

    data: bytes  # JSON
    is_response: bool = False
    previous: str | None = None


class Stored:
    """In this process's memory only. Every name holds a request's random id, which only its caller knows."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._entries = Recent[_Entry](max_bytes)
        self._most_named = max_bytes // 2  # by one request
        self._lock = threading.Lock()

    def put(self, name: str, previous: str | None, given: list[Any], output: list[Json], caller: str) -> None:
        entries = {item["id"]: _Entry(encoded(item)) for item in output}
        entries[name] = _Entry(encoded([*given, *output]), is_response=True, previous=previous)
        with self._lock:
            for key, entry in entries.items():
                self._entries.put(key, entry, len(entry.data) + _ENTRY_BYTES, caller)

    def expanded(self, previous: str | None, given: list[Any]) -> tuple[list[Any], list[Any]]:
        """The items of the earlier turns, and those given with what is only named put back."""
        places = [place for place, item in enumerate(given) if _is_reference(item)]
        named = [self._get(str(given[place].get("id")), "input", is_response=False) for place in places]
        turns = []
        while previous:
            turns.append(self._get(previous, "previous_response_id", is_response=True))
            previous = turns[-1].previous
        entries = [*named, *reversed(turns)]
        if sum(len(entry.data) for entry in entries) > self._most_named:
            raise TooLong(
                f"the request names over {self._most_named:,} bytes of stored items; shorten the conversation"
            )
        values = decoded(b"[%s]" % b",".join(entry.data for entry in entries))
        items = list(given)
        for place, item in zip(places, values, strict=False):
            items[place] = item
        return [item for turn in values[len(places) :] for item in turn], items

    def _get(self, name: str, field: str, *, is_response: bool) -> _Entry:
        """`field` is where the request named it."""
        with self._lock:
            entry = self._entries.get(name)
        if entry is None or entry.is_response != is_response:
            message = (
                f"no {'response' if is_response else 'item'} '{name[:80]}' is stored here: each server process keeps "
                "only its recent responses, in memory. Send the whole conversation as input"
            )
            raise HttpError(400, "previous_response_not_found", message, field=field)
        return entry


def _is_reference(item: object) -> bool:
    return isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})
