"""The quantiles behind the ready policies' thresholds, and how well each of their signals tells right from wrong.

kenroute record QUESTIONS.jsonl --policy four-actions --docs CORPUS.jsonl --out ready.run
python -m benchmarks.routing.thresholds ready.run --covered sciq
"""

import argparse

import numpy as np

from benchmarks.support.reporting import figure, markdown
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.evaluation.runs.run import Run

LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.95)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--covered", required=True, help="the `set` of the questions that the corpus covers")
    arguments = parser.parse_args()
    run = Run.open(arguments.run)
    covered = [row for row in run.rows if row.set == arguments.covered]
    others = [row for row in run.rows if row.set != arguments.covered]
    lines = []
    for route in run.policy.routes:
        groups = {"covered": covered, "other": others} if route.retriever else {"": run.rows}
        for name in route.when.names() + route.verify.names():
            for label, rows in groups.items():
                values = np.array([run.reading(row, run.policy.key(name, route)).value for row in rows])
                right = np.array([run.grade(row, route.name) for row in rows])
                area = auroc(values, right, np.arange(len(rows)))
                cells = [f"`{name}`", route.name, f"{len(rows)} {label}".strip()]
                cells += [f"{value:.3f}" for value in np.quantile(values, LEVELS)]
                lines.append([*cells, figure(area)])
    print(markdown(["Signal", "Route", "Rows", *(f"{level:.0%}" for level in LEVELS), "AUROC (95%)"], lines))
