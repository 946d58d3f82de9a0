"""Whether a record that a question names by its number is found, among records that are otherwise alike.

python -m benchmarks.documents.records
"""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.reporting import markdown, share, write_jsonl
from kenroute.models.encoders.embedder import load_embedder
from kenroute.retrievers.index import IndexRetriever
from kenroute.retrievers.store.building import build_index

TOWNS = ["Lyon", "Porto", "Graz", "Turku", "Cork", "Basel", "Split"]
# How many, how one is numbered, a record and its question.
KINDS = {
    "invoices": (
        40,
        "INV-2024-{:04}",
        "Invoice {} was issued to the {} office for {} euros.",
        "How much was invoice {}?",
    ),
    "work orders": (200, "{:05}", "Work order {} at {} took {} minutes.", "How long did work order {} take?"),
    "versions": (40, "3.1.{}", "Release {} was built in {} and passed {} tests.", "Where was {} built?"),
}


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    draw, embedder, table = random.Random(0), load_embedder(), []
    for kind, (count, form, record, question) in KINDS.items():
        numbers = [form.format(101 + at) for at in range(count + 20)]  # the last 20 are in no record
        texts = [record.format(number, draw.choice(TOWNS), draw.randrange(100, 1000)) for number in numbers[:count]]
        questions = [question.format(number) for number in numbers]
        with tempfile.TemporaryDirectory() as name:
            path = Path(name) / "records.jsonl"
            write_jsonl(path, ({"text": text} for text in texts))
            build_index([path], Path(name) / "index")
            found = IndexRetriever(Path(name) / "index").search(questions, 3)
        ours = np.array([text in [p.text for p in hits.passages] for text, hits in zip(texts, found, strict=False)])
        nearest = np.argsort(-embedder.embed(questions[:count], "query") @ embedder.embed(texts).T)[:, :3]
        by_vectors = (nearest == np.arange(count)[:, None]).any(1)
        covered = np.array([hits.coverage >= 0 for hits in found])
        table.append(
            [f"{count} {kind}", share(by_vectors), share(ours), share(covered[:count]), share(covered[count:])]
        )
    header = ["records", "top 3, vectors alone", "top 3", "covered", "covered, of 20 absent numbers"]
    print(markdown(header, table))


if __name__ == "__main__":
    main()
