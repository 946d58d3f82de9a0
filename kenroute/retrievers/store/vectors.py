"""Nearest neighbours by cosine with FAISS: exact for a small index, an inverted file for a large one.

Only plain arrays are stored. The FAISS index is put together on opening, so no native file parser is trusted.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kenroute.models.loading import compute

# On macOS the wheels of FAISS and torch each bring their own OpenMP, and a process that loads both can abort.
USE_FAISS = sys.platform != "darwin"
APPROXIMATE_FROM = 100_000  # passages
_BLOCK = 16_384  # rows
_TRIALS = 400  # passages tried as queries when choosing how many cells to visit
_TARGET_RECALL = 0.99  # above the 0.95 that is wanted, since real queries lie further from the passages


def write_vectors(folder: Path, blocks: Iterable[np.ndarray], count: int, dimension: int) -> int:
    """Store unit vectors, and return how many cells a search must visit: 0 for exact search."""
    # Plain writes, because a full disk under a memory map kills the process.
    with (folder / "vectors.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (count, dimension)}
        )
        for block in blocks:
            file.write(block.astype("<f4").tobytes())
    return _write_cells(folder) if USE_FAISS and count >= APPROXIMATE_FROM else 0


class VectorSearch:
    """The vectors of one data folder. Searching changes nothing, so threads may share it."""

    def __init__(self, folder: Path, probes: int = 0) -> None:
        self.vectors = _mapped(folder)
        self.shape = self.vectors.shape
        self._cells = _inverted_file(folder, probes) if USE_FAISS and probes else None

    def cosines(self, rows: list[int] | np.ndarray, queries: np.ndarray) -> np.ndarray:
        """Each row's best cosine with any of the queries."""
        vectors = self.vectors[rows]
        return np.clip(np.max([(vectors * query).sum(1) for query in queries], axis=0), -1, 1)

    def search(self, queries: np.ndarray, k: int) -> list[dict[int, float]]:
        """For each query, up to `k` row numbers with their cosines, best first."""
        wanted = min(k * 2 + 20 if self._cells else k, len(self.vectors))
        if not wanted:
            return [{} for _ in queries]
        results = []
        for query, rows in zip(queries, compute.run(partial(self._nearest, queries, wanted)), strict=True):
            rows = np.sort(rows[rows >= 0])  # FAISS pads with -1; sorting makes ties fall the same way each time
            cosines = self.cosines(rows, query[None])  # exact, unlike 8-bit scores
            results.append({int(rows[i]): float(cosines[i]) for i in np.argsort(-cosines, kind="stable")[:k]})
        return results

    def _nearest(self, queries: np.ndarray, k: int) -> Any:
        if not USE_FAISS:
            return [np.argpartition(-(self.vectors @ query), k - 1)[:k] for query in queries]
        if self._cells:
            return self._cells.search(queries, k)[1]
        import faiss

        return faiss.knn(queries, self.vectors, k, faiss.METRIC_INNER_PRODUCT)[1]


def _mapped(folder: Path) -> Any:
    return np.load(folder / "vectors.npy", mmap_mode="r")


def _blocks(folder: Path) -> Iterator[np.ndarray]:
    """The stored vectors. Each block has its own map, so that the whole file is never resident."""
    for at in range(0, len(_mapped(folder)), _BLOCK):
        yield np.array(_mapped(folder)[at : at + _BLOCK], np.float32)


def _sample(folder: Path, rows: np.ndarray) -> np.ndarray:
    blocks = enumerate(_blocks(folder))
    return np.concatenate([block[rows[rows // _BLOCK == number] % _BLOCK] for number, block in blocks])


def _write_cells(folder: Path) -> int:
    import faiss

    count, dimension = _mapped(folder).shape
    cell_count, random = math.isqrt(count), np.random.default_rng(0)
    chosen = random.choice(count, min(count, 48 * cell_count + _TRIALS), replace=False)
    trial_rows, training = np.sort(chosen[:_TRIALS]), _sample(folder, chosen[_TRIALS:])
    means = faiss.Kmeans(dimension, cell_count, niter=8, spherical=True, seed=1, min_points_per_centroid=1)
    means.train(training)
    centroids, trials = np.asarray(means.centroids), _sample(folder, trial_rows)
    cells, nearest = [], faiss.ResultHeap(len(trials), 11, keep_max=True)
    low, high = training.min(0), training.max(0)
    for number, block in enumerate(_blocks(folder)):
        cells.append((block @ centroids.T).argmax(1).astype(np.int32))
        cosines, rows = faiss.knn(trials, block, 11, faiss.METRIC_INNER_PRODUCT)
        nearest.add_result(cosines, rows + number * _BLOCK)
        low, high = np.minimum(low, block.min(0)), np.maximum(high, block.max(0))
    nearest.finalize()
    cell_of = np.concatenate(cells)
    np.save(folder / "centroids.npy", centroids)
    np.save(folder / "cells.npy", cell_of)
    np.save(folder / "ranges.npy", np.stack([low, high]))
    # A neighbour is found if its cell is among those visited, so the ranks of the neighbours' cells give the recall.
    ranks = np.argsort(np.argsort(-trials @ centroids.T, axis=1), axis=1)
    needed = np.take_along_axis(ranks, cell_of[nearest.I], axis=1)[trial_rows[:, None] != nearest.I]
    return min(cell_count, max(16, int(np.quantile(needed, _TARGET_RECALL)) + 1))


def _inverted_file(folder: Path, probes: int) -> Any:
    """One byte a dimension in memory; the stored float32 vectors then rank the few candidates."""
    import faiss

    centroids, cells = np.load(folder / "centroids.npy"), np.load(folder / "cells.npy").astype(np.int64)
    count, dimension = _mapped(folder).shape
    ranges = np.load(folder / "ranges.npy")
    # The arrays go to native code that checks nothing.
    if cells.shape != (count,) or centroids.shape[1:] != (dimension,) or ranges.shape != (2, dimension):
        raise ValueError("its arrays differ in size")
    if cells.min() < 0 or cells.max() >= len(centroids):
        raise ValueError("a passage lies in no cell")
    coarse = faiss.IndexFlatIP(dimension)
    coarse.add(centroids)
    bits, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexIVFScalarQuantizer(coarse, dimension, len(centroids), bits, metric, False)
    index.train(ranges)
    for number, block in enumerate(_blocks(folder)):
        index.add_core(len(block), faiss.swig_ptr(block), None, faiss.swig_ptr(cells[number * _BLOCK :]))
    index.nprobe = probes
    return index
