"""Recall and speed of the approximate index beside exact search, on clustered synthetic vectors.

    python -m benchmarks.speed.search [--passages 1000000]

The vectors go through the code that `kenroute index` and the retriever use. A million take 1.6 GB of temporary disk.
"""

import argparse
import json
import platform
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import faiss
import numpy as np

from benchmarks.support.timing import private_megabytes
from kenroute.records import Passage
from kenroute.retrievers.store.passages import StoredPassages, write_passages
from kenroute.retrievers.store.vectors import VectorSearch, write_vectors

DIMENSION, K, BLOCK = 384, 10, 20_000


def clustered(count: int, spread: float, random: np.random.Generator):
    """A sampler of unit vectors: 200 passages a topic, 20 topics a subject."""
    subjects = random.standard_normal((max(1, count // 4000), DIMENSION), np.float32)
    topics = random.standard_normal((count // 200, DIMENSION), np.float32)
    topics += subjects[random.integers(len(subjects), size=len(topics))]

    def draw(rows: int) -> np.ndarray:
        vectors = topics[random.integers(len(topics), size=rows)]
        vectors += np.float32(spread) * random.standard_normal((rows, DIMENSION), np.float32)
        faiss.normalize_L2(vectors)
        return vectors

    return draw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--passages", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=500)
    parser.add_argument("--spread", type=float, default=2.0, help="two of a topic have a cosine of 2 / (2 + spread^2)")
    parser.add_argument("--timed", type=int, default=30, help="queries timed one at a time on both indexes, in turn")
    options = parser.parse_args()
    count = options.passages
    if count < 1000:
        parser.error("give at least 1,000 passages")
    draw = clustered(count, options.spread, np.random.default_rng(0))
    queries = draw(options.queries)  # none of them is in the index

    # In service, a small index is searched exactly.
    with tempfile.TemporaryDirectory() as name, patch("kenroute.retrievers.store.vectors.APPROXIMATE_FROM", 0):
        folder, start = Path(name), time.perf_counter()
        write_passages(folder, ((row, Passage(f"Passage {row}.", "synthetic")) for row in range(count)))
        probes = write_vectors(
            folder, (draw(min(BLOCK, count - at)) for at in range(0, count, BLOCK)), count, DIMENSION
        )
        build_seconds = time.perf_counter() - start

        before, start = private_megabytes(), time.perf_counter()
        passages, approximate = StoredPassages(folder), VectorSearch(folder, probes)
        open_seconds, megabytes = time.perf_counter() - start, private_megabytes() - before
        exact = VectorSearch(folder, 0)

        pairs = zip(approximate.search(queries, K), exact.search(queries, K), strict=True)
        recalls = np.array([len(found.keys() & truth.keys()) / K for found, truth in pairs])
        seconds: dict[str, list[float]] = {"exact": [], "approximate": []}
        for query in queries[: options.timed]:
            for label, index in (("exact", exact), ("approximate", approximate)):
                start = time.perf_counter()
                texts = [passages[row].text for row in index.search(query[None], K)[0]]
                seconds[label].append(time.perf_counter() - start)
                assert len(texts) == K

    resampled = np.random.default_rng(1).choice(recalls, (2000, len(recalls))).mean(1)
    exact_ms, approximate_ms = (1000 * statistics.median(times) for times in seconds.values())
    result = {
        "machine": f"{platform.machine()}, {faiss.omp_get_max_threads()} thread(s), faiss {faiss.__version__}",
        "passages": count,
        "spread": options.spread,
        "cells_visited": probes,
        "recall_at_10": round(float(recalls.mean()), 4),
        "recall_95_interval": np.quantile(resampled, [0.025, 0.975]).round(4).tolist(),
        "exact_median_ms": round(exact_ms, 2),
        "approximate_median_ms": round(approximate_ms, 2),
        "speed_ratio": round(exact_ms / approximate_ms, 1),
        "build_seconds": round(build_seconds, 1),
        "open_seconds": round(open_seconds, 2),
        "open_megabytes": round(megabytes),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
