"""JSON as it crosses the wire."""

import gc
import json
from typing import Any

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


def decoded(raw: bytes) -> Any:
    """JSON in UTF-8. Its values are counted first, since parsing cannot be interrupted."""
    may_be_many = len(raw) > 2 * MAX_VALUES and _values_in(raw) > MAX_VALUES  # a value takes two bytes at least
    if may_be_many and _values_in(_outside_strings(raw)) > MAX_VALUES:
        raise TooManyValues(f"the request holds over {MAX_VALUES:,} JSON values; send fewer messages, parts or tools")
    try:
        body = _DECODER.decode(raw.decode("utf-8-sig", "surrogatepass"))
    except ValueError as error:
        raise InputError(f"the body is not valid JSON ({error}); send the request as a JSON object") from None
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    level = [body]
    for _ in range(MAX_DEPTH + 1):
        level = gc.get_referents(*level)  # all that these lists and objects hold, with no loop in Python
        if not level:
            return body
    raise InputError(_TOO_DEEP)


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
