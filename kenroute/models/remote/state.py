"""A provider's own state on its turns, such as a thought signature. It goes back to the model that made it, only.

State leaves with a mark that names its maker. Many clients drop fields that they do not know, so recent turns are
also remembered here.
"""

import json
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kenroute.models.backend import Generation
from kenroute.queries import Message
from kenroute.records import ToolCall
from kenroute.storage import digest

MARK = "kenroute_model"
_PORTABLE = ("role", "content", "refusal", "function_call", "cache_control", "prefix", "partial")  # not state
_THINKING_PARTS = ("thinking", "redacted_thinking")
_RANDOM = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}", re.I)
_MOST_BYTES = 32 * 2**20
_TURN_BYTES = 1000  # what an entry takes beside its state


@dataclass(frozen=True)
class _Turn:
    maker: str
    state: Mapping[str, Any]
    extras: Mapping[str, Mapping[str, Any]]  # by call id
    size: int


class _Memory:
    """Used only on the shared event loop."""

    def __init__(self) -> None:
        self.turns: OrderedDict[str, _Turn] = OrderedDict()
        self._size = 0

    def add(self, key: str, turn: _Turn) -> None:
        if old := self.turns.pop(key, None):
            self._size -= old.size
        self.turns[key] = turn
        self._size += turn.size
        while self._size > _MOST_BYTES:
            self._size -= self.turns.popitem(last=False)[1].size


_memory = _Memory()


def marked(answer: Generation, maker: str, messages: Sequence[Message]) -> Generation:
    """The answer with its state marked as this model's, and remembered."""
    extras = {call.id: call.extra for call in answer.tool_calls if call.extra}
    if not (answer.state or answer.tool_calls or answer.thinking):
        return answer
    state = answer.state if answer.tool_calls else {}  # no provider insists on getting a final answer's state back
    size = _TURN_BYTES + len(json.dumps([state, extras], default=str))
    _memory.add(_key(answer.text, answer.tool_calls, _places(messages)[-1]), _Turn(maker, state, extras, size))
    calls = tuple(
        replace(call, extra={**call.extra, MARK: maker}) if call.extra else call for call in answer.tool_calls
    )
    return replace(
        answer, tool_calls=calls, state={**answer.state, MARK: maker} if _state_in(answer.state) else answer.state
    )


def addressed(messages: Sequence[Message], maker: str, *, keep_unknown: bool = True) -> tuple[Message, ...]:
    """The conversation as this model should see it. State of unknown origin is the caller's, and arrives as sent."""
    turns, places = list(messages), _places(messages)
    for number, message in enumerate(messages):
        if message.role != "assistant" or not (message.extra or message.parts or message.tool_calls):
            continue
        known = _memory.turns.get(_key(message.text, message.tool_calls, places[number]))
        marks = (fields.get(MARK) for fields in (message.extra, *(call.extra for call in message.tool_calls)))
        origin = next(filter(None, marks), known and known.maker)
        if origin == maker and known and known.maker == maker:
            turns[number] = _with_state(message, known.state, known.extras)
        elif origin == maker or (origin is None and keep_unknown):
            turns[number] = _with_state(message, {}, {})
        else:
            turns[number] = _without_state(message)
    return tuple(turns)


def state_fields(messages: Sequence[Message]) -> set[str]:
    """The names of the state that these turns carry."""
    turns = [message for message in messages if message.role == "assistant"]
    blocks = [*(turn.extra for turn in turns), *(call.extra for turn in turns for call in turn.tool_calls)]
    return {name for block in blocks for name in _state_in(block)}


def _with_state(message: Message, state: Mapping[str, Any], extras: Mapping[str, Mapping[str, Any]]) -> Message:
    def joined(sent: Mapping[str, Any], made: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in {**made, **sent}.items() if key not in (MARK, "annotations")}

    calls = tuple(replace(call, extra=joined(call.extra, extras.get(call.id, {}))) for call in message.tool_calls)
    return replace(message, tool_calls=calls, extra=joined(message.extra, state))


def _without_state(message: Message) -> Message:
    def portable(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key in _PORTABLE}

    return replace(
        message,
        tool_calls=tuple(replace(call, extra=portable(call.extra)) for call in message.tool_calls),
        parts=tuple(part for part in message.parts if part["type"] not in _THINKING_PARTS),
        extra=portable(message.extra),
    )


def _state_in(fields: Mapping[str, Any]) -> list[str]:
    return [key for key in fields if key not in _PORTABLE and key != "annotations"]


def _key(text: str, calls: Sequence[ToolCall], place: int) -> str:
    """Arguments are left out, since clients parse them and write them again."""
    if not calls:
        return digest(text.strip())
    # Some servers count their ids from 0, and one conversation must never get another's state.
    return digest([calls[0].id, calls[0].name, None if _RANDOM.search(calls[0].id) else place])


def _places(messages: Sequence[Message]) -> list[int]:
    """For each position, and for the end, a hash of what the model was told before it."""
    places = [0]
    for message in messages:
        places.append(places[-1] if message.role == "assistant" else hash((places[-1], message.text)))
    return places
