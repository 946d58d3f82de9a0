"""A run on disk: a manifest, a journal that only grows, and the arrays that its entries name."""

import json
import os
import threading
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from kenroute.errors import InputError, KenrouteError
from kenroute.records import Json
from kenroute.storage import PRIVATE, adopt, is_unchanged, make_private, output, replacing
from kenroute.textfiles import reading

FORMAT = "kenroute-run"
VERSION = 3
_OPENING = b'{"kind":'  # of every entry; other text is somebody's own, and is never cut away


class Journal:
    """One writer at a time (the caller holds the lock), and any number of readers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest, self._lines = folder / "run.json", folder / "journal.jsonl"
        self.files = [self._manifest, self._lines]
        self._whole = 0  # bytes, to the end of the last whole line
        self._lock = threading.Lock()
        self._open: tuple[str, dict[str, np.ndarray]] = ("", {})

    def exists(self) -> bool:
        return self._manifest.is_file()

    def read_manifest(self) -> Json:
        if not self.exists():
            raise InputError(f"there is no run at {self.folder}; make one with `kenroute record`")
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version = manifest["version"] if manifest["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self.damaged(f"run.json cannot be read: {error}") from None
        if version not in (1, 2, VERSION):
            raise InputError(
                f"the run {self.folder} has format version {version}, newer than this kenroute reads; upgrade it"
            )
        return manifest

    def write_manifest(self, manifest: Json) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **manifest}, indent=1)
        if self._manifest.is_file() and not is_unchanged(self._manifest, "record"):
            adopt(self._manifest, "record")
        with output(self._manifest, "record") as draft:
            draft.write_text(text + "\n")
        for path in (self._lines, self.folder / "arrays"):  # an earlier kenroute left them open to all
            if path.exists():
                make_private(path)

    def entries(self) -> Iterator[Json]:
        """Every whole line. A last line with no end was cut off by a crash, and the next write replaces it."""
        self._whole = 0
        if not self._lines.exists():
            return
        with reading(self._lines), self._lines.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    if _OPENING.startswith(line[: len(_OPENING)].rstrip(b"\0")):
                        return
                    raise self.damaged(f"line {number} of journal.jsonl is not an entry")
                try:
                    entry = json.loads(line)
                except ValueError:
                    raise self.damaged(f"line {number} of journal.jsonl is not JSON") from None
                self._whole += len(line)
                yield entry

    def append(self, entries: Sequence[Json]) -> None:
        data = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()
        try:
            self._lines.touch(PRIVATE)
            with self._lock, self._lines.open("ab") as file:
                file.truncate(self._whole)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                self._whole += len(data)
        except OSError as error:
            raise KenrouteError(
                f"cannot write {self._lines}: {error.strerror}. Free some space and record again; it resumes"
            ) from error

    def write_arrays(self, arrays: Sequence[np.ndarray]) -> list[str]:
        """Store arrays, before the entries that will name them. Returns their names."""
        stem = uuid.uuid4().hex[:12]
        with replacing(self.folder / "arrays" / f"{stem}.safetensors") as file:
            file.write(save({str(i): np.ascontiguousarray(array, np.float32) for i, array in enumerate(arrays)}))
        return [f"{stem}/{i}" for i in range(len(arrays))]

    def array(self, name: str) -> np.ndarray:
        stem, _, index = name.partition("/")
        try:
            if self._open[0] != stem:
                self._open = (stem, load((self.folder / "arrays" / f"{Path(stem).name}.safetensors").read_bytes()))
            return self._open[1][index]
        except (OSError, SafetensorError, KeyError) as error:
            raise self.damaged(f"arrays/{stem}.safetensors cannot be read: {error}") from None

    def damaged(self, why: str) -> InputError:
        return InputError(f"the run {self.folder} is damaged ({why}); restore it, or record into another folder")
