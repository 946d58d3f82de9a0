"""An index's description of itself. Light enough for `kenroute check`: no NumPy, FAISS or torch."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from kenroute.errors import InputError
from kenroute.storage import output

FORMAT = "kenroute-index"
VERSION = 2
MANIFEST = "index.json"
DAMAGE = (OSError, ValueError, TypeError, EOFError, LookupError, RecursionError)  # what reading broken data raises
DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")


@dataclass(frozen=True)
class IndexInfo:
    """The keys of index.json. A new one needs a default, so that older indexes still open."""

    embedder: str
    revision: str | None
    dimension: int
    passages: int
    chunk_tokens: int
    overlap_tokens: int
    fingerprint: str  # of the embedder and the passages, wherever their files lie
    data: Annotated[str, Field(pattern=f"^{DATA_FOLDER.pattern}$")]  # the folder in the index that holds the arrays
    probes: int = 0  # the cells that an approximate search visits; 0 where search is exact
    stamp: str = ""  # of the files' names, sizes and times, so that an update with nothing to do reads none of them
    files: int = 0
    skipped: tuple[tuple[str, str], ...] = ()  # (file, reason)
    warnings: tuple[str, ...] = ()
    version: int = VERSION
    query_prefix: str | None = None  # None: whatever the embedder's own files state
    passage_prefix: str | None = None
    unrelated_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None  # see coverage.py; version 1 has none
    paths: tuple[str, ...] = ()  # the files and folders that were given, from the index's own folder


def is_index(path: Path) -> bool:
    """Whether `path` is an index of any version. A folder of documents may have an index.json of its own."""
    try:
        with (path / MANIFEST).open("rb") as file:
            return f'"{FORMAT}"'.encode() in file.read(200) or any(map(DATA_FOLDER.fullmatch, os.listdir(path)))
    except OSError:
        return False


def describe_index(path: Path) -> IndexInfo:
    """What the index at `path` holds and was made with."""
    path = Path(path)
    if not is_index(path):
        raise InputError(f"there is no index at {path}; build one with: kenroute index DOCUMENTS --out {path}")
    try:
        raw = json.loads((path / MANIFEST).read_bytes())
        version = raw["version"]
        if version in (1, VERSION):
            return TypeAdapter(IndexInfo).validate_python(raw)
    except DAMAGE as error:
        raise damaged(path, f"{MANIFEST} cannot be read: {error}") from None
    raise InputError(f"the index {path} has format version {version}, and this kenroute reads 1 and 2; upgrade it")


def write_manifest(path: Path, info: IndexInfo) -> None:
    with output(path / MANIFEST, by="index") as draft:
        draft.write_text(json.dumps({"format": FORMAT, **asdict(info)}, indent=1) + "\n")


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"the index {path} is damaged ({why}); delete it and run kenroute index again")
