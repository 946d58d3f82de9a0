"""What a model's refusals have taught. A lesson is tried by one request, and shared only once it has helped."""

import re
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from kenroute.errors import KenrouteError
from kenroute.messages.queries import BOOKKEEPING_FIELDS
from kenroute.models.backend import Prompt
from kenroute.models.remote.failures import StatusError
from kenroute.models.remote.tokens import other_fields
from kenroute.records import Json, without
from kenroute.storage import digest

PREFERENCES = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "reasoning_effort")
_NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "parallel_tool_calls": True}
_REFUSED = re.compile(
    r"unsupported|support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed|enabled|available|accepted)"
    r"|\bonly\b|invalid|deprecated|extra|forbidden|cannot|can't|must"
)
_MOST_KINDS = 1000


@dataclass
class Lessons:
    """One request's own copy."""

    left_out: dict[str, str] = field(default_factory=dict)  # by field, a digest of the value that was refused
    needs: set[str] = field(default_factory=set)  # other changes, by name
    ceiling: int = sys.maxsize  # for a token limit of ours
    changes: int = 0  # that this request has made
    is_doubtful: bool = False  # one of them may hold for this request only

    def note(self, refusal: KenrouteError) -> None:
        """It led to a change."""
        self.changes += 1
        self.is_doubtful |= not isinstance(refusal, StatusError) or refusal.quotes_request or refusal.retryable

    def kept(self, prompt: Prompt, fields: Json, hints: Container[str] = ()) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if not self.is_left_out(prompt, name, value, hints)}

    def leave_out(self, said: str, prompt: Prompt, sent: Json, hints: Container[str] = ()) -> None:
        """From now on, those of the fields that the server names and that may go, as the `hints` may."""
        for name, value in sent.items():
            if (name in hints or may_go(prompt, name, value)) and names(said, name):
                self.left_out[name] = _kind_of(name, value)

    def unheeded(self, prompt: Prompt) -> Json:
        """The settings that asked for something, and were left out."""
        given = {name: getattr(prompt.settings, name) for name in PREFERENCES if name in self.left_out}
        return {
            n: value for n, value in given.items() if value != _NEUTRAL.get(n) and self.is_left_out(prompt, n, value)
        }

    def is_left_out(self, prompt: Prompt, name: str, value: object, hints: Container[str] = ()) -> bool:
        return self.has_lost(name, value) and (name in hints or may_go(prompt, name, value))

    def has_lost(self, name: str, value: object) -> bool:
        return name in self.left_out and self.left_out[name] == _kind_of(name, value)


def _kind_of(name: str, value: object) -> str:
    """An id or a key differs from one request to the next, and it is the field that is refused."""
    return "" if name in BOOKKEEPING_FIELDS and name not in ("store", "service_tier") else digest(value)


class Learned:
    """One model's lessons, by kind of request: what it refuses beside some settings, it may take without them."""

    def __init__(self) -> None:
        self._by_kind: dict[str, Lessons] = {}

    def lessons_for(self, prompt: Prompt) -> Lessons:
        known = self._by_kind.get(_kind(prompt)) if self._by_kind else None
        return Lessons(dict(known.left_out), set(known.needs), known.ceiling) if known else Lessons()

    def helped(self, prompt: Prompt, lessons: Lessons) -> None:
        """Call when the prompt has been answered."""
        if not lessons.changes or lessons.is_doubtful:
            return
        self._by_kind[_kind(prompt)] = lessons
        if len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]


def names(said: str, field: str) -> bool:
    """Whether a server's complaint, in lower case, refuses this field. Some write names in camel case."""
    word = re.escape(field.lower().removesuffix("s")).replace("_", "[_ ]?")
    return bool(re.search(rf"(?<![a-z_]){word}s?(?![a-z_])", said) and _REFUSED.search(said))


def may_go(prompt: Prompt, name: str, value: object) -> bool:
    """Whether the caller would rather have an answer without this field than none."""
    if name in ("logprobs", "include"):
        return not other_fields(prompt).get(name)
    if name in PREFERENCES:
        return True
    is_neutral = name in _NEUTRAL and _NEUTRAL[name] == value
    return is_neutral or name in ("stream_options", *BOOKKEEPING_FIELDS)


def _kind(prompt: Prompt) -> str:
    settings = prompt.settings
    others = without(other_fields(prompt), BOOKKEEPING_FIELDS)
    tools = {str(tool.get("type")) for tool in settings.tools}
    media = {str(part["type"]) for part in prompt.media}
    api = prompt.native and prompt.native.api
    return digest([api, list(settings.given()), settings.reasoning_effort, repr(others), sorted(tools), sorted(media)])
