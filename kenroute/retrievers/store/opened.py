"""One version of an index, ready to be searched."""

from pathlib import Path

from kenroute.errors import InputError
from kenroute.models.encoders.embedder import load_embedder
from kenroute.retrievers import coverage
from kenroute.retrievers.manifest import IndexInfo
from kenroute.retrievers.store.keywords import KeywordSearch
from kenroute.retrievers.store.passages import StoredPassages
from kenroute.retrievers.store.vectors import VectorSearch


class OpenIndex:
    def __init__(self, path: Path, info: IndexInfo) -> None:
        folder = path / info.data
        self.passages, self.vectors = StoredPassages(folder), VectorSearch(folder, info.probes)
        # Version 1 stored no keywords. They are made in memory, since the index may be read-only.
        self.keywords = KeywordSearch.build(self.passages) if info.version == 1 else KeywordSearch.open(folder)
        counts = {info.passages, len(self.passages), self.keywords.count}
        if len(counts) > 1 or self.vectors.shape != (info.passages, info.dimension):
            raise ValueError("its arrays differ in size")
        self.embedder = load_embedder(info.embedder, info.revision, info.query_prefix, info.passage_prefix)
        if self.embedder.dimension != info.dimension:
            raise InputError(f"{info.embedder} has changed since {path} was built; index again")
        self.embedder.load()
        self.overlaps = info.overlap_tokens > 0  # whether a passage repeats the end of the one before it
        # The best cosine that an unrelated question typically gets, and the one from which a question is covered.
        self.unrelated = info.unrelated_cosine or coverage.unrelated_cosine(self.embedder, self.vectors)
        self.threshold = coverage.threshold(self.unrelated)
