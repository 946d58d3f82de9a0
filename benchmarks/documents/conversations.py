"""Whether a second question is searched with the first exchange or without it, over examples/handbook.

    python -m benchmarks.documents.conversations

The turns are model-labelled, and were written after the rules were fixed.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.reporting import markdown, share
from kenroute.retrievers.index import IndexRetriever
from kenroute.retrievers.store.building import build_index

CLAIMS = "How soon must I submit an expense claim? Within 45 days of the purchase."
HOME = "Can I work from home? Yes, on up to 3 days a week."
ILL = "Who do I tell when I am ill? Your manager."
ROOM = "What is the largest meeting room called? Cumulus."
# The first exchange, the second question, and words of the passage that it needs.
FOLLOW_UPS = [
    (CLAIMS, "What do I attach to it?", "receipt"),
    (CLAIMS, "And when is it paid?", "next salary"),
    (CLAIMS, "Do big ones need approval?", "400 euros"),
    (CLAIMS, "Who approves them?", "finance"),
    (HOME, "Which day can't I?", "Wednesday"),
    (HOME, "What about Wednesday?", "Wednesday"),
    (HOME, "Could I do four?", "3 days"),
    (ILL, "By what time?", "9:30"),
    (ILL, "Do I need a note?", "doctor"),
    (ILL, "And if it lasts a week?", "doctor"),
    (ROOM, "How many does it seat?", "eighteen"),
    (ROOM, "Which floor?", "second floor"),
    (ROOM, "Where is that?", "second floor"),
    (ROOM, "Is it big enough for twenty?", "eighteen"),
]
OTHER_SUBJECTS = [
    (CLAIMS, "How long is a sabbatical?", "8 weeks"),
    (CLAIMS, "And how long must a password be?", "14 characters"),
    (HOME, "What is the meal allowance?", "52 euros"),
    (HOME, "Also, when are salaries paid?", "24th"),
    (ILL, "Is there a budget for courses?", "1,200"),
    (ILL, "Where are the barometers built?", "Tartu"),
    (ROOM, "What about parental leave?", "22 weeks"),
    (ROOM, "How much can a hotel cost?", "160"),
]
UNRELATED = [
    (CLAIMS, "Who discovered penicillin?", ""),
    (CLAIMS, "Is it true that bats are blind?", ""),
    (HOME, "How do magnets work?", ""),
    (HOME, "And how far away is the Moon?", ""),
    (ILL, "Write a limerick about a goat.", ""),
    (ILL, "Why do leaves change their colour?", ""),
    (ROOM, "What is the largest ocean?", ""),
    (ROOM, "Explain recursion.", ""),
    (ROOM, "That's all, thank you.", ""),
    (CLAIMS, "What is the square root of 81?", ""),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    table = []
    with tempfile.TemporaryDirectory() as name:
        build_index([Path(__file__).parents[2] / "examples" / "handbook"], Path(name) / "index")
        retriever = IndexRetriever(Path(name) / "index")
        for kind, turns in (("follow-ups", FOLLOW_UPS), ("other subjects", OTHER_SUBJECTS), ("unrelated", UNRELATED)):
            contexts, questions, needed = zip(*turns, strict=True)
            row = [f"{len(turns)} {kind}"]
            for given in ((), contexts):
                right = [
                    hits.coverage >= 0 and words in hits.passages[0].text if words else hits.coverage < 0
                    for hits, words in zip(retriever.search(questions, 1, contexts=given), needed, strict=True)
                ]
                row.append(share(np.array(right)))
            table.append(row)
    print(markdown(["second question", "right, searched alone", "right, with the conversation"], table))


if __name__ == "__main__":
    main()
