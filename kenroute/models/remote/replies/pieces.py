"""Tool calls and a provider's own fields, joined from a stream. Servers cut and number the pieces in many ways."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from kenroute.records import Json, ToolCall, as_text, parsed, without
from kenroute.textfiles import whole

_TEXTS = {"reasoning", "reasoning_content", "reasoning_text", "thinking", "text", "summary", "transcript", "arguments"}
_LABELS = {"type", "id", "format", "name", "channel", "thought_signature"}


def merge(into: Json, more: Json) -> None:
    """Add a chunk's fields to those of the chunks before it."""
    for key, new in more.items():
        old = into.get(key)
        if isinstance(new, dict):
            merge(into.setdefault(key, {}), new)
        elif isinstance(new, list):
            for item in new:
                _extend(into.setdefault(key, []), item)
        elif isinstance(old, str) and isinstance(new, str) and key not in _LABELS and (key in _TEXTS or new != old):
            into[key] = old + new
        elif new is not None and (new != "" or old is None):
            into[key] = new


def _extend(items: list[Any], item: Any) -> None:
    """An item that has the last one's index and type goes on with it, as in OpenRouter's reasoning_details."""
    last = items[-1] if items else None
    if isinstance(item, dict) and isinstance(last, dict) and "index" in item and "data" not in item:
        is_same = (item["index"], item.get("type")) == (last.get("index"), last.get("type"))
        if is_same and (not item.get("id") or last.get("id") in (None, "", item["id"])):
            return merge(last, item)
    items.append(item)


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    type: str = "function"
    pieces: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)
    named_again: bool = False  # after its arguments were whole, so more of them would be a second call's

    def arguments(self) -> str:
        """The pieces joined, unless only another reading of them is JSON."""
        joined = "".join(self.pieces)
        if self.type != "function":
            return joined
        if joined.strip() in ("", "null"):
            return "{}"
        filled = [piece for piece in self.pieces if piece != "{}"]  # a placeholder before or after the real pieces
        readings = [joined, joined.removeprefix("{}"), joined.removesuffix("{}")]
        if filled and (filled[-1] == "".join(filled[:-1]) or all(map(filled[-1].startswith, filled))):
            readings.append(filled[-1])  # sent again whole at the end, or each piece held all the text so far
        return next(filter(_is_json, readings), joined)

    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and _is_json(self.arguments())


class ToolCalls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._open: dict[object, _Call] = {}  # the call that each index continues

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, piece: Json, *, is_whole: bool = False) -> None:
        """A call, or a part of one, in chat completions' form."""
        kind = "custom" if piece.get("custom") else "function"
        body = piece.get(kind) or {}
        id, name = str(piece.get("id") or ""), str(body.get("name") or "")
        given = body.get("input" if kind == "custom" else "arguments")
        text = "" if given is None else as_text(given)
        extra = without(piece, ("index", "id", "type", "function", "custom"))
        call = None if is_whole else self._continued(piece.get("index"), id, name, text)
        if call is None:
            if not (is_whole or id or name or text or any(extra.values())):
                return
            call = _Call()
            self._calls.append(call)
        elif (name or call.named_again) and call.is_whole() and call.arguments() != "{}":
            call.named_again = bool(call.name)
            if call.name and text.startswith("{") and text not in ("{}", call.arguments()):
                call = _Call(name=call.name)
                self._calls.append(call)
        self._open[piece.get("index")] = call
        call.id = call.id or id
        if kind == "custom":
            call.type = kind
        if name.startswith(call.name):
            call.name = name
        elif not call.pieces:
            call.name += name
        if text:
            call.pieces.append(text)
        merge(call.extra, extra)

    def _continued(self, index: object, id: str, name: str, text: str) -> _Call | None:
        known = next((call for call in reversed(self._calls) if id and call.id == id), None)
        call = self._open.get(index)
        if call is None:
            return None if name else known
        if known and known is not call and known.name == (name or known.name):
            return known
        if not (name and call.name):
            return call
        if id and call.id and id != call.id:  # some servers number every call 0; others make up an id for each piece
            return call if name == call.name and text and not text.startswith("{") else None
        if id and id == call.id and name == call.name:
            return call
        is_next = call.is_whole() and (name != call.name or text.startswith("{"))
        return None if is_next else call

    def text(self) -> str:
        return "".join(call.name + "".join(call.pieces) for call in self._calls)

    def finished(self) -> tuple[ToolCall, ...]:
        """Each with an id of its own, since a tool's result is matched by it."""
        joined: list[_Call] = []
        for call in self._calls:
            if joined and not (call.name or call.id) and not (call.pieces and joined[-1].is_whole()):
                joined[-1].pieces += call.pieces  # its server gave each piece an index of its own
                merge(joined[-1].extra, call.extra)
            else:
                joined.append(call)
        self._calls = joined
        calls: dict[str, ToolCall] = {}
        for call in joined:
            id = call.id if call.id and call.id not in calls else f"call_{uuid.uuid4().hex[:24]}"
            calls[id] = ToolCall(id, call.name, whole(call.arguments()), call.type, call.extra)
        return tuple(calls.values())


def _is_json(text: str) -> bool:
    return parsed(text) is not None
