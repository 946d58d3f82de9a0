"""A vector for each passage, embedding only those that neither the index nor a killed run has."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kenroute.models.encoders.embedder import Embedder
from kenroute.retrievers.documents.chunking import embedded_text
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.storage import PRIVATE
from kenroute.telling import OnProgress

_BLOCK = 512  # passages sorted by length and embedded together
Vectors = dict[int, np.ndarray]  # by their passages' keys


class Embedding:
    """New vectors are appended to `journal` with their keys, as they are made."""

    def __init__(self, model: Embedder, keys: list[int], earlier: Vectors, journal: Path) -> None:
        self._model, self._keys, self._journal = model, keys, journal
        self._record = np.dtype([("key", "<u8"), ("vector", "<f4", model.dimension)])
        journal.touch(PRIVATE)
        kept = np.fromfile(journal, self._record)
        os.truncate(journal, kept.nbytes)  # a last record may be cut
        self._known = dict(kept.tolist()) | earlier
        self.missing = sum(key not in self._known for key in keys)

    def blocks(self, passages: StoredPassages, on_progress: OnProgress) -> Iterator[np.ndarray]:
        done = 0
        for at in range(0, len(self._keys), _BLOCK):
            keys = self._keys[at : at + _BLOCK]
            block = np.array([(key, self._known.get(key, 0)) for key in keys], self._record)
            if new := [row for row, key in enumerate(keys) if key not in self._known]:
                texts = [embedded_text(passages[at + row], self._model) for row in new]
                block["vector"][new] = self._model.embed(texts)
                with self._journal.open("ab") as file:
                    file.write(block[new].tobytes())
                done += len(new)
                on_progress(done, self.missing)
            yield block["vector"]
