"""The ready `gguf` policy beside each of its models alone, replayed on the runs that record.py made.

python -m benchmarks.gguf.ready OUT/SMALL.gguf OUT/LARGE.gguf
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.support.reporting import figure, markdown, resampled, share
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.policies.conditions import Condition
from kenroute.policies.loading import load_policy


def holds(condition: Condition, table: Table) -> np.ndarray:
    values = {key.name: column.values[:, 0] for key, column in table.signals.items()}
    passes = np.ones(len(table), bool)
    for name, bound in condition.bounds.items():
        passes &= [bound.complaint(name, value) is None for value in values[name]]
    if condition.any:
        passes &= np.any([holds(alternative, table) for alternative in condition.any], axis=0)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs=2)
    tables = [tabulate(Run.open(folder / "bench" / "run")) for folder in parser.parse_args().folders]
    assert [row.id for row in tables[0].rows] == [row.id for row in tables[1].rows], "the runs have different rows"
    small, large = (table.routes["direct"] for table in tables)
    rows = np.arange(len(tables[0]))

    policy, gate = load_policy("gguf"), tables[0]
    waiting, right, cost = np.ones(len(rows), bool), np.zeros(len(rows), bool), small.work["prompt"].copy()
    for route, table in zip(policy.routes, tables, strict=True):
        alone = table.routes["direct"]
        tried = waiting & holds(route.when, gate)
        served = tried & holds(route.verify, table)
        cost += tried * (alone.work["answer:direct"] if table is gate else alone.cost)  # the gate has read its prompt
        right |= served & alone.correct
        waiting &= ~served
        print(f"{route.name} serves {share(served)}, and is right on {share(alone.correct[served])} of those")

    def line(name: str, answered: np.ndarray, right: np.ndarray, cost: np.ndarray) -> list[str]:
        relative = resampled(lambda weights: weights @ cost / (weights @ large.cost), rows)
        return [name, share(right), share(answered & ~right), share(right[answered]), figure(relative)]

    checked = holds(policy.routes[-1].verify, tables[-1])
    lines = [
        line("small", small.graded, small.correct, small.cost),
        line("large", large.graded, large.correct, large.cost),
        line("large, verified", checked, checked & large.correct, large.cost),
        line("gguf", ~waiting, right, cost),
    ]
    print(markdown(["", "Right", "Wrong", "Right, of answers", "Cost"], lines))


if __name__ == "__main__":
    main()
