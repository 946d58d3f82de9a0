"""Reading the files that users bring, within a size limit."""

from collections.abc import Sequence
from pathlib import Path

from kenroute.errors import InputError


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
    """Text with \\n line ends, from UTF-8, UTF-16 or UTF-32 with a BOM, Windows-1252, or a page's declared charset."""
    from bs4.dammit import UnicodeDammit

    if not data.strip(b"\xef\xbb\xbf\xff\xfe"):  # UnicodeDammit takes an empty file, or a bare BOM, for a damaged one
        return ""
    encodings = ["utf-8"] if html else ["utf-8", "windows-1252"]  # these are tried before a declared charset
    decoded = UnicodeDammit(data, user_encodings=encodings, is_html=html)
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.contains_replacement_characters:
        raise InputError(f"{name} is binary, or text in an unknown encoding; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def whole(text: str) -> str:
    """The text with each lone surrogate as U+FFFD. JSON escapes and file names can hold them; tokenizers cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Sequence[object]) -> str:
    """The first ten, and how many more there are."""
    more = f" and {len(items) - 10:,} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more
