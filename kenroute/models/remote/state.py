"""A provider's own state on its turns, such as a thought signature. It goes back to the model that made it, only.

State leaves with a mark that names its maker. Many clients drop fields that they do not know, so recent turns are
also remembered here, under a digest of all that the model had read: no other conversation can name them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from kenroute.messages.bodies import as_json
from kenroute.messages.conversation import CACHE_MARKS
from kenroute.messages.queries import BOOKKEEPING_FIELDS, Message
from kenroute.models.backend import Generation, Prompt
from kenroute.models.remote.failures import StatusError
from kenroute.recent import Recent
from kenroute.records import Json, ToolCall, without

MARK = "kenroute_model"
_PORTABLE = ("role", "content", "refusal", "function_call", "cache_control", "prefix", "partial")  # not state
_NOT_STATE = {*_PORTABLE, "annotations"}
_STATE_WORDS = ("signature", "encrypted", "reasoning", "thinking", "item with id")  # in a refusal
_THINKING_PARTS = ("thinking", "redacted_thinking")
_UNREAD = set(BOOKKEEPING_FIELDS) - {"user", "safety_identifier", "prediction"}
_MOST_BYTES = 32 * 2**20
_TURN_BYTES = 1000  # what an entry takes beside its state


class _Turn(NamedTuple):
    maker: str | None
    state: Json
    extras: Mapping[str, Json]  # by call id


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
_UNKNOWN = _Turn(None, {}, {})


class Conversation:
    """One request's turns, on their way to one model and back."""

    def __init__(self, prompt: Prompt, maker: str) -> None:
        self._prompt = prompt
        self._maker = maker
        self.addressed = self._address(keep_unknown=True)  # the prompt as this model should see it

    def drops_unknown_state(self, refusal: StatusError) -> bool:
        """State of unknown origin is the caller's, and arrives as sent until it is refused. True if any went."""
        sent = self.addressed
        blocks = [block for turn in sent.messages if turn.role == "assistant" for block in _blocks(turn)]
        names = {name.lower() for block in blocks for name in block.keys() - _NOT_STATE}
        if not refusal.retryable and any(name in refusal.said for name in (*_STATE_WORDS, *names)):
            self.addressed = self._address(keep_unknown=False)
        return self.addressed.messages != sent.messages

    def marked(self, answer: Generation) -> Generation:
        """The answer with its state marked as this model's, and remembered."""
        if not (answer.state or answer.tool_calls or answer.thinking):
            return answer
        extras = {call.id: call.extra for call in answer.tool_calls if call.extra}
        state = answer.state if answer.tool_calls else {}  # no provider insists on getting a final answer's state back
        said = _said(answer.text, answer.tool_calls)
        if answer.state or extras or answer.thinking or _memory.get(said):
            _memory.put(said, _UNKNOWN, _TURN_BYTES)  # a turn that has none such needs no digest of its conversation
            _memory.add(said + self._places[-1], _Turn(self._maker, state, extras))
        mark = {MARK: self._maker}
        calls = tuple(replace(call, extra={**call.extra, **mark}) if call.extra else call for call in answer.tool_calls)
        state = {**answer.state, **mark} if answer.state.keys() - _NOT_STATE else answer.state
        return replace(answer, tool_calls=calls, state=state)

    def _address(self, keep_unknown: bool) -> Prompt:
        turns = list(self._prompt.messages)
        for number, turn in enumerate(turns):
            if turn.role != "assistant" or not (turn.extra or turn.parts or turn.tool_calls):
                continue
            said = _said(turn.text, turn.tool_calls)
            known = (_memory.get(said) and _memory.get(said + self._places[number])) or _UNKNOWN
            blocks = _blocks(turn)
            if not (any(blocks) or turn.parts or known.state or known.extras):
                continue  # nothing to add, and nothing to take away
            origin = next((block[MARK] for block in blocks if block.get(MARK)), known.maker)
            is_foreign = origin != self._maker and (origin is not None or not keep_unknown)
            is_known = origin == known.maker == self._maker
            turns[number] = _with_state(turn, known if is_known else _UNKNOWN, is_foreign)
        return replace(self._prompt, messages=tuple(turns))

    @cached_property
    def _places(self) -> list[bytes]:
        """For each position, and for the end, a digest of all that the model was told before it."""
        settings = self._prompt.settings
        fields = without(settings.extra_body or {}, _UNREAD)
        tools = [without(tool, CACHE_MARKS) for tool in settings.tools]
        told = hashlib.sha256(as_json([tools, settings.response_format, fields]))
        places = [told.digest()]
        for turn in self._prompt.messages:
            text = turn.text.encode(errors="surrogatepass")
            parts = [part for part in turn.parts or turn.media if part["type"] != "text"]
            calls = [(call.id, call.type, call.name, call.arguments) for call in turn.tool_calls]
            blocks = [block and without(block, CACHE_MARKS) for block in parts + _blocks(turn)]
            told.update(as_json([turn.role, turn.name, turn.tool_call_id, len(text), calls, blocks]))
            told.update(text)
            places.append(told.digest())
        return places


def _blocks(turn: Message) -> list[Json]:
    """Where a turn may hold state."""
    return [turn.extra] + [call.extra for call in turn.tool_calls]


def _with_state(turn: Message, known: _Turn, is_foreign: bool) -> Message:
    """With what is known of it put back. A foreign turn loses all of its state."""

    def joined(sent: Json, made: Json) -> Json:
        return without({**made, **sent}, sent.keys() - _PORTABLE if is_foreign else (MARK, "annotations"))

    calls = [replace(call, extra=joined(call.extra, known.extras.get(call.id, {}))) for call in turn.tool_calls]
    parts = [part for part in turn.parts if not (is_foreign and part["type"] in _THINKING_PARTS)]
    return replace(turn, tool_calls=tuple(calls), parts=tuple(parts), extra=joined(turn.extra, known.state))


def _said(text: str, calls: Sequence[ToolCall]) -> bytes:
    """Arguments are left out, since clients parse them and write them again."""
    said = f"{calls[0].id}\0{calls[0].name}" if calls else text.strip()
    return hashlib.sha256(said.encode(errors="surrogatepass")).digest()
