"""What a log's records are turned into, whatever their format."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kenroute.evaluation.sources.reading.fields import printed
from kenroute.records import Json

FAILED = "failed calls"
REDACTED = "calls with redacted text"
CUT = "calls whose text the log cut short"
NO_TEXT = "calls logged without their text"
NO_HISTORY = "calls logged without their earlier turns"
UNKNOWN = "calls whose prompt or reply is in a form that is not known"
NO_TOOLS = "calls that use tools which the log does not define (log the tool definitions with each call)"
NO_CHAT = "records that are not chat calls"


@dataclass
class LoggedCall:
    """A prompt, one model's reply to it, or both."""

    messages: list[Json] | None  # None where the prompt is in another file, under `request`
    model: str = ""  # empty if the log does not name it
    outcome: Json | None = None  # a LoggedOutcome's fields
    settings: Json = field(default_factory=dict)
    id: str = ""  # the same in every copy of this call
    label: str = ""  # names the row, in place of the id
    request: str = ""  # joins a Batch reply to its request
    targets: tuple[str, ...] = ()  # what scores may call it besides its id, such as its trace
    scores: Json = field(default_factory=dict)
    answers: list[str] = field(default_factory=list)
    documents: list[Any] | None = None
    set: str = ""
    provider: str | None = None  # whose server answered, if the log shows it
    conversation: str = ""
    time: float | None = None  # in seconds


class Score(NamedTuple):
    target: str
    name: str
    value: Any


class LeftOut(Exception):
    """This record holds no answer. `reason` is a plural, to follow a count."""

    def __init__(self, reason: str, request: str = "") -> None:
        super().__init__(reason)
        self.reason, self.request = reason, request


@dataclass(frozen=True)
class Origin:
    path: Path
    number: int  # the record's line, or its place in a file that is one JSON value
    place: int  # among the file's records, from 1

    def __str__(self) -> str:
        return f"{self.path.name}:{self.number}"


def nested(value: Any) -> Any:
    """Tables and spans hold JSON as text, and pandas prints it as Python would. Other text stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[", '"{', '"[')):
        return value
    try:
        found = json.loads(value, strict=False)
    except ValueError:
        found = printed(value.strip()) if "'" in value else None
    if isinstance(found, str):  # it was turned into JSON twice
        found = nested(found)
    return found if isinstance(found, list | dict) else value


def at(value: Any, *keys: str | int) -> Any:
    """value[a][b]..., or None where the path ends early."""
    for key in keys:
        if isinstance(value, str):
            value = nested(value)
        if isinstance(value, dict):
            value = value.get(key)
        elif value and isinstance(value, list) and isinstance(key, int):
            value = value[key]
        else:
            return None
    return value


def first(record: Any, *names: str) -> Any:
    """The first of these fields that is filled in."""
    if isinstance(record, str):
        record = nested(record)
    if isinstance(record, dict):
        for name in names:
            if record.get(name) not in (None, ""):
                return record[name]
    return None


def amount(value: Any) -> float | None:
    """None where it is missing. A spreadsheet's 1,200 could be either of two numbers."""
    try:
        number = float(value.strip().removeprefix("$") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        if isinstance(value, str) and any(map(str.isdigit, value)):
            raise LeftOut("records with a count or cost that is no plain number, such as 1,200") from None
        return None
    return number if 0 <= number < math.inf else None
