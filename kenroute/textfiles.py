"""Reading the files that users bring, within a size limit."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kenroute.errors import InputError

NOT_TEXT = "is binary, or text in an unknown encoding; save it as UTF-8 text"
# All up to the next UTF-8 character. The bytes of ß“ and of é » only happen to form one.
_STRAY = re.compile(rb".(?:[^\xc2-\xf4]|.(?=[^\x80-\xbf])|\xdf|\xe9(?=\xa0\xbb))*+", re.DOTALL)


def _as_windows_1252(error: Any) -> tuple[str, int]:
    if error.encoding != "utf-8":
        raise error
    stray: Any = _STRAY.match(error.object, error.start)
    return stray[0].decode("windows-1252"), stray.end()


codecs.register_error("kenroute.windows-1252", _as_windows_1252)


def text_of(stream: Any) -> io.TextIOWrapper:
    """A buffered stream as text with \\n line ends. Bytes that are no UTF-8 are read as Windows-1252."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "kenroute.windows-1252")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the file, and the fix, where the block cannot read or decode it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}. Check the path and its permissions") from None
    except UnicodeError:
        raise InputError(f"{name} {NOT_TEXT}") from None


def check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} is larger than the limit of {limit / 1e6:,.0f} MB; split it")


def read_bytes(path: Path, limit: int) -> bytes:
    """The file's content. Pipes are read too, so the limit is also checked afterwards."""
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        check_size(path, size, limit)
        data = file.read(size or limit + 1)
    check_size(path, len(data), limit)
    return data


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit), str(path))


def decode(data: bytes, name: str) -> str:
    with reading(name):
        stream = text_of(io.BufferedReader(io.BytesIO(data)))
        text = stream.read()
        if "\0" in text or stream.encoding.endswith(("-le", "-be")):  # without a BOM, any bytes pass for UTF-16
            raise UnicodeError
    return text


def whole(text: str) -> str:
    """The text with each lone surrogate as U+FFFD. JSON escapes and file names can hold them; tokenizers cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
