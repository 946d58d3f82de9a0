"""Records from JSON: one on each line, in a list, in an object around a list, or in a table that pandas wrote."""

import json
import re
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from kenroute.evaluation.sources.reading import lines
from kenroute.evaluation.sources.reading.fields import (
    PLURALS,
    QUESTION_KEYS,
    IsLog,
    Numbered,
    Object,
    field_name,
    is_conversation,
    loads,
    named,
    names_question,
    plain,
)
from kenroute.records import Json

# The keys under which a log that is one JSON object lists its records. OTLP nests three of them.
_NESTED = {"resourceSpans", "scopeSpans", "resourceLogs", "scopeLogs"}
_LISTS = {"results", "samples", "data", "runs", "spans", "logRecords", "observations", *_NESTED}
_MAX_HELD = 200_000_000  # characters of an object that is not streamed, such as a table by column
_FILLED = re.compile(r"[^\s,\ufeff\x1a]")
_OBJECT = re.compile(r'[\s\[]*+\{\s*"')
_DECODER = json.JSONDecoder(strict=False)
Parsed = Json | str


def looks_like_json(head: str, may_be_prose: bool) -> bool:
    """A question or a title may start with a bracket, and a log with the tail of a line."""
    if may_be_prose:
        return bool(_OBJECT.match(head))
    opening = _opening(head)
    return head.lstrip(lines.BLANK).startswith(("{", "[", '"{')) or any(map(_is_object, opening))


def json_records(head: str, chunks: Iterator[str], is_log: IsLog) -> Iterator[Numbered]:
    """A line can fail alone. Damage to a value that runs over many lines is trouble with the whole file."""
    if _is_one_value(_opening(head)):
        yield from enumerate(_Walker(chunks, is_log).records(), 1)
    else:
        for number, line in lines.numbered(chunks):
            yield from line_records(number, line, is_log)


def line_records(number: int, line: str | None, is_log: IsLog) -> Iterator[Numbered]:
    if line is None:
        yield number, lines.TOO_LONG
        return
    try:
        value = _DECODER.decode(line)
        if _holds_records(value, is_log):
            yield from ((number, record) for record in _Walker(iter([line]), is_log).records())
        else:
            yield number, _record(value, line, is_log)
    except ValueError as error:
        why = error.msg if isinstance(error, json.JSONDecodeError) else error
        yield number, f"the row is not valid JSON ({why}); put one object on each line"
    except RecursionError:
        yield number, "the row is nested too deeply; put one flat object on each line"


def _opening(head: str) -> list[str]:
    return [line[0].rstrip() for line in islice(re.finditer(r".+", head.lstrip(lines.BLANK)), 3)]


def _parses(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_object(line: str) -> bool:
    return line.startswith("{") and _parses(line)


def _is_one_value(opening: list[str]) -> bool:
    if not opening or not opening[0].startswith(("{", "[")):
        return "[" in opening or "{" in opening  # after something that is no JSON
    first, *others = opening
    if not others or first.endswith("["):
        return True
    return not _parses(first) and (first.startswith("[") or not any(map(_is_object, others)))


def _holds_records(value: Any, is_log: IsLog) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict) and "role" not in item for item in value[:1])
    return isinstance(value, dict) and not _LISTS.isdisjoint(value) and not (is_log(value) or _is_row(value))


def _is_row(value: Json) -> bool:
    return names_question(key for key in value if key.lower() not in PLURALS)


def _record(value: Any, text: str, is_log: IsLog) -> Parsed:
    """A question is parsed again, to keep its numbers as they were written."""
    if isinstance(value, dict) and is_log(value):
        return value
    return _fields(loads(text), is_log)


def _fields(value: Any, is_log: IsLog) -> Parsed:
    if type(value) is str and _is_object(value):  # a record that was turned into JSON twice
        value = loads(value)
    if isinstance(value, Object):
        return plain(value) if is_log(value) else named(value.pairs)
    if is_conversation(value):
        return {"messages": value}
    return {"question": value} if type(value) is str else {}


def _data_frame(whole: Json) -> list[Any] | None:
    """The rows of a table that pandas wrote by column, by index or split, or of a list for each column."""
    values = list(whole.values())
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        return [Object(list(zip(names, row, strict=False))) for row in whole["data"] if isinstance(row, list)]
    if all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in whole):
            return values
        if all(key.isdigit() for value in values for key in value):
            rows: dict[str, list[tuple[str, Any]]] = {}
            for name, column in whole.items():
                for key, cell in column.items():
                    rows.setdefault(key, []).append((name, cell))
            return list(map(Object, rows.values()))
    asked = next((value for key, value in whole.items() if field_name(key) in QUESTION_KEYS), None)
    if not isinstance(asked, list) or not all(type(item) is str for item in asked):
        return None
    if len(values) > 1 and all(isinstance(value, list) and len(value) == len(asked) for value in values):
        return [Object(list(zip(whole, row, strict=True))) for row in zip(*values, strict=True)]
    return None


def _items(whole: Object) -> list[Any]:
    """The rows of an object: a table's, those of the one list that it holds, or itself."""
    if rows := _data_frame(whole):
        return rows
    lists = [key for key, value in whole.items() if isinstance(value, list) and value]
    if _is_row(whole) or not lists:
        return [whole]
    _check_one(lists)
    return [whole[lists[0]]] if is_conversation(whole[lists[0]]) else whole[lists[0]]


def _check_one(lists: list[str]) -> None:
    if len(lists) > 1:
        raise ValueError(f"it holds several lists ({', '.join(lists[:12])}), and only one can be the rows")


class _Walker:
    """Steps through JSON values of any size. Streaming parsers refuse the NaN that Python's tools write."""

    def __init__(self, chunks: Iterator[str], is_log: IsLog) -> None:
        self._chunks, self._is_log = chunks, is_log
        self._buffer, self._at = "", 0
        self._has_logs = False

    def records(self) -> Iterator[Parsed]:
        while mark := self._peek():
            if mark == "[":
                yield from self._list()
            elif (text := (yield from self._object())) is not None:
                yield from self._rows_of(text)

    def _rows_of(self, text: str) -> Iterator[Parsed]:
        value = _DECODER.decode(text)
        if self._is_log(value) and not _data_frame(value):
            yield value
        else:
            yield from (_fields(item, self._is_log) for item in _items(loads(text)))

    def _list(self, is_nested: bool = False) -> Iterator[Parsed]:
        self._take("[")
        messages: list[Any] = []
        while self._peek() != "]":
            if is_nested:
                yield from self._object()
                continue
            value, text = self._value(lines.MAX_RECORD)
            if is_conversation([value]) and not _is_row(value):  # the list is one conversation
                messages.append(value)
                continue
            record = _record(value, text, self._is_log)
            self._has_logs |= record is value
            yield record
        self._take("]")
        if messages:
            yield {"messages": messages}

    def _object(self) -> Generator[Parsed, None, str | None]:
        """Yields the records that it lists under a log's keys. With none, it returns its own text."""
        self._take("{")
        members, lists = [], []
        may_list, has_listed, room = True, False, _MAX_HELD
        while self._peek() != "}":
            key, spelt = self._value(lines.MAX_RECORD)
            self._take(":")
            if may_list and str(key) in _LISTS and self._peek() in ("[", "{"):
                yield from self._list(key in _NESTED) if self._peek() == "[" else self._object()
                has_listed = True
                lists.append(key)
                continue
            value, text = self._value(room)
            if isinstance(value, list) and value:
                lists.append(str(key))
            if not has_listed:
                may_list &= key != "columns" and not _is_row({str(key): value})
                members.append(f"{spelt}:{text}")
                room -= len(text)
        self._take("}")
        if has_listed and not self._has_logs:
            _check_one(lists)
        return None if has_listed else "{" + ",".join(members) + "}"

    def _take(self, mark: str) -> None:
        if (found := self._peek()) != mark:
            raise ValueError(f"expected {mark!r}, found {repr(found) if found else 'the end of the file'}")
        self._at += 1

    def _peek(self) -> str:
        while not (found := _FILLED.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._fill():
                return ""
        self._at = found.start()
        return found[0]

    def _value(self, limit: int) -> tuple[Any, str]:
        """The next value, and its text."""
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if len(self._buffer) - self._at > limit:
                    raise ValueError(f"a value is broken, or over the limit of {limit / 1e6:.0f} MB") from None
                if not self._fill():
                    raise ValueError(f"{error.msg} near {error.doc[error.pos : error.pos + 40]!r}") from None
                continue
            # A number at the buffer's end may go on in the file.
            if len(self._buffer) - end > 32 or not self._fill():
                start, self._at = self._at, end
                return value, self._buffer[start:end]

    def _fill(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held, size = len(self._buffer) - self._at, 0
        more = []
        for chunk in self._chunks:
            more.append(chunk)
            size += len(chunk)
            if size > held:
                break
        if more:
            self._buffer, self._at = "".join([self._buffer[self._at :], *more]), 0
        return bool(more)
