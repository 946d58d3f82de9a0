"""What every wire format provides, and the JSON that they share."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kenroute.errors import InputError
from kenroute.messages.queries import Query
from kenroute.records import Citation, Result
from kenroute.serving.failures import FieldError, HttpError

MODEL = "kenroute"
MAX_VALUES = 300_000  # in one request's JSON; each takes far more time and memory than its few bytes
MAX_DEPTH = 200
_OTHER_THAN_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEEPER = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
Json = dict[str, Any]
Refused = Mapping[str, tuple[tuple[Any, ...], str]]  # by field: the values that ask for nothing, and what to do


class Part(BaseModel):
    """A part of a request. Fields that it does not declare are kept, in order, in `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


class Body(Part):
    """What the requests of every format may hold."""

    model: str = MODEL
    stream: bool = False
    documents: Any = None


P = TypeVar("P", bound=Part)
B = TypeVar("B", bound=Body)


class Wire(ABC):
    """One request in one API's format. The constructor reads it, and the methods write its reply."""

    path: ClassVar[str]
    name: ClassVar[str]  # in the metrics
    id_header: ClassVar[str] = "x-request-id"
    decide_only: ClassVar[bool] = False
    expands: ClassVar[bool] = False  # whether a short request can name a long conversation
    query: Query
    caller = ""  # the client's address
    request_id = ""  # set once the router has the query

    def read(self, shape: type[B], raw: bytes, refused: Refused) -> tuple[B, Json]:
        """The request, and the fields that its shape does not declare."""
        try:
            given = decoded(raw)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"the body is not valid JSON ({error}); send the request as a JSON object") from None
        request = checked(shape, given, "")
        others = dict(request.model_extra or {})
        for name in [name for name in others if name in refused]:
            harmless, advice = refused[name]
            if others.pop(name) not in harmless:
                raise FieldError(name, f"this value of '{name}' is not supported; {advice}")
        self.created = int(time.time())
        self.stream = request.stream and not self.decide_only
        self.model = request.model
        self.warnings: list[str] = []
        return request, others

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """The reply, when it is not streamed."""

    @abstractmethod
    def opening(self) -> bytes:
        """A stream's first events. Which model answers is not known yet, so they name the router."""

    @abstractmethod
    def text(self, text: str) -> bytes: ...

    @abstractmethod
    def closing(self, result: Result, rest: str) -> bytes:
        """The text that has not been sent, the tool calls, the usage and the end."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failed(self, error: HttpError) -> bytes:
        """The end of a stream that has already begun."""
        return event(self.error_body(error))

    @staticmethod
    def error_body(error: HttpError) -> Json:
        return error.body()

    def refuses(self, result: Result) -> bool:
        """An abstention counts where the caller would parse it: as content, it would fail as broken JSON."""
        return bool(result.refusal or (result.route is None and self.query.settings.response_format))

    def report(self, result: Result) -> Result:
        """The reply's `kenroute` field, less the bulky parts that have a place of their own in every format."""
        return replace(result, warnings=(*result.warnings, *self.warnings), state={}, logprobs=None)


def decoded(raw: bytes) -> Any:
    """JSON in UTF-8. Its shape is measured first, since parsing cannot be interrupted."""
    too_many = f"the request holds over {MAX_VALUES:,} JSON values; send fewer messages, parts or tools"
    if raw.count(b",") > MAX_VALUES or raw.count(b"[") + raw.count(b"{") > MAX_DEPTH:
        unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
        if unescaped.count(b'"') > 4 * MAX_VALUES:  # each value may be a string, and have a name
            raise HttpError(413, "request_too_large", too_many)
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        brackets = outside_strings.translate(None, _OTHER_THAN_BRACKETS)
        if outside_strings.count(b",") + len(brackets) // 2 > MAX_VALUES:
            raise HttpError(413, "request_too_large", too_many)
        if max(accumulate(map(_DEEPER.__getitem__, brackets)), default=0) > MAX_DEPTH:
            raise InputError(f"the request's JSON is nested over {MAX_DEPTH} levels deep; flatten it")
    return json.loads(raw.decode("utf-8-sig", "surrogatepass"), parse_constant=_not_a_number)


def checked(shape: type[P], given: object, place: str) -> P:
    """`place` names the part in messages. A null counts as left out."""
    if not isinstance(given, dict):
        raise FieldError(place or None, f"{place or 'the body'} must be a JSON object")
    try:
        return shape.model_validate(without_nulls(given))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(filter(None, [place, *map(str, first["loc"][:1])]))[:80]
        raise FieldError(field, f"{field}: {first['msg']}") from None


def cited(result: Result) -> list[Citation]:
    """Each format's own field has no way to say "unsupported"; `kenroute.citations` lists those sentences too."""
    return [citation for citation in result.citations if citation.passage is not None]


def place_of(result: Result, citation: Citation) -> str:
    return result.sources[citation.passage or 0].place


def without_nulls(given: Mapping[str, Any]) -> Json:
    return {name: value for name, value in given.items() if value is not None}


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=vars)  # a record is written as its fields


def encoded(body: Any) -> bytes:
    """ASCII only: some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return _ENCODER.encode(body).encode()


def event(body: Json) -> bytes:
    return b"data: " + encoded(body) + b"\n\n"


def named_event(kind: str, **fields: Any) -> bytes:
    return b"event: " + kind.encode() + b"\n" + event({"type": kind, **fields})


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is not a number")
