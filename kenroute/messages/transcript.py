"""Chat messages, put together from the items or blocks of another format."""

import base64

from kenroute.messages.bodies import decoded, encoded
from kenroute.messages.fields import Fields, text_part
from kenroute.records import Json, Result, ToolCall

CLAUDE_THINKING = "claude_thinking"  # the field of a chat message that holds such blocks
PACKED = "kenroute1."  # with the format's version


def pack(result: Result, state: Json) -> str:
    """A provider's fields on the message and its calls, for a format that sends back only one opaque string."""
    calls = {call.id: call.extra for call in result.tool_calls if call.extra}
    state = {name: value for name, value in state.items() if name != "annotations"}  # they are for the caller
    return packed(state, calls) if state or calls else ""


def packed(state: Json, calls: Json) -> str:
    return PACKED + base64.urlsafe_b64encode(encoded({"message": state, "calls": calls})).decode()


class AssistantTurn:
    """Its text, reasoning and calls may come in any order."""

    def __init__(self) -> None:
        self.said: list[str] = []
        self.calls: list[ToolCall] = []
        self.fields: Json = {}
        self._call_fields: Json = {}  # by the call's id

    def unpack(self, packed: str, item: Fields) -> None:
        """Takes back what `pack` gave."""
        try:
            state = Fields(decoded(base64.urlsafe_b64decode(packed.removeprefix(PACKED))))
            self.fields |= state.inner("message").without("tool_calls")
            calls = state.inner("calls")
            self._call_fields |= {name: calls.need(name, dict) for name in calls.given}
        except ValueError:
            raise item.error("it was changed; send it back as the reply gave it") from None

    def to_openai(self) -> Json:
        message = self.fields | {"role": "assistant", "content": "".join(self.said)}
        if self.calls:
            message["tool_calls"] = [self._call_fields.pop(call.id, {}) | call.to_openai() for call in self.calls]
        if self.calls or "refusal" in message:
            message["content"] = message["content"] or None  # some providers refuse an empty text
        return message


class Transcript:
    def __init__(self) -> None:
        self._turns: list[Json | AssistantTurn] = []
        self._shown: list[Json] = []  # images and files from tool results, waiting for the last of those results

    def add(self, role: str, parts: list[Json]) -> None:
        if parts:
            self._append({"role": role, "content": _content(parts)})

    def assistant(self, *, is_new: bool = False) -> AssistantTurn:
        """The assistant's turn that is under way."""
        turn = self._turns[-1] if self._turns else None
        if is_new or not isinstance(turn, AssistantTurn):
            turn = AssistantTurn()
            self._append(turn)
        return turn

    def result(self, call_id: str, parts: list[Json]) -> None:
        """A chat's tool message takes only text, so anything else follows in a user's message."""
        texts = [part for part in parts if part["type"] == "text"]
        media = [part for part in parts if part["type"] != "text"]
        if media:
            self._shown += [text_part(f"The result of tool call {call_id}:"), *media]
            texts = texts or [text_part("The result is in the next message.")]
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": _content(texts)})

    def messages(self) -> list[Json]:
        self._append()
        return [turn if isinstance(turn, dict) else turn.to_openai() for turn in self._turns]

    def _append(self, *turns: Json | AssistantTurn) -> None:
        if self._shown:
            self._turns.append({"role": "user", "content": self._shown})
            self._shown = []
        self._turns += turns


def _content(parts: list[Json]) -> str | list[Json]:
    """Some providers take only a string, so a lone text goes as one."""
    if len(parts) == 1 and parts[0].keys() == {"type", "text"}:
        return parts[0]["text"]
    return parts or ""
