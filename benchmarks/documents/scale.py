"""Time and memory of indexing and search, and the part that keyword search adds.

    python -m benchmarks.documents.scale MANUALS --passages 100000

Passages are made from the sentences of the documents in MANUALS, each with a reference number of its own. Only the
first --embed of them go through the embedder. The others get one of those vectors plus noise, and their embedding
time is reckoned from the measured rate.
"""

import argparse
import json
import random
import resource
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.support.timing import private_megabytes
from kenroute.models.encoders.embedder import load_embedder
from kenroute.retrievers.documents.readers import find_files, read_sections
from kenroute.retrievers.documents.sentences import sentences
from kenroute.retrievers.index import IndexRetriever
from kenroute.retrievers.store.building import build_index
from kenroute.retrievers.store.keywords import KeywordSearch


def write_corpus(manuals: Path, path: Path, count: int) -> list[str]:
    """Returns the sentences that it is made of."""
    files = find_files([manuals.absolute()], path, [])
    sections = (section for source, file in files for section in read_sections(file, source, []))
    parts = [" ".join(part.split()) for section in sections for part in sentences(section.text)]
    parts, draw = [part for part in parts if 60 < len(part) < 120 and part.isascii()], random.Random(0)
    rows = ({"text": f"REF-{n:06}: {draw.choice(parts).rstrip('.')}; {draw.choice(parts)}"} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manuals", type=Path)
    parser.add_argument("--passages", type=int, default=10_000)
    parser.add_argument("--embed", type=int, default=512)
    given = parser.parse_args()
    embedder, seconds, real, noise = load_embedder(), Counter(), [], np.random.default_rng(0)
    embed = embedder.embed
    embed(["Warm up."])

    def timed(name, work):
        def run(*args):
            start = time.perf_counter()
            result = work(*args)
            seconds[name] += time.perf_counter() - start
            return result

        return run

    def embed_some(texts, kind="passage"):
        if kind == "query":
            return embed(texts, kind)
        if len(real) < given.embed:
            real.extend(timed("embedding", embed)(texts))
            return np.array(real[-len(texts) :])
        vectors = np.array([real[at] for at in noise.integers(len(real), size=len(texts))])
        vectors += 0.04 * noise.standard_normal(vectors.shape, np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    with tempfile.TemporaryDirectory() as name:
        corpus, index = Path(name) / "corpus.jsonl", Path(name) / "index"
        parts = write_corpus(given.manuals, corpus, given.passages)
        with (
            patch.object(embedder, "embed", embed_some),
            patch.object(KeywordSearch, "build", timed("keywords", KeywordSearch.build)),
            patch.object(KeywordSearch, "save", timed("keywords", KeywordSearch.save)),
        ):
            count = timed("indexing", build_index)([corpus], index).passages
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        disk = sum(path.stat().st_size for path in index.rglob("*")) / 1e6
        retriever, before = IndexRetriever(index), private_megabytes()
        timed("opening", retriever.load)()
        opened, times = private_megabytes() - before, []
        for at, part in enumerate(parts[:: len(parts) // 100]):
            start = time.perf_counter()
            retriever.search([part if at % 2 else f"What does REF-{at:06} say?"], 3, read_tokens=512)
            times.append(1000 * (time.perf_counter() - start))

    embedding = seconds["embedding"] * count / len(real)
    rest = seconds["indexing"] - seconds["embedding"] - seconds["keywords"]
    result = {
        "passages": count,
        "embedded": len(real),
        "embedding_seconds_reckoned": round(embedding),
        "reading_and_storing_seconds": round(rest, 1),
        "keyword_seconds": round(seconds["keywords"], 1),
        "keywords_add": f"{seconds['keywords'] / (embedding + rest):.1%}",
        "indexing_peak_megabytes": round(peak),
        "disk_megabytes": round(disk),
        "open_seconds": round(seconds["opening"], 2),
        "open_megabytes": round(opened),
        "search_ms_quartiles": [round(value, 1) for value in statistics.quantiles(times)],
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
