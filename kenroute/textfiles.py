"""Reading the files that users bring, within a size limit."""

import codecs
import io
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kenroute.errors import InputError

Note = Callable[[str], None]  # takes a line for the user
NOT_TEXT = "is binary, or text in an unknown encoding; save it as UTF-8 text"
# All up to the next UTF-8 character. The bytes of ß“ and of é » only happen to form one.
_STRAY = re.compile(rb".(?:[^\xc2-\xf4]|.(?=[^\x80-\xbf])|\xdf|\xe9(?=\xa0\xbb))*+", re.DOTALL)
_WESTERN = re.compile(r"utf|iso.?8859.1$|latin.?1$|windows-1252|(us-)?ascii")  # declared charsets that add nothing


def _as_windows_1252(error: Any) -> tuple[str, int]:
    if error.encoding != "utf-8":
        raise error
    stray: Any = _STRAY.match(error.object, error.start)
    return stray[0].decode("windows-1252"), stray.end()


codecs.register_error("kenroute.windows-1252", _as_windows_1252)


def text_of(stream: Any, charset: str | None = None) -> io.TextIOWrapper:
    """A buffered stream of UTF-8, UTF-16, UTF-32 or Windows-1252, as text with \\n line ends."""
    return io.TextIOWrapper(stream, charset or json.detect_encoding(stream.peek(4)[:4]), "kenroute.windows-1252")


def read_bytes(path: Path, limit: int) -> bytes:
    """The file's content. Pipes are read too, so the limit is also checked afterwards."""
    try:
        if (size := path.stat().st_size) <= limit:
            with path.open("rb") as file:
                data = file.read(size or limit + 1)
            size = len(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path and its permissions") from None
    if size > limit:
        raise InputError(f"{path} is larger than the limit of {limit / 1e6:,.0f} MB; split it")
    return data


def read_text(path: Path, limit: int, *, html: bool = False) -> str:
    return decode(read_bytes(path, limit), str(path), html=html)


def decode(data: bytes, name: str, *, html: bool = False) -> str:
    """As `text_of` reads it. A web page may declare another charset."""
    try:
        stream = text_of(io.BufferedReader(io.BytesIO(data)), _declared(data) if html else None)
        text = stream.read()
    except (UnicodeError, LookupError):
        raise InputError(f"{name} {NOT_TEXT}") from None
    if "\0" in text or stream.encoding.endswith(("-le", "-be")):  # without a BOM, any bytes pass for UTF-16
        raise InputError(f"{name} {NOT_TEXT}")
    return text


def _declared(page: bytes) -> str | None:
    from bs4.dammit import EncodingDetector

    charset = EncodingDetector.find_declared_encoding(page, is_html=True)
    if not charset or _WESTERN.match(charset) or page.startswith(codecs.BOM_UTF8):
        return None
    return charset


def whole(text: str) -> str:
    """The text with each lone surrogate as U+FFFD. JSON escapes and file names can hold them; tokenizers cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Sequence[object]) -> str:
    """The first ten, and how many more there are."""
    more = f" and {len(items) - 10:,} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more
