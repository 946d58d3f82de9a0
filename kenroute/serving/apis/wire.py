"""What every wire format provides, and the JSON that they share."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kenroute.errors import InputError
from kenroute.queries import Query
from kenroute.records import Result
from kenroute.serving.failures import FieldError, HttpError

MODEL = "kenroute"
Json = dict[str, Any]


class Body(BaseModel):
    """A part of a request. Fields that it does not declare are kept in `model_extra`."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)


B = TypeVar("B", bound=Body)


class Wire(ABC):
    """One request in one API's format. The constructor reads it, and the methods write its reply."""

    path: ClassVar[str]
    name: ClassVar[str]  # in the metrics
    decide_only: ClassVar[bool] = False
    query: Query
    stream: bool
    request_id = ""  # set once the router has the query

    def __init__(self, raw: bytes) -> None:
        self.created = int(time.time())

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """The reply, when it is not streamed."""

    @abstractmethod
    def opening(self) -> bytes:
        """A stream's first events. Which model answers is not known yet, so they name the router."""

    @abstractmethod
    def text(self, text: str) -> bytes: ...

    @abstractmethod
    def closing(self, result: Result) -> bytes:
        """The tool calls, the usage and the end."""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def failed(self, error: HttpError) -> bytes:
        """The end of a stream that has already begun."""
        return event(self.error_body(error))

    @staticmethod
    def error_body(error: HttpError) -> Json:
        return error.body()


def parse(shape: type[B], raw: bytes) -> B:
    """A null counts as left out."""
    try:
        body = json.loads(raw, parse_constant=_not_a_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON ({error}); send the request as a JSON object") from None
    if not isinstance(body, dict):
        raise InputError("the body must be a JSON object")
    try:
        return shape.model_validate({name: value for name, value in body.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:80]
        raise FieldError(field, f"{field}: {first['msg']}") from None


def encoded(body: Any) -> bytes:
    """ASCII only: some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return json.dumps(body, separators=(",", ":")).encode()


def event(body: Json) -> bytes:
    return b"data: " + encoded(body) + b"\n\n"


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is not a number")
