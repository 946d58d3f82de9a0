"""Checking a value against a JSON schema that a caller wrote, in bounded time."""

import json
import re
import threading
import time
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from kenroute.records import Json

SECONDS = 1.0  # of processor time, for one check
_LARGEST_PATTERN = 100_000  # characters, written out
_LONGEST_PATTERN = 10_000
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|\{(\d+),?\d*\}|.", re.DOTALL)
# Under `unevaluated...`, the library follows these by itself, where nothing can stop it.
_UNBOUNDED = re.compile(r'"(patternProperties|dependentSchemas|\$dynamicRef|\$recursiveRef)"')
_running = threading.local()  # each thread's check, since making a validator's class takes longer than most checks
Errors = Iterator[ValidationError]


def broken_rule(value: object, schema: Mapping[str, Any]) -> str | None:
    """The place in the schema of a rule that the value breaks. Raises TimeoutError."""
    try:
        check = _running.check = _Check(schema)
        error = next(check.validator.iter_errors(value), None)
    except TimeoutError:
        raise
    except Exception:  # a schema that cannot be applied fails in many ways, and none is the value's fault
        return None
    finally:
        _running.check = None
    return None if error is None else "/".join(map(str, error.absolute_schema_path))


class _Check:
    """The library's keywords, each behind a look at the clock. Those that could run long by themselves are replaced."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._until = time.thread_time() + SECONDS
        self._referred: dict[tuple[int, int], ValidationError | None] = {}  # by the ids of a block and a value
        base = validators.validator_for(schema, default=Draft202012Validator)
        self._stock, text = base.VALIDATORS, json.dumps(schema)
        self._keywords = self._stock | {
            "$ref": self._reference,
            "type": self._type,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "uniqueItems": self._unique_items,
        }
        if _UNBOUNDED.search(text):
            self._keywords |= {name: lambda *_: None for name in ("unevaluatedProperties", "unevaluatedItems")}
        schema = json.loads(text, object_hook=_no_dialect)
        # With an empty registry, a $ref to a URL is never fetched.
        self.validator = _validator_class(base)(schema, registry=Registry())

    def _seconds_left(self) -> float:
        if (left := self._until - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def apply(self, keyword: str, *arguments: Any) -> Errors:
        self._seconds_left()
        return self._keywords[keyword](*arguments)

    def _matches(self, pattern: str, text: str) -> bool:
        if len(pattern) > _LONGEST_PATTERN or _written_out(pattern) > _LARGEST_PATTERN:
            raise TimeoutError
        return bool(regex.search(pattern, text, timeout=self._seconds_left(), concurrent=True))

    def _reference(self, validator: Any, target: str, value: object, block: Any) -> Errors:
        """Once for each value. Otherwise every branch of a recursive anyOf checks all that lies below it again."""
        key = (id(block), id(value))
        if key not in self._referred:
            self._referred[key] = next(self._stock["$ref"](validator, target, value, block), None)
        if error := self._referred[key]:
            yield ValidationError("no fit", schema_path=error.schema_path)

    def _type(self, validator: Any, wanted: object, value: object, block: Any) -> Errors:
        if not (value is None and block.get("nullable")):  # OpenAPI's spelling, which Gemini's users write
            yield from self._stock["type"](validator, wanted, value, block)

    def _pattern(self, validator: Any, pattern: str, value: object, block: Any) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError("no match")

    def _pattern_properties(self, validator: Any, patterns: Any, value: object, block: Any) -> Errors:
        if not isinstance(value, dict):
            return
        for pattern, inner in patterns.items():
            for name in filter(partial(self._matches, pattern), value):
                yield from validator.descend(value[name], inner, schema_path=pattern)

    def _additional_properties(self, validator: Any, inner: Any, value: object, block: Any) -> Errors:
        if not isinstance(value, dict):
            return
        for name in value.keys() - block.get("properties", {}).keys():
            if not any(self._matches(pattern, name) for pattern in block.get("patternProperties", ())):
                yield from validator.descend(value[name], inner)

    def _unique_items(self, validator: Any, wanted: object, value: object, block: Any) -> Errors:
        if wanted and isinstance(value, list):
            distinct = {json.dumps(item, sort_keys=True) for item in value}
            if len(distinct) < len(value):
                yield ValidationError("a repeat")


@cache
def _validator_class(base: Any) -> Any:
    def apply(keyword: str, *arguments: Any) -> Errors:
        return _running.check.apply(keyword, *arguments)

    return validators.extend(base, {keyword: partial(apply, keyword) for keyword in base.VALIDATORS})


@lru_cache(maxsize=256)
def _written_out(pattern: str) -> int:
    """About how long the pattern is with its counted repeats written out, as compiling it does."""
    groups = [[0]]  # for each open group, the lengths of its parts
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append([0])
        elif token[0] == ")" and len(groups) > 1:
            length = sum(groups.pop())
            groups[-1].append(length)
        elif token[1]:
            groups[-1][-1] *= max(int(token[1]), 1)
        elif not token[0].isspace():
            groups[-1].append(1)
    return sum(map(sum, groups))


def _no_dialect(block: Json) -> Json:
    """A block that names its dialect would be checked by the library's own keywords."""
    if isinstance(block.get("$schema"), str):
        del block["$schema"]
    return block
