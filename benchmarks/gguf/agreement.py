"""How closely GGUF files follow the torch engine, from the runs that record.py made.

python -m benchmarks.gguf.agreement OUT/MODEL OUT/FILE.gguf... [--rows 200]

Each back end writes its own answers, so a changed answer counts against GLU's correlation.
"""

import argparse
from pathlib import Path

from benchmarks.gguf.sizes import SHARED, area, scores_of
from benchmarks.support.reporting import correlation, figure, markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", help="the torch engine's first")
    parser.add_argument("--rows", type=int, default=200)
    arguments = parser.parse_args()
    found = {folder.name: scores_of(folder) for folder in arguments.folders}
    _, reference = found[arguments.folders[0].name]
    rows, table = slice(arguments.rows), []
    for name, (correct, scores) in found.items():
        assert len(correct) >= arguments.rows, f"{name} has only {len(correct)} rows"
        table.append([name])
        for signal in (SHARED, "`glu`"):
            values = scores[signal][rows]
            table[-1] += [correlation(values, reference[signal][rows], ".4f"), figure(area(correct[rows], values))]
    print(markdown(["", "Internal Confidence: Spearman", "AUROC", "GLU: Spearman", "AUROC"], table))


if __name__ == "__main__":
    main()
