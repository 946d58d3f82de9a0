"""JSON as it crosses the wire."""

import gc
import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from kenroute.errors import InputError

MAX_VALUES = 300_000  # in one request; each takes far more time and memory than its few bytes
MAX_DEPTH = 200
_TOO_DEEP = f"the request's JSON is nested over {MAX_DEPTH} levels deep; flatten it"
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=vars)  # a record is written as its fields


class TooManyValues(InputError):
    """The request is too large, though its bytes are not."""


def encoded(body: Any) -> bytes:
    """ASCII only: some clients split lines at U+2028, and half a surrogate pair has no UTF-8."""
    return _ENCODER.encode(body).encode()


def as_json(value: Any) -> bytes:
    """In UTF-8, several times as fast as `encoded`, for the large bodies that go on to a model."""
    try:
        return to_json(value, fallback=str)
    except ValueError:  # half a surrogate pair
        return json.dumps(value, default=str).encode()


def decoded(raw: bytes) -> Any:
    """JSON in UTF-8. Its values are counted first, since parsing cannot be interrupted."""
    may_be_many = len(raw) > 2 * MAX_VALUES and _values_in(raw) > MAX_VALUES  # a value takes two bytes at least
    if may_be_many and _values_in(_outside_strings(raw)) > MAX_VALUES:
        raise TooManyValues(f"the request holds over {MAX_VALUES:,} JSON values; send fewer messages, parts or tools")
    try:
        return from_json(raw, allow_inf_nan=False, cache_strings="keys")  # it stops at MAX_DEPTH too
    except ValueError:
        pass  # it may only have a byte-order mark, or half a surrogate pair
    try:
        body = _DECODER.decode(raw.decode("utf-8-sig", "surrogatepass"))
    except ValueError as error:
        raise InputError(f"the body is not valid JSON ({error}); send the request as a JSON object") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    if sum(1 for _ in _levels(body)) > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    return body


def count_values(body: Any) -> int:
    return sum(map(len, _levels(body)))


def _levels(body: Any) -> Iterator[list[Any]]:
    level = [body]
    while level := gc.get_referents(*level):  # all that these lists and objects hold, with no loop in Python
        yield level


def _values_in(raw: bytes) -> int:
    """Each follows a comma or a bracket."""
    return len(raw) - len(raw.translate(None, b",[{"))


def _outside_strings(raw: bytes) -> bytes:
    """A value may be a string and have a name, so past four quotes for each there is no need to look."""
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    return b"".join(unescaped.split(b'"', 4 * MAX_VALUES + 4)[::2])


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is not a number")


_DECODER = json.JSONDecoder(parse_constant=_not_a_number)
