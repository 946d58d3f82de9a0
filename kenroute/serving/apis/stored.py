"""Recent replies of the Responses API, which a later request may name instead of sending them back."""

import json
from collections import OrderedDict
from typing import Any

from kenroute.serving.apis.wire import encoded
from kenroute.serving.failures import HttpError

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 200  # a key and its place in the table


class Stored:
    """In this process's memory only. What has gone unused for longest makes room."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._values: OrderedDict[str, bytes] = OrderedDict()
        self._room = max_bytes

    def put(self, name: str, value: Any) -> None:
        if name in self._values:
            return
        data = self._values[name] = encoded(value)
        self._room -= len(data) + _ENTRY_BYTES
        while self._room < 0:
            self._room += len(self._values.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, name: str, field: str) -> Any:
        """`field` is where the request named it."""
        if name not in self._values:
            message = (
                f"'{name[:80]}' is not stored here: each server process keeps only its recent responses, in memory. "
                "Send the whole conversation as input"
            )
            raise HttpError(400, "previous_response_not_found", message, field=field)
        self._values.move_to_end(name)
        return json.loads(self._values[name])
