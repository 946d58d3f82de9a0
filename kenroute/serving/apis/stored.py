"""Recent replies of the Responses API, which a later request may name instead of sending them back."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from kenroute.errors import TooLong
from kenroute.messages.bodies import decoded, encoded
from kenroute.recent import Recent
from kenroute.records import Json
from kenroute.serving.failures import HttpError
from kenroute.sharing import SharedState, StateDown

MAX_BYTES = 64 * 2**20
_SHARED_SECONDS = 86_400
_RANDOM_ID = 20  # characters; a provider's shorter id may be a mere count, which another caller could name
_ENTRY_BYTES = 400  # a name and its place in the tables


@dataclass(frozen=True)
class _Entry:
    """An item, or what one response added to its conversation."""

    data: bytes  # JSON
    previous: str | None = None


class Stored:
    """In memory, and for a day in the shared state. Every name holds a random id, which only its caller knows."""

    def __init__(self, max_bytes: int = MAX_BYTES, state: SharedState | None = None) -> None:
        self._state = state
        self._entries = Recent[_Entry](max_bytes)
        self._most_named = max_bytes // 2  # by one request
        self._lock = threading.Lock()

    def put(
        self, name: str, previous: str | None, given: list[Any], output: list[Json], caller: str
    ) -> Callable[[], None] | None:
        """Gives what is left to do off the event loop, before the caller learns the name."""
        entries = {
            ("item", item["id"]): _Entry(encoded(item)) for item in output if len(str(item.get("id"))) >= _RANDOM_ID
        }
        entries["response", name] = _Entry(encoded([*given, *output]), previous)
        with self._lock:
            for key, entry in entries.items():
                self._entries.put(key, entry, len(entry.data) + _ENTRY_BYTES, caller)
        return partial(_share, self._state, entries) if self._state else None

    def size(self, previous: str | None, given: list[Any]) -> int:
        """The bytes that `expanded` would read."""
        if self._state and (previous or any(map(_is_reference, given))):
            return self._most_named  # it may have to wait for the network
        return sum(map(len, self._named(previous, given)))

    def expanded(self, previous: str | None, given: list[Any]) -> tuple[list[Any], list[Any]]:
        """The items of the earlier turns, and those given with what is only named put back."""
        named = self._named(previous, given)
        if not named:
            return [], given
        if sum(map(len, named)) > self._most_named:
            raise TooLong(
                f"the request names over {self._most_named:,} bytes of stored items; shorten the conversation"
            )
        values = iter(decoded(b"[%s]" % b",".join(named)))
        items = [next(values) if _is_reference(item) else item for item in given]
        turns = list(values)
        return list(chain(*reversed(turns))), items

    def _named(self, previous: str | None, given: list[Any]) -> list[bytes]:
        """The items that are referred to, then the earlier turns from the last to the first."""
        named = [self._get("item", str(item.get("id")), "input").data for item in filter(_is_reference, given)]
        while previous:
            turn = self._get("response", previous, "previous_response_id")
            named.append(turn.data)
            previous = turn.previous
        return named

    def _get(self, kind: str, name: str, field: str) -> _Entry:
        """`field` is where the request named it."""
        with self._lock:
            entry = self._entries.get((kind, name))
        if entry is None and self._state and (found := self._state.first_of("stored", [encoded([kind, name])])):
            previous, _, data = found.partition(b"\n")
            entry = _Entry(data, decoded(previous))
            with self._lock:
                self._entries.put((kind, name), entry, len(data) + _ENTRY_BYTES)
        if entry is None:
            kept = (
                "responses are kept for a day"
                if self._state
                else "each server process keeps only its recent responses, in memory"
            )
            message = f"no {kind} '{name[:80]}' is stored here: {kept}. Send the whole conversation as input"
            raise HttpError(400, "previous_response_not_found", message, field=field)
        return entry


def _share(state: SharedState, entries: Mapping[tuple[str, str], _Entry]) -> None:
    values = {encoded(key): encoded(entry.previous) + b"\n" + entry.data for key, entry in entries.items()}
    with suppress(StateDown):  # the answer is paid for, and this replica still has it
        state.put("stored", values, _SHARED_SECONDS)


def _is_reference(item: object) -> bool:
    return isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"})
