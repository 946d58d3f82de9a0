"""The stored passages: JSON lines with their byte offsets, so that a search parses only its hits."""

import json
import mmap
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from kenroute.records import Passage, as_text


def write_passages(folder: Path, keyed: Iterable[tuple[int, Passage]]) -> np.ndarray:
    """Store passages with the 64-bit hashes of what the embedder reads of them, and return those keys."""
    offsets, keys = array("q", [0]), array("Q")
    with (folder / "passages.jsonl").open("wb") as file:
        for key, passage in keyed:
            row = {name: value for name, value in vars(passage).items() if value and name != "score"}
            offsets.append(offsets[-1] + file.write(as_text(row).encode() + b"\n"))
            keys.append(key)
    np.save(folder / "offsets.npy", np.array(offsets, np.int64))
    np.save(folder / "keys.npy", np.array(keys, np.uint64))
    return np.array(keys, np.uint64)


class StoredPassages:
    """The file is mapped, so it stays readable after a newer index replaces it."""

    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / "offsets.npy")
        with (folder / "passages.jsonl").open("rb") as file:
            self._lines = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        if len(self._lines) != self._offsets[-1]:
            raise ValueError("passages.jsonl has changed")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[Passage]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: int) -> Passage:
        return Passage(**json.loads(self._lines[self._offsets[row] : self._offsets[row + 1]]))
