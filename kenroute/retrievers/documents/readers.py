"""Finding documents, and reading each as sections: the text under one heading on one page, or one row."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from kenroute.errors import InputError
from kenroute.records import Passage
from kenroute.retrievers.documents.sections import MAX_TITLE, File
from kenroute.retrievers.manifest import is_index
from kenroute.textfiles import listed, whole

Skip = Callable[[str, str], None]  # told (what, why) of each thing left out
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
        suffix = _suffix(path)
        try:
            if path.name.startswith(".") and path not in roots:
                skip(source, "it is hidden")
            elif (real := Path(os.path.realpath(path))) in seen:
                continue
            elif is_index(path):
                skip(source, "it is an index")
            elif path.is_dir():
                seen.add(real)
                waiting += sorted(path.iterdir(), reverse=True)
            elif not path.is_file():
                skip(source, "it is a broken link or not a regular file")
            elif path.name.startswith("~$"):
                skip(source, "it is Office's lock file for an open document")
            elif suffix in _SAVE_AS:
                skip(source, f"{path.suffix} files are not read; save it as {_SAVE_AS[suffix]}")
            elif suffix not in _READERS:
                skip(source, f"it is not {KINDS} by its extension")
            else:
                seen.add(real)
                found.append((source, path))
        except OSError as error:
            skip(source, error.strerror or str(error))
    return found


def read_sections(path: Path, source: str, skip: Skip) -> Iterator[Passage]:
    """The file's sections. Whatever cannot be read goes to `skip`."""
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
        skip(f"{source}, {place}" if place else source, why)


def _suffix(path: Path) -> str:
    return path.suffix.lower() or ".txt"


def _clean(text: str) -> str:
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", whole(text))).replace("\xa0", " ")
