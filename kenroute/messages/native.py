"""A request and its reply in the caller's own API, for a model that speaks it too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kenroute.messages.fields import Gaps
from kenroute.records import Json

if TYPE_CHECKING:
    from kenroute.messages.queries import Settings, Turns


@dataclass(frozen=True)
class Native:
    """As the client sent it, beside what was read from it."""

    api: str
    body: Json
    headers: Mapping[str, str]  # those that are part of the request, such as its beta features
    gaps: Gaps
    messages: "Turns"
    settings: "Settings"


@dataclass(frozen=True)
class Thought:
    """Some thinking, ahead of the text."""

    text: str
    state: Callable[[], Json]  # the provider's, as far as it has come
    field: str = "reasoning_content"  # of a chat message


@dataclass(frozen=True)
class Relayed:
    """A stream's events, as the provider sent them. Those that end it are in `Passed`."""

    events: list[Json]


@dataclass(frozen=True)
class Passed:
    """The provider's whole reply."""

    body: Json


Piece = Thought | Relayed | Passed
