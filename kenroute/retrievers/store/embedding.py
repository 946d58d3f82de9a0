"""A vector for each passage, embedding only those that neither the index nor a killed run has."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kenroute.models.encoders.embedder import Embedder
from kenroute.retrievers.documents.chunking import embedded_text
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.storage import PRIVATE

_BLOCK = 512  # passages sorted by length and embedded together
Progress = Callable[[int, int], None]


class Embedding:
    """New vectors are appended to `journal` with their keys, as they are made."""

    def __init__(
        self, model: Embedder, keys: np.ndarray, earlier: tuple[np.ndarray, np.ndarray] | None, journal: Path
    ) -> None:
        self._model, self._keys, self._journal = model, keys, journal
        self._record = np.dtype([("key", "<u8"), ("vector", "<f4", model.dimension)])
        journal.touch(PRIVATE)
        kept = np.fromfile(journal, self._record)  # without a last record that was cut
        self._end = kept.nbytes
        stores = [(kept["key"], kept["vector"]), *([earlier] if earlier else [])]
        self._known = [(_rows_in(old_keys, keys), vectors) for old_keys, vectors in stores]
        self._new = np.all([rows < 0 for rows, _ in self._known], axis=0)
        self.missing = int(self._new.sum())

    def blocks(self, passages: StoredPassages, on_progress: Progress | None) -> Iterator[np.ndarray]:
        done = 0
        for at in range(0, len(self._keys), _BLOCK):
            span = slice(at, at + _BLOCK)
            block = np.empty(len(self._keys[span]), self._record)
            block["key"] = self._keys[span]
            for rows, vectors in self._known:
                found = rows[span] >= 0
                block["vector"][found] = vectors[rows[span][found]]
            if len(new := np.flatnonzero(self._new[span])):
                texts = [embedded_text(passages[at + int(row)], self._model) for row in new]
                block["vector"][new] = self._model.embed(texts)
                with self._journal.open("r+b") as file:
                    file.seek(self._end)
                    self._end += file.write(block[new].tobytes())
                done += len(new)
                if on_progress:
                    on_progress(done, self.missing)
            yield np.ascontiguousarray(block["vector"])


def _rows_in(old_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key stands among the old ones, or -1."""
    if not len(old_keys):
        return np.full(len(keys), -1)
    order = np.argsort(old_keys)
    rows = order[np.minimum(np.searchsorted(old_keys, keys, sorter=order), len(order) - 1)]
    return np.where(old_keys[rows] == keys, rows, -1)
