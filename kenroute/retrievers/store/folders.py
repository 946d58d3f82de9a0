"""An index's folder: which documents it keeps, and which of its files are kenroute's to delete."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from kenroute.errors import InputError
from kenroute.retrievers.documents.readers import find_files
from kenroute.retrievers.manifest import DAMAGE, DATA_FOLDER, MANIFEST, IndexInfo, is_index
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.storage import adopt, checksum, claim, make_folder, make_private, sync, was_written, write_text, writing

_RECEIPT = ".kenroute"  # in a data folder: its files' checksums, or none while it is being written
_FILES = (
    "passages.jsonl",
    *(f"{name}.npy" for name in ("offsets", "keys", "vectors", "centroids", "cells", "ranges")),
    "keywords/data.csc.index.npy",
    "keywords/indices.csc.index.npy",
    "keywords/indptr.csc.index.npy",
    "keywords/params.index.json",
    "keywords/vocab.index.json",
)


def check_places(paths: list[Path], out: Path) -> None:
    if not paths:
        raise InputError("no documents were given; name a file or a folder")
    for path in paths:
        if not os.path.exists(path):
            raise InputError(f"{path} does not exist; check the path")
    with writing(out, InputError):
        for name in os.listdir(out) if out.exists() and not is_index(out) else ():
            if not name.startswith(".") and not DATA_FOLDER.fullmatch(name):
                raise InputError(f"{out} is not an index and holds other files, such as {name}; choose a new folder")


def stored_paths(paths: list[Path], out: Path) -> tuple[str, ...]:
    """From the index, so that it can move together with its documents."""
    home = out.resolve()
    return tuple(sorted({os.path.relpath(path, home) if path.drive == home.drive else str(path) for path in paths}))


def earlier_paths(paths: list[Path], out: Path, old: IndexInfo) -> list[Path]:
    """What the index holds besides `paths`. One that is gone has moved, if a given path has its name."""
    earlier = [Path(os.path.normpath(out.resolve() / path)) for path in old.paths]
    names = {path.name for path in paths}
    lost = {f"{path}, which is not there now" for path in earlier if not path.exists() and path.name not in names}
    if not earlier:  # it does not list its paths, so some file must be found again in each folder that it cites
        with suppress(*DAMAGE):  # a damaged one has nothing to lose
            held = {passage.source for passage in StoredPassages(out / old.data)}
            found = {source.split("/")[0] for source, _ in find_files(paths, out, []) if source in held}
            lost = {source.split("/")[0] for source in held} - found
    if lost:
        raise InputError(f"{out} holds {min(lost)}; give that path too, or --replace to drop it from the index")
    return [path for path in earlier if path.exists() and path not in paths]


def new_data(out: Path, old: IndexInfo | None, inputs: list[Path]) -> Path:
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
    for path in _files(folder):
        sync(path)
    write_text(folder / _RECEIPT, "\n".join(map(checksum, _files(folder))))


def clear(out: Path, keep: IndexInfo | None, inputs: list[Path]) -> None:
    """Remove replaced data, and what a killed writer left. A file that was added, edited or given as input stays."""
    for receipt in out.glob(f"data-*/{_RECEIPT}"):
        folder = receipt.parent
        if folder.is_symlink() or (keep and folder.name == keep.data):
            continue
        with suppress(OSError, ValueError):
            written = receipt.read_text()
            for path in _files(folder):
                is_ours = not written or checksum(path) in written
                if is_ours and not any(map(path.samefile, inputs)):
                    path.unlink()
            for path in (*folder.glob(f".{_RECEIPT}.*.tmp"), receipt):
                path.unlink()
            for emptied in (*folder.glob("keywords"), folder):
                emptied.rmdir()


def _files(folder: Path) -> list[Path]:
    return [folder / name for name in _FILES if (folder / name).is_file()]
