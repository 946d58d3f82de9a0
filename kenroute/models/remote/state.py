"""A provider's own state on its turns, such as a thought signature. It goes back to the model that made it, only.

State leaves with a mark that names its maker. Many clients drop fields that they do not know, so recent turns are
also remembered here, under a digest of all that the model had read: no other conversation can name them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kenroute.messages.queries import BOOKKEEPING_FIELDS, Message
from kenroute.models.backend import Generation, Prompt
from kenroute.recent import Recent
from kenroute.records import ToolCall

MARK = "kenroute_model"
_PORTABLE = ("role", "content", "refusal", "function_call", "cache_control", "prefix", "partial")  # not state
_THINKING_PARTS = ("thinking", "redacted_thinking")
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")  # clients move these from turn to turn
_UNREAD = set(BOOKKEEPING_FIELDS) - {"user", "safety_identifier", "prediction"}
_MOST_BYTES = 32 * 2**20
_TURN_BYTES = 1000  # what an entry takes beside its state


@dataclass(frozen=True)
class _Turn:
    maker: str | None
    state: Mapping[str, Any]
    extras: Mapping[str, Mapping[str, Any]]  # by call id


class _Memory(Recent[_Turn]):
    """Used only on the shared event loop."""

    def __init__(self) -> None:
        super().__init__(_MOST_BYTES)

    def add(self, key: bytes, turn: _Turn) -> None:
        """Two different turns under one key cannot be told apart later, so neither's state is given out."""
        if (old := self.get(key)) and old != turn:
            turn = _Turn(turn.maker if old.maker == turn.maker else None, {}, {})
        self.put(key, turn, _TURN_BYTES + len(json.dumps([turn.state, turn.extras], default=str)))


_memory = _Memory()


def marked(answer: Generation, maker: str, prompt: Prompt) -> Generation:
    """The answer with its state marked as this model's, and remembered. `prompt` is as it was before `addressed`."""
    extras = {call.id: call.extra for call in answer.tool_calls if call.extra}
    if not (answer.state or answer.tool_calls or answer.thinking):
        return answer
    state = answer.state if answer.tool_calls else {}  # no provider insists on getting a final answer's state back
    _memory.add(_key(answer.text, answer.tool_calls, _places(prompt)[-1]), _Turn(maker, state, extras))
    calls = tuple(
        replace(call, extra={**call.extra, MARK: maker}) if call.extra else call for call in answer.tool_calls
    )
    return replace(
        answer, tool_calls=calls, state={**answer.state, MARK: maker} if _state_in(answer.state) else answer.state
    )


def addressed(prompt: Prompt, maker: str, *, keep_unknown: bool = True) -> tuple[Message, ...]:
    """The conversation as this model should see it. State of unknown origin is the caller's, and arrives as sent."""
    turns = list(prompt.messages)
    numbers = [n for n, turn in enumerate(turns) if _may_hold_state(turn)]
    places = _places(prompt) if numbers else []
    for number in numbers:
        message = turns[number]
        known = _memory.get(_key(message.text, message.tool_calls, places[number]))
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


def _may_hold_state(message: Message) -> bool:
    return message.role == "assistant" and bool(message.extra or message.parts or message.tool_calls)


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


def _key(text: str, calls: Sequence[ToolCall], place: bytes) -> bytes:
    """Arguments are left out, since clients parse them and write them again."""
    return _chained(place, [calls[0].id, calls[0].name] if calls else text.strip())


def _places(prompt: Prompt) -> list[bytes]:
    """For each position, and for the end, a digest of all that the model was told before it."""

    def unmarked(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in _CACHE_MARKS}

    settings = prompt.settings
    fields = {name: value for name, value in (settings.extra_body or {}).items() if name not in _UNREAD}
    places = [_chained(b"", [[unmarked(tool) for tool in settings.tools], settings.response_format, fields])]
    for turn in prompt.messages:
        parts = [unmarked(part) for part in turn.parts or turn.media if part["type"] != "text"]
        calls = [unmarked(call.to_openai()) for call in turn.tool_calls]
        told = [turn.role, turn.name, turn.text, turn.tool_call_id, parts, calls, unmarked(turn.extra)]
        places.append(_chained(places[-1], told))
    return places


def _chained(before: bytes, value: object) -> bytes:
    return hashlib.sha256(before + json.dumps(value, default=str).encode()).digest()
