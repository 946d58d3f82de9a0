"""Writing files so that nothing is lost, and only their owner reads them.

One rule holds for every file that a user names or sees: it is replaced only if the same command wrote it, nobody has
changed it since, and the command does not read it. A hidden receipt beside the file holds the command's name, which is
`by` below, and the digest of what it wrote.
"""

import glob
import hashlib
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from kenroute.errors import InputError, KenrouteError

PathLike = str | os.PathLike[str]
PRIVATE = 0o600
PUBLIC = 0o666  # less the umask


def claim(
    paths: Iterable[Path], reads: Iterable[PathLike | None] = (), spared: Collection[Path] = (), by: str = ""
) -> None:
    """Refuse, before any work is done, to write where something would be lost.

    `reads` are the command's inputs. `spared` are files that the caller will `adopt`.
    """
    inputs = [path for path in reads if path and os.path.exists(path)]
    for given in paths:
        path = Path(os.path.realpath(given.parent), given.name)  # "new/../rows" names a file before "new" is made
        with writing(path, InputError):
            _check_place(path)
            if path.exists() and any(map(path.samefile, inputs)):
                raise InputError(f"{path} is an input of this command, and would be replaced; choose another --out")
            if path.exists() and given not in spared and not is_unchanged(path, by):
                why = "was changed after it was written" if writer_of(path) == by else "was not written by this command"
                raise InputError(f"{path} {why}, and would be replaced; move it away, or choose another place")


@contextmanager
def output(path: Path, by: str = "", mode: int = PRIVATE) -> Iterator[Path]:
    """A draft to write in any way. It takes the place of `path` when the block ends, if `claim` still allows it."""
    with draft_of(path, mode) as draft:
        yield draft
        claim([path], by=by)
        # The receipt goes first and covers both files, so a kill between the two steps leaves nothing unexplained.
        _sign(path, by, [draft, path] if path.exists() else [draft])
    for abandoned in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"):
        abandoned.unlink(missing_ok=True)


def adopt(path: Path, by: str = "") -> Path:
    """Let the file be replaced, by keeping a copy of it. Returns the copy."""
    with writing(path):
        for number in itertools.count(1):
            copy = path.with_name(f"{path.name}.{number}.bak")
            if not os.path.lexists(copy):
                with draft_of(copy, PRIVATE) as draft:
                    shutil.copyfile(path, draft)
            if copy.is_file() and not copy.is_symlink() and checksum(copy) == checksum(path):
                break
        _sign(path, by, [copy])
    return copy


def was_written(path: Path) -> bool:
    """Whether kenroute has written a file of this name here. It may have been edited since."""
    return _receipt(path).is_file()


def writer_of(path: Path) -> str | None:
    return _signed(path)[0] if was_written(path) else None


def is_unchanged(path: Path, by: str = "") -> bool:
    """Whether this is a file that the command wrote, as it wrote it."""
    return path.is_file() and not path.is_symlink() and writer_of(path) == by and checksum(path) in _signed(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path, mode: int = PRIVATE) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whatever is there. For kenroute's own state; users' files are `output`."""
    with draft_of(path, mode) as draft, draft.open("wb") as file:
        yield file


def write_text(path: Path, text: str, mode: int = PRIVATE) -> None:
    with replacing(path, mode) as file:
        file.write(text.encode())


def sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def make_folder(folder: Path) -> None:
    """Each folder that this makes is its owner's alone. One that exists stays as it is."""
    if folder.is_dir():  # the ledger is written on every request
        return
    for step in (*reversed(folder.parents), folder):
        if not step.is_dir():
            step.mkdir(0o700, exist_ok=True)


def make_private(folder: Path) -> None:
    """Close a folder that holds only kenroute's own files, and all that is in it, to other users."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink() and (mode := path.stat().st_mode) & 0o077:
            with suppress(PermissionError):  # another user's file, or a disk that has no modes
                path.chmod(mode & 0o700)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuse a second writer. The system drops the lock of a writer that dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".kenroute.lock", mode=PRIVATE)
    try:
        make_folder(folder)
        lock.acquire(timeout=0)
    except Timeout:
        raise KenrouteError(f"another process is writing {folder}; wait for it to end", retryable=True) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another folder") from error
    try:
        yield
    finally:
        lock.release()


def cache_folder() -> Path:
    """Where kenroute keeps what it can make again."""
    folder = os.environ.get("KENROUTE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kenroute"
    return Path(folder).expanduser()


def digest(value: Any) -> str:
    """A short, stable hash of JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextmanager
def draft_of(path: Path, mode: int = PRIVATE) -> Iterator[Path]:
    """An empty file that takes the place of `path`, whole, when the block ends without an error."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    with writing(path):
        make_folder(path.parent)
        try:
            draft.touch(mode, exist_ok=False)
            yield draft
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path, kind: type[KenrouteError] = KenrouteError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror or error}. Free space or choose another") from error


def _check_place(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file must be written; choose another place")
    if path.is_symlink():
        raise InputError(f"{path} is a link, and would be replaced; move it away, or choose another place")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is a file; name a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {folder} is closed to you; choose another place")


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.kenroute")


def _sign(path: Path, by: str, contents: Iterable[Path]) -> None:
    write_text(_receipt(path), "\n".join([by, *map(checksum, contents), ""]))


def _signed(path: Path) -> list[str]:
    return _receipt(path).read_text(errors="replace").split("\n")
