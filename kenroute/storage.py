"""Writing artefacts so that a crash or a second writer never damages them."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kenroute.errors import InputError, KenrouteError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, whole, when the block ends without an error."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise KenrouteError(f"cannot write {path}: {error.strerror or error}. Free space or choose another") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuse a second writer. The system drops the lock of a writer that dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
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
