"""A log file's records, one at a time, so that memory does not grow with the file."""

import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from kenroute.errors import InputError
from kenroute.evaluation.questions.fields import field_name

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:  # Inspect compresses with zstd
    from backports.zstd import ZstdError, zipfile

MAX_RECORD = 32_000_000  # characters
_CHUNK = 1 << 20
_HEADER_WITHIN = 50  # lines
# The keys under which a file that is one JSON object lists its records. OTLP nests three of them.
_NESTED = {"resourceSpans", "scopeSpans", "resourceLogs", "scopeLogs"}
_LISTS = {"results", "samples", "data", "runs", "spans", "logRecords", *_NESTED}
_FILLED = re.compile(r"[^\s,]")
Knows = Callable[[Any], object]


def log_records(path: Path, knows: Knows, advance: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
    """Numbered records; None for a line that cannot be read. `advance` is told how many bytes are behind."""
    try:
        with path.open("rb") as raw:
            magic = raw.peek(4)[:4]
            if magic == b"PK\x03\x04":
                found = _archived(raw)
            else:
                found = _text_records(gzip.GzipFile(fileobj=raw) if magic[:2] == b"\x1f\x8b" else raw, knows)
            for count, numbered in enumerate(found):
                yield numbered
                if count % 256 == 0:
                    advance(raw.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile, ZstdError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); export it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path and its permissions") from None
    except UnicodeError:
        raise InputError(f"{path} is binary, or text in an unknown encoding; save it as UTF-8 text") from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"{path} is not valid JSON or CSV: {error}. Export it again") from None


def _archived(raw: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """An Inspect log is a zip file with one JSON file for each sample."""
    with zipfile.ZipFile(raw) as archive:
        samples = {entry.filename: entry for entry in archive.infolist() if entry.filename.startswith("samples/")}
        for number, entry in enumerate(samples.values(), 1):
            yield number, _parsed(archive.read(entry)) if entry.file_size <= MAX_RECORD else None


def _text_records(stream: Any, knows: Knows) -> Iterator[tuple[int, Any]]:
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), newline="") as text:
        opening = [line or "" for _, line in islice(_lines(text), 3)]
        text.seek(0)
        start = next(iter(opening), "").lstrip()[:1]
        if start != "[" and any(line.startswith("{") and _parsed(line) for line in opening):
            yield from _json_lines(text, knows)
        elif start in ("{", "[", ""):
            yield from enumerate(_Walker(text).records(), 1)
        else:
            yield from _table(text, knows)


def _lines(text: IO[str]) -> Iterator[tuple[int, str | None]]:
    """None stands for a line past the limit."""
    number = 0
    while line := text.readline(MAX_RECORD):
        number += 1
        if len(line) == MAX_RECORD:
            yield number, None
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif line := line.strip("\r\n\ufeff\x1a \t"):
            yield number, line


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _json_lines(text: IO[str], knows: Knows) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(text):
        record = _parsed(line) if line else None
        if isinstance(record, dict) and _LISTS & record.keys() and not knows(record):
            yield from ((number, inner) for inner in _Walker(io.StringIO(line)).records())
        else:
            yield number, record


def _table(text: IO[str], knows: Knows) -> Iterator[tuple[int, Any]]:
    """Nothing, unless a line near the top has the columns of a known log."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    for skipped in range(1, _HEADER_WITHIN):
        line = text.readline(_CHUNK)
        for delimiter in ",;\t|":
            header = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if knows(dict.fromkeys(header, "")):
                reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
                for cells in reader:
                    if any(cell.strip("\x1a ") for cell in cells):
                        fits = len(cells) >= len(header) and not any(cells[len(header) :])
                        yield skipped + reader.line_num, dict(zip(header, cells, strict=False)) if fits else None
                return


def _column(cell: str) -> str:
    """trace_id, from traceId or Trace ID. A span's attributes keep their dots."""
    return field_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cell))


class _Walker:
    """Steps through JSON values of any size. Streaming parsers refuse the NaN that Python's tools write."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0
        self._decoder = json.JSONDecoder(strict=False)

    def records(self) -> Iterator[Any]:
        while mark := self._peek():
            yield from self._list(nested=False) if mark == "[" else self._object()

    def _list(self, nested: bool) -> Iterator[Any]:
        self._take("[")
        while self._peek() != "]":
            if nested:
                yield from self._object(is_record=False)
            else:
                yield self._value()
        self._take("]")

    def _object(self, is_record: bool = True) -> Iterator[Any]:
        """The records that it lists, or else the object itself."""
        self._take("{")
        record = {}
        while self._peek() != "}":
            key = str(self._value())
            self._take(":")
            if key in _LISTS and self._peek() in ("[", "{"):
                is_record = False
                yield from self._list(key in _NESTED) if self._peek() == "[" else self._object(is_record=False)
            elif is_record:
                record[key] = self._value()
            else:
                self._value()
        self._take("}")
        if is_record:
            yield record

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

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if not self._fill():
                    raise ValueError(f"{error.msg} near {error.doc[error.pos : error.pos + 40]!r}") from None
                continue
            # A number at the buffer's end may go on in the file.
            if len(self._buffer) - end > 32 or not self._fill():
                self._at = end
                return value

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        more = self._text.read(max(_CHUNK, held)) if held < MAX_RECORD else ""
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
