"""AUROC against model size, from the runs that record.py made: a table and one plot.

python -m benchmarks.gguf.sizes OUT [--plot docs/sizes.png]

Each OUT/FILE.gguf/bench is reported. Its calibrated signals are cross-fitted in five folds.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.support.reporting import figure, markdown, share
from kenroute.evaluation.fitting.quality import raw_scores
from kenroute.evaluation.fitting.selection import fit_profile
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.fitting.heads import predict
from kenroute.signals.signal import Key

PAPER, SHARED = "Internal Confidence, `paper`", "Internal Confidence, `shared`"
BEFORE = (PAPER, SHARED, "`first_token_entropy`", "`confidence`")
AFTER = ("`glu`", "`mean_logprob`", "`answer_confidence`")
BILLIONS = {"360M": 0.36, "1.7B": 1.7, "3B": 3.1}
BITS = {"Q8_0": 8, "Q4_K_M": 4, "Q4_0": 4}


def scores_of(folder: Path, calibrated: bool = False) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The grades of the reporting rows, and each signal on them: higher for right, and NaN where not recorded."""
    table = tabulate(Run.open(folder / "bench" / "run"))
    scores = {f"`{Key.parse(name).name}`": values for (name, _, _), values in raw_scores(table).items()}
    scores[SHARED] = scores["`internal_confidence`"]
    separate = json.loads((folder / "bench" / "paper.json").read_text())
    scores[PAPER] = np.array([separate.get(row.id, np.nan) for row in table.rows])
    folds = table.folds()
    for fold in np.unique(folds) if calibrated else ():
        for key, head in fit_profile(table.take(folds != fold)).profile.chances.items():
            values = scores.setdefault(f"`{key.name}`", np.full(len(table), np.nan))
            values[folds == fold] = predict(head, table.take(folds == fold))
    graded = table.routes["direct"].graded
    return table.routes["direct"].correct[graded], {name: values[graded] for name, values in scores.items()}


def area(correct: np.ndarray, values: np.ndarray | None) -> dict[str, float] | None:
    if values is None or np.isnan(values).all():
        return None
    known = ~np.isnan(values)
    return auroc(values[known], correct[known], np.arange(known.sum()))


def draw(areas: dict[tuple[str, int], dict], path: Path) -> None:
    plot = Figure(figsize=(10, 4.4), layout="constrained")
    panels = plot.subplots(1, 2, sharey=True)
    for axes, names, title in zip(panels, (BEFORE, AFTER), ("Before answering", "After answering"), strict=True):
        for number, name in enumerate(names):
            for bits, style in ((4, "o-"), (8, "s:")):
                cells = [(BILLIONS[size], one[name]) for (size, b), one in areas.items() if b == bits and one[name]]
                if not cells:
                    continue
                x = np.array([size for size, _ in cells]) * 1.025 ** (2 * number + bits // 8 - len(names))
                y, low, high = (np.array([cell[key] for _, cell in cells]) for key in ("value", "low", "high"))
                colour, label = f"C{(*BEFORE, *AFTER).index(name)}", f"{name.replace('`', '')}, {bits} bits"
                fill = colour if bits == 4 else "white"
                axes.errorbar(x, y, [y - low, high - y], fmt=style, c=colour, mfc=fill, elinewidth=0.7, label=label)
        axes.axhline(0.5, color="grey", linewidth=0.8)
        axes.set(title=title, xscale="log", xlabel="Parameters", ylim=(0.3, 0.9))
        axes.set_xticks(list(BILLIONS.values()), list(BILLIONS))
        axes.minorticks_off()
        axes.legend(fontsize=7, loc="lower center", ncols=2, frameon=False)
    panels[0].set_ylabel("AUROC, with its 95% interval")
    plot.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    areas, columns = {}, {}
    for size in BILLIONS:
        for kind, bits in BITS.items():
            for folder in arguments.out.glob(f"*-{size}-*{kind}.gguf"):
                correct, scores = scores_of(folder, calibrated=True)
                areas[size, bits] = {name: area(correct, scores.get(name)) for name in (*BEFORE, *AFTER)}
                cells = [figure(found) if found else "" for found in areas[size, bits].values()]
                columns[f"{size}, {bits} bits"] = [
                    len(correct),
                    int(np.isfinite(scores[PAPER]).sum()),
                    share(correct),
                    *cells,
                ]
    names = ["Rows", "Rows in the `paper` layout", "Right", *BEFORE, *AFTER]
    print(markdown(["", *columns], zip(names, *columns.values(), strict=True)))
    if arguments.plot:
        draw(areas, arguments.plot)


if __name__ == "__main__":
    main()
