"""Chat messages, put together from the items or blocks of another format."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from kenroute.records import Result
from kenroute.serving.apis.wire import Json, Part, checked, decoded, encoded
from kenroute.serving.failures import FieldError

_PACKED = "kenroute1."  # with the format's version


class _State(Part):
    message: Json = {}
    calls: dict[str, Json] = {}


def pack(result: Result, state: Mapping[str, Any]) -> str:
    """A provider's fields on the message and its calls, for a format that sends back only one opaque string."""
    calls = {call.id: call.extra for call in result.tool_calls if call.extra}
    state = {name: value for name, value in state.items() if name != "annotations"}  # they are for the caller
    if not (state or calls):
        return ""
    return _PACKED + base64.urlsafe_b64encode(encoded({"message": state, "calls": calls})).decode()


def is_packed(text: str) -> bool:
    return text.startswith(_PACKED)


class Turns:
    def __init__(self) -> None:
        self._messages: list[Json] = []
        # These two are by the number of an assistant's turn, since some providers use one call id in every turn.
        self._said: dict[int, list[str]] = defaultdict(list)
        self._call_state: dict[int, dict[str, Json]] = defaultdict(dict)
        self._shown: list[Json] = []  # images and files from tool results, waiting for the last of those results

    def add(self, role: str, parts: list[Json]) -> None:
        self._show()
        self._messages.append({"role": role, "content": _content(parts)})

    def assistant(self) -> Json:
        """The assistant's turn that is under way. Its text, reasoning and calls may come in any order."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self.add("assistant", [])
        return self._messages[-1]

    def say(self, text: str) -> None:
        self.assistant()
        if text:
            self._said[len(self._messages) - 1].append(text)

    @property
    def has_said(self) -> bool:
        """Whether the last turn is the assistant's, and has text."""
        return len(self._messages) - 1 in self._said

    def call(self, call: Json) -> None:
        self.assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Json]) -> None:
        """A chat's tool message takes only text, so anything else follows in a user's message."""
        texts = [part for part in parts if part["type"] == "text"]
        if media := [part for part in parts if part["type"] != "text"]:
            self._shown += [{"type": "text", "text": f"The result of tool call {call_id}:"}, *media]
            texts = texts or [{"type": "text", "text": "The result is in the next message."}]
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(texts)})

    def unpack(self, packed: str, place: str) -> None:
        try:
            given = decoded(base64.urlsafe_b64decode(packed.removeprefix(_PACKED)))
        except ValueError:
            raise FieldError(place, f"{place} was changed; send it back as the reply gave it") from None
        state, turn = checked(_State, given, place), self.assistant()
        turn |= {name: value for name, value in state.message.items() if name not in ("role", "content", "tool_calls")}
        self._call_state[len(self._messages) - 1] |= state.calls

    def messages(self) -> list[Json]:
        self._show()
        for number, message in enumerate(self._messages):
            if number in self._said:
                message["content"] = "".join(self._said[number])
            if "tool_calls" in message or "refusal" in message:
                message["content"] = message["content"] or None  # some providers refuse an empty text
            if "tool_calls" in message:
                state = self._call_state[number]
                message["tool_calls"] = [state.pop(call["id"], {}) | call for call in message["tool_calls"]]
        return self._messages

    def _show(self) -> None:
        if self._shown:
            self._messages.append({"role": "user", "content": self._shown})
            self._shown = []


def _content(parts: list[Json]) -> str | list[Json]:
    """Some providers take only a string, so a lone text goes as one."""
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return parts[0]["text"]
    return parts or ""
