"""An index's folder: which documents it keeps, and which of its files are kenroute's to delete."""

import json
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kenroute.errors import InputError
from kenroute.retrievers.manifest import DATA_FOLDER, MANIFEST, IndexInfo, is_index
from kenroute.storage import adopt, checksum, claim, make_folder, make_private, was_written, write_text

_RECEIPT = ".kenroute"  # in a data folder: each file's checksum, or none while it is being written
_FILES = (
    "passages.jsonl",
    *(f"{name}.npy" for name in ("offsets", "keys", "vectors", "centroids", "cells", "ranges")),
    *(f"keywords/{name}.csc.index.npy" for name in ("data", "indices", "indptr")),
    *(f"keywords/{name}.index.json" for name in ("params", "vocab")),
)


def check_folder(out: Path) -> None:
    if os.path.exists(out) and not is_index(out):
        try:
            others = [name for name in os.listdir(out) if not name.startswith(".") and not DATA_FOLDER.fullmatch(name)]
        except OSError as error:
            raise InputError(f"cannot write to {out}: {error.strerror}. Choose another folder") from None
        if others:
            raise InputError(f"{out} is not an index and holds other files, such as {others[0]}; choose a new folder")


def stored_paths(paths: Sequence[Path], out: Path) -> tuple[str, ...]:
    """From the index, so that it can move together with its documents."""
    home, absolute = out.resolve(), [Path(os.path.abspath(path)) for path in paths]
    return tuple(sorted({os.path.relpath(path, home) if path.drive == home.drive else str(path) for path in absolute}))


def earlier_paths(paths: Sequence[Path], out: Path, old: IndexInfo) -> list[Path]:
    """What the index holds besides `paths`. One that is gone has moved, if a given path has its name."""
    given = [Path(os.path.abspath(path)) for path in paths]
    earlier = [Path(os.path.normpath(out.resolve() / path)) for path in old.paths]
    for path in earlier:
        if not path.exists() and all(path.name != other.name for other in given):
            raise would_drop(out, f"{path}, which is not there now")
    return [path for path in earlier if path.exists() and path not in given]


def would_drop(out: Path, what: str) -> InputError:
    return InputError(f"{out} holds {what}; give that path too, or --replace to drop it from the index")


def new_data(out: Path, old: IndexInfo | None, inputs: Sequence[Path]) -> Path:
    """A folder for the next version, once it is sure that nothing of the user's would be replaced."""
    if old and not was_written(out / MANIFEST):  # it is older than receipts
        adopt(out / MANIFEST, by="index")
    claim([out / MANIFEST], reads=inputs, by="index")
    if old and (out / old.data).is_dir() and not (out / old.data / _RECEIPT).exists():
        seal(out / old.data)
    folder = out / f"data-{uuid.uuid4().hex[:12]}"
    make_folder(folder)
    (folder / _RECEIPT).touch()
    return folder


def seal(folder: Path) -> None:
    """Put the data on the disk, for its owner alone, and note what was written."""
    make_private(folder)
    names = [name for name in _FILES if (folder / name).is_file()]
    for name in names:
        with (folder / name).open("r+b") as file:
            os.fsync(file.fileno())
    write_text(folder / _RECEIPT, json.dumps({name: checksum(folder / name) for name in names}))


def clear(out: Path, keep: IndexInfo | None, inputs: Sequence[Path]) -> None:
    """Remove replaced data, and what a killed writer left. A file that was added, edited or given as input stays."""
    for receipt in out.glob(f"data-*/{_RECEIPT}"):
        folder = receipt.parent
        if folder.is_symlink() or (keep and folder.name == keep.data):
            continue
        with suppress(OSError, ValueError):
            written = json.loads(receipt.read_bytes() or "{}")
            for name in _FILES:
                path = folder / name
                ours = path.is_file() and (not written or written.get(name) == checksum(path))
                if ours and not any(map(path.samefile, inputs)):
                    path.unlink()
            for path in folder.glob(f".{_RECEIPT}.*.tmp"):
                path.unlink()
            receipt.unlink()
            if (folder / "keywords").is_dir():
                (folder / "keywords").rmdir()
            folder.rmdir()
