"""Reading the files that users bring, within a size limit."""

import re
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
    """Text with \\n line ends, from UTF-8, UTF-16 or UTF-32 with a BOM, Windows-1252, or a page's declared charset."""
    from bs4.dammit import UnicodeDammit

    if not (data := read_bytes(path, limit)).strip(b"\xef\xbb\xbf\xff\xfe"):  # nothing, or only a BOM
        return ""
    encodings = ["utf-8"] if html else ["utf-8", "windows-1252"]
    decoded = UnicodeDammit(data, user_encodings=encodings, is_html=html)
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.contains_replacement_characters:
        raise InputError(f"{path} is binary, or text in an unknown encoding; save it as UTF-8 text")
    if decoded.original_encoding == "windows-1252" and (mixed := re.search(rb"(?:\xc3|\xe2\x80)[\x80-\xbf]", data)):
        line = data.count(b"\n", 0, mixed.start()) + 1
        raise InputError(f"{path} has UTF-8 on line {line} and other bytes elsewhere; save all of it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def whole(text: str) -> str:
    """The text with each lone surrogate as U+FFFD. JSON escapes and file names can hold them; tokenizers cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
