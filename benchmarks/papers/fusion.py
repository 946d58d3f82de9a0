"""What each signal that needs further model calls adds to a calibrated one, on left-out rows of a fitting run.

kenroute record QUESTIONS.jsonl --policy POLICY --out fit.run --signal p_true --signal proxy_glu
python -m benchmarks.papers.fusion fit.run
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.support.reporting import difference, markdown, mean
from kenroute.evaluation.fitting.selection import PRICE, fit_profile
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.fitting.heads import Fitter
from kenroute.signals.registry import raw_signal
from kenroute.signals.signal import Key


def fusion_study(table: Table) -> str:
    header = ["Added signal", "To", "Rows", "Change in AUROC", "Log-loss saved", "It must save", "Earns it"]
    return (
        "Each signal is added alone to a calibrated one, on the fitting rows, with each question left out in turn.\n"
        f"`calibrate` keeps a signal that costs a tenth of the most expensive route if it saves {PRICE / 10:g} of "
        "log-loss.\n\n" + markdown(header, _additions(table))
    )


def _additions(table: Table) -> Iterator[list[str]]:
    expensive = [key for key in table.signals if raw_signal(key.name).needs.source == "extra"]
    cheap = replace(table, signals={key: found for key, found in table.signals.items() if key not in expensive})
    profile = fit_profile(cheap).profile
    for key in (key for key in expensive if not raw_signal(key.name).vector):
        head = Key("answer_confidence", key.scope) if key.scope else Key("confidence")
        if head not in profile.heads:
            continue
        route, inputs = profile.targets[head], profile.heads[head].inputs
        some = table.take(table.routes[route].graded & table.signals[key].present)
        fitter, correct = Fitter(some, np.ones(len(some), bool)), some.routes[route].correct
        without, fused = fitter.linear(route, inputs), fitter.linear(route, [*inputs, key])
        gains = without.losses - fused.losses
        saved = mean(gains, some.groups, "+.3f")
        work = some.signals[key].work
        price = (
            PRICE * sum(work[unit].mean() for unit in work if unit not in some.routes[route].work) / table.cost_scale
        )
        change = difference(roc_auc_score, correct, fused.left_out, without.left_out, some.groups)
        earns = "yes" if gains.mean() > price else "no"
        yield [f"`{key.name}`", f"`{head}`", f"{len(some):,}", change, saved, f"{price:.3f}", earns]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    print(fusion_study(tabulate(Run.open(parser.parse_args().run))))
