"""Finding documents, and reading each as sections: the text under one heading on one page, or one row."""

import importlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import MAX_TITLE, Skip
from kenroute.retrievers.manifest import is_index
from kenroute.textfiles import whole

READERS_VERSION = 2  # raise it when a file would be read differently, so that every index reads its files again
KINDS = "Markdown, text, HTML, PDF, Word, PowerPoint, Excel, CSV or JSON"
# A module of this package and its function. Each is imported when a file needs it, since the libraries load slowly.
_READERS = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), ("web", "read_markdown")),
    **dict.fromkeys((".html", ".htm", ".xhtml"), ("web", "read_html")),
    **dict.fromkeys((".txt", ".text", ".rst", ""), ("plain", "read_plain")),
    **dict.fromkeys((".xlsx", ".xlsm", ".xltx", ".xltm"), ("office.files", "read_workbook")),
    **dict.fromkeys((".csv", ".tsv"), ("data", "read_csv")),
    **dict.fromkeys((".jsonl", ".ndjson"), ("data", "read_jsonl")),
    **dict.fromkeys((".docx", ".docm", ".dotx", ".dotm"), ("office.files", "read_word")),
    **dict.fromkeys((".pptx", ".pptm", ".ppsx", ".ppsm", ".potx", ".potm"), ("office.files", "read_slides")),
    ".json": ("data", "read_json"),
    ".pdf": ("pdf", "read_pdf"),
}
_SAVE_AS = {
    **dict.fromkeys((".doc", ".odt", ".rtf"), ".docx"),
    **dict.fromkeys((".ppt", ".odp"), ".pptx"),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), ".xlsx"),
}
# A terminal's colours and overstruck bold, control codes, soft hyphens and spaces with no width.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|.\x08|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff]")


def find_files(paths: Sequence[Path], out: Path, skip: Skip) -> list[tuple[str, Path]]:
    """Each document with its name for citations, which is its path from the folder that holds `paths`."""
    if not paths:
        raise InputError("no documents were given; name a file or a folder")
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; check the path")
    roots = sorted({Path(os.path.abspath(path)) for path in paths})
    base = os.path.commonpath([root.parent for root in roots])
    found, seen, waiting = [], {out.resolve()}, roots[::-1]
    while waiting:
        path = waiting.pop()
        source = whole(path.relative_to(base).as_posix())
        try:
            if path.name.startswith(".") and path not in roots:
                skip(source, "it is hidden")
            elif (real := Path(os.path.realpath(path))) in seen:
                continue
            elif path.is_dir() and is_index(path):
                skip(source, "it is an index")
            elif path.is_dir():
                seen.add(real)
                waiting += sorted(path.iterdir(), reverse=True)
            elif not path.is_file():
                skip(source, "it is a broken link or not a regular file")
            elif path.name.startswith("~$"):
                skip(source, "it is Office's lock file for an open document")
            elif path.suffix.lower() in _SAVE_AS:
                skip(source, f"{path.suffix} files are not read; save it as {_SAVE_AS[path.suffix.lower()]}")
            elif path.suffix.lower() not in _READERS:
                skip(source, f"it is not {KINDS} by its extension")
            else:
                seen.add(real)
                found.append((source, path))
        except OSError as error:
            skip(source, error.strerror or str(error))
    return found


def read_sections(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    """The file's sections. Whatever cannot be read goes to `skip`."""
    module, function = _READERS[path.suffix.lower()]
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    empty = True
    try:
        for section in reader(path, source, skip):
            if text := _clean(section.text).strip():
                empty = False
                title = " ".join(_clean(section.title).split())
                title = title if len(title) <= MAX_TITLE else "…" + title[1 - MAX_TITLE :]
                yield replace(section, text=text, source=source, id=whole(section.id), title=title)
    except InputError as error:
        skip(source, str(error).replace(str(path), "it"))
    else:
        if empty:
            skip(source, "it has no text")


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", whole(text))).replace("\xa0", " ")
