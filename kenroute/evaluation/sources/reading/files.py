"""A file's records, one at a time, so that it reads the same whatever its size or compression."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from kenroute.errors import InputError
from kenroute.evaluation.sources.reading import jsons, lines, tables
from kenroute.evaluation.sources.reading.fields import IsLog, Numbered
from kenroute.markup.workbooks import read_sheets
from kenroute.telling import unheard
from kenroute.textfiles import check_size, reading, text_of

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:  # Inspect compresses with zstd
    from backports.zstd import ZstdError, zipfile

CHUNK = 1 << 18  # characters
_MAX_WORKBOOK = 200_000_000  # bytes
# No real rows pack as tightly as this, and a small file that does would keep the reader busy for minutes.
_MAX_RATIO = 300  # characters for each byte; and one record for each
_FREE_CHARACTERS, _FREE_RECORDS = 4_000_000, 10_000
_UNREAD = (".xls", ".ods", ".parquet", ".zip")
Advance = Callable[[int, int], None]  # takes the file's bytes and the characters that are behind


def suffix_of(path: Path) -> str:
    """Without what rotating a log adds, as in calls.jsonl.1 or calls.log-20270514.gz."""
    return Path(re.sub(r"[.-][\d_-]+$", "", path.name.lower().removesuffix(".gz"))).suffix


def records(
    path: Path,
    is_log: IsLog = lambda record: False,
    advance: Advance = unheard,
    reads_text: bool = True,
) -> Iterator[Numbered]:
    """A record that `is_log` stays as its tool wrote it. Any other is a question's fields, or why it cannot be read.

    With `reads_text`, a file in no other layout is one question a line. Trouble with the whole file raises InputError.
    """
    suffix = suffix_of(path)
    if suffix in _UNREAD:
        raise InputError(f"{path} is a {suffix} file; save it as CSV or JSONL")
    with reading(path), path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            if suffix == ".xlsx":
                yield from _workbook(stream, path, is_log)
            elif stream.peek(4).startswith(b"PK\x03\x04"):
                yield from _inspect_log(stream, path, is_log)
            else:
                with text_of(stream) as text:
                    found = _text_records(_chunks(text, raw, path, advance), path, is_log, reads_text)
                    for count, record in enumerate(found, 1):
                        if stream is not raw and raw.seekable():
                            _check_packing(path, raw.tell(), records=count)
                        yield record
        except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile, ZstdError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}); export it again") from None
        except (InputError, UnicodeError):
            raise
        except (ValueError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"{path} is not valid JSON rows: {why}. Fix it, or put one object on each line") from None


def _chunks(text: io.TextIOWrapper, raw: io.BufferedReader, path: Path, advance: Advance) -> Iterator[str]:
    """A file's text in pieces. The first holds two lines at least, which is enough to tell the layout by."""
    chunk = text.read(CHUNK) + text.readline(lines.MAX_RECORD) + text.readline(CHUNK)
    characters = 0
    while chunk:
        if "\0" in chunk:
            raise UnicodeError
        characters += len(chunk)
        packed = raw.tell() if raw.seekable() else characters
        _check_packing(path, packed, characters)
        advance(packed, characters)
        yield chunk
        chunk = text.read(CHUNK)


def _check_packing(path: Path, packed: int, characters: int = 0, records: int = 0) -> None:
    if characters > _FREE_CHARACTERS + _MAX_RATIO * packed or records > _FREE_RECORDS + packed:
        raise InputError(f"{path} unpacks to far more than real rows would; if it is as it should be, unpack it first")


def _text_records(chunks: Iterator[str], path: Path, is_log: IsLog, reads_text: bool) -> Iterator[Numbered]:
    head, suffix = next(chunks, ""), suffix_of(path)
    chunks = chain([head], chunks)
    is_table = suffix in (".csv", ".tsv")
    if jsons.looks_like_json(head, may_be_prose=is_table or suffix == ".txt"):
        return jsons.json_records(head, chunks, is_log)
    if header := tables.find_header(head, is_log, is_table, ",;\t|" if suffix == ".csv" else "\t,;|"):
        return tables.cell_records(tables.delimited_rows(lines.split(chunks), header, path), header, path)
    if is_table:
        raise tables.no_header(head, path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return jsons.json_records(head, chunks, is_log)
    if not reads_text:
        raise InputError(f"{path} is in no known format")
    return ((number, {"question": line} if line else lines.TOO_LONG) for number, line in lines.numbered(chunks))


def _inspect_log(stream: Any, path: Path, is_log: IsLog) -> Iterator[Numbered]:
    """A zip file with one JSON file for each sample."""
    with zipfile.ZipFile(stream) as archive:
        samples = {entry.filename: entry for entry in archive.infolist() if entry.filename.startswith("samples/")}
        packed = sum(entry.compress_size for entry in samples.values())
        _check_packing(path, packed, characters=sum(entry.file_size for entry in samples.values()))
        for number, entry in enumerate(samples.values(), 1):
            text = archive.read(entry).decode() if entry.file_size <= lines.MAX_RECORD else None
            yield from jsons.line_records(number, text, is_log)


def _workbook(stream: Any, path: Path, is_log: IsLog) -> Iterator[Numbered]:
    """The one sheet that has a header."""
    data = stream.read(_MAX_WORKBOOK + 1)
    check_size(path, len(data), _MAX_WORKBOOK)
    try:
        sheets = list(read_sheets(data))
    except InputError as error:
        raise InputError(f"{path} cannot be read, as {error}; save it as CSV or JSONL") from None
    found = [(sheet, header) for sheet in sheets if (header := tables.sheet_header(sheet.rows, is_log))]
    if len(found) > 1:
        found = [(sheet, header) for sheet, header in found if header.width > 1] or found
    if len(found) > 1:
        names = ", ".join(sheet.name for sheet, _ in found)
        raise InputError(f"{path} has questions on several sheets ({names}); keep one")
    if not found:
        cells = (cell for sheet in sheets for row in sheet.rows.values() for cell in row)
        troubles = "".join(f"{why}; " for sheet in sheets for why in sheet.left_out)
        raise tables.no_header(troubles + next(filter(None, cells), ""), path)
    [(sheet, header)] = found
    rows = ((number, cells) for number, cells in sheet.rows.items() if number > header.line)
    yield from tables.cell_records(rows, header, path)
    for why in (*sheet.left_out, *(f"{part}; unhide or delete them" for part in sheet.hidden)):
        yield max(sheet.rows) + 1, f"part of sheet {sheet.name} is not read: {why}"
