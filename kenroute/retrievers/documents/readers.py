"""Finding documents, and reading each as sections: the text under one heading on one page, or one row."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import MAX_TITLE, File
from kenroute.retrievers.manifest import is_index
from kenroute.telling import listed
from kenroute.textfiles import whole

Skipped = list[tuple[str, str]]  # (what, why) for each thing left out
READERS_VERSION = 3  # raise it when a file would be read differently, so that every index reads its files again
KINDS = "Markdown, text, HTML, PDF, Word, PowerPoint, Excel, CSV or JSON"
# A module of this package and its function. Each is imported when a file needs it, since the libraries load slowly.
_EXTENSIONS = {
    "web:read_markdown": ".md .markdown .mdx",
    "web:read_html": ".html .htm .xhtml",
    "plain:read_plain": ".txt .text .rst",
    "pdf:read_pdf": ".pdf",
    "data:read_csv": ".csv .tsv",
    "data:read_json": ".json",
    "data:read_jsonl": ".jsonl .ndjson",
    "office.files:read_word": ".docx .docm .dotx .dotm",
    "office.files:read_slides": ".pptx .pptm .ppsx .ppsm .potx .potm",
    "office.files:read_workbook": ".xlsx .xlsm .xltx .xltm",
}
_READERS = {suffix: reader for reader, suffixes in _EXTENSIONS.items() for suffix in suffixes.split()}
_SAVE_AS = {
    ".doc": ".docx",
    ".odt": ".docx",
    ".rtf": ".docx",
    ".ppt": ".pptx",
    ".odp": ".pptx",
    ".xls": ".xlsx",
    ".xlsb": ".xlsx",
    ".ods": ".xlsx",
}
# A terminal's colours and overstruck bold, control codes, soft hyphens and spaces with no width.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|.\x08|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff]")


def find_files(paths: Sequence[Path], out: Path, skipped: Skipped) -> list[tuple[str, Path]]:
    """Each document with its name for citations, which is its path from the folder that holds the absolute `paths`."""
    roots = sorted(set(paths))
    base = os.path.commonpath([root.parent for root in roots])
    found, seen, waiting = [], {os.path.realpath(out)}, roots[::-1]
    while waiting:
        path = waiting.pop()
        source = whole(path.relative_to(base).as_posix())
        suffix, why = _suffix(path), ""
        try:
            if path.name.startswith(".") and path not in roots:
                why = "it is hidden"
            elif (real := os.path.realpath(path)) in seen:
                continue
            elif is_index(path):
                why = "it is an index"
            elif path.is_dir():
                waiting += sorted(path.iterdir(), reverse=True)
            elif not path.is_file():
                why = "it is a broken link or not a regular file"
            elif path.name.startswith("~$"):
                why = "it is Office's lock file for an open document"
            elif suffix in _SAVE_AS:
                why = f"{suffix} files are not read; save it as {_SAVE_AS[suffix]}"
            elif suffix not in _READERS:
                why = f"it is not {KINDS} by its extension"
            else:
                found.append((source, path))
        except OSError as error:
            why = error.strerror or str(error)
        if why:
            skipped.append((source, why))
        else:
            seen.add(real)
    return found


def read_sections(path: Path, source: str, skipped: Skipped) -> Iterator[Passage]:
    """The file's sections. Whatever cannot be read is added to `skipped`."""
    reader = resolve_name(f"{__package__}.{_READERS[_suffix(path)]}")
    file = File(path)
    trouble = "it has no text"
    try:
        for section in reader(file):
            if text := _clean(section.text).strip():
                trouble = ""
                title = " ".join(_clean(section.title).split())
                if len(title) > MAX_TITLE:
                    title = "…" + title[1 - MAX_TITLE :]
                yield replace(section, text=text, source=source, id=whole(section.id), title=title)
    except InputError as error:
        trouble = str(error).replace(str(path), "it")
    if trouble:
        file.skip(trouble)
    for (part, why), numbers in file.skipped.items():
        plural = "s" if len(numbers) > 1 else ""
        place = f"{part}{plural} {listed(numbers)}" if numbers else part  # such as "lines 2, 7"
        skipped.append((f"{source}, {place}" if place else source, why))


def _suffix(path: Path) -> str:
    return path.suffix.lower() or ".txt"


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", whole(text))).replace("\xa0", " ")
