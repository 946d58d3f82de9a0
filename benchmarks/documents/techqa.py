"""How often what is read holds the answer, on TechQA, and how well `coverage` tells what the documents answer.

    kenroute index techqa_corpus.jsonl --out techqa.index
    python -m benchmarks.documents.techqa techqa.jsonl techqa.index

The settings of search were chosen on the even rows, so the odd rows are the ones to quote.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.support.reporting import figure, markdown, read_jsonl, share
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.retrievers.index import IndexRetriever


def triples(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(words, words[1:], words[2:], strict=False)) or {tuple(words)}


def holds(passages, answer: str) -> bool:
    wanted = triples(answer)
    return 2 * len(wanted & {triple for passage in passages for triple in triples(passage.text)}) >= len(wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("index", type=Path)
    given = parser.parse_args()
    rows, retriever = read_jsonl(given.questions), IndexRetriever(given.index)
    questions = [row["question"] for row in rows]
    usable, odd = np.array([bool(row.get("answer_in_text")) for row in rows]), np.arange(len(rows)) % 2 == 1
    table = []
    for read_tokens in (None, 512, 1024):
        found = retriever.search(questions, 3, read_tokens=read_tokens)
        pairs = list(zip(rows, found, strict=True))
        held = np.array([any(holds(hits.passages, answer) for answer in row["answers"]) for row, hits in pairs])
        words = [sum(len(passage.text.split()) for passage in hits.passages) for hits in found]
        shares = (share(held[usable & part]) for part in (odd, ~odd, True))
        table.append([read_tokens or "none", *shares, f"{np.mean(words):.0f}, {max(words)}"])
    header = [f"odd rows ({(usable & odd).sum()})", f"even rows ({(usable & ~odd).sum()})", "all"]
    print(markdown(["read_tokens", *header, "words read: mean, most"], table))
    answerable, coverage = np.array([bool(row["relevant"]) for row in rows]), np.array([h.coverage for h in found])
    first = np.array([hits.passages[0].id in row["relevant"] for row, hits in pairs])
    print("The right document comes first:", share(first[answerable]))
    print("Covered, of the answerable:", share(coverage[answerable] >= 0))
    print("Covered, of the others:", share(coverage[~answerable] >= 0))
    print("AUROC of coverage:", figure(auroc(coverage, answerable, np.arange(len(rows)))))


if __name__ == "__main__":
    main()
