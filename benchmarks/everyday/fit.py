"""Fits the default policy's profile, as `--local` does but with public rows too, and shows what each input adds.

python -m benchmarks.everyday.fit DATA_FOLDER WORK_FOLDER

DATA_FOLDER holds fit.jsonl, nq.jsonl and evergreen.jsonl.gz. Put the thresholds that it prints into default.yaml.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.everyday import public
from benchmarks.support.reporting import figure, share
from kenroute.default.calibrating import ANSWER_CONFIDENCE, fit, observe, tabled
from kenroute.default.observing import AFTER, BEFORE, ROUTE
from kenroute.default.requests import built_in
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.fitting.heads import MAP, Fitter, predict
from kenroute.measures.workbench import Workbench
from kenroute.policies.loading import load_policy
from kenroute.signals.registry import KINDS
from kenroute.signals.signal import Key


def show_inputs(table, is_trivia):
    grades = table.routes[ROUTE]
    fitter, glu = Fitter(replace(table, routes={ROUTE: grades}), grades.graded), Key("glu", ROUTE)

    def fused(inputs, *dropped):
        return fitter.linear(ROUTE, [key for key in inputs if key not in dropped]).left_out

    scores = {
        "Internal Confidence, at the fitted centre": predict(fitter.centre_head(ROUTE), table),
        "confidence": fused(BEFORE),
        "  without Internal Confidence": fused(BEFORE, MAP),
        "  without its question too": fused(BEFORE, MAP, Key("assessment_state")),
        "GLU": table.signals[glu].values[:, 0],
        "answer_confidence": fused(AFTER),
        "  without GLU": fused(AFTER, glu),
    }
    for name, values in scores.items():
        print(f"{name}: {figure(auroc(values[is_trivia], grades.correct[is_trivia], table.groups[is_trivia]), '.3f')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    sets = {
        "TriviaQA": public.trivia(given.data),
        "built in": built_in(),
        "evergreen": public.evergreen(given.data),
        "Natural Questions": public.natural_questions(given.data),
    }
    requests, names = [one for own in sets.values() for one in own], np.repeat(list(sets), [*map(len, sets.values())])
    bench = Workbench(load_policy("default", needs_profile=False))
    table = tabled(bench, requests, observe(bench, requests, given.work, print))
    profile, thresholds, fitted = fit(bench, table)
    profile.save(bench.policy.gate.profile)

    print(thresholds, "\nAUROC on TriviaQA's rows, each left out:")
    show_inputs(table, names == "TriviaQA")
    grades, verified = table.routes[ROUTE], fitted[ANSWER_CONFIDENCE].left_out >= (thresholds.verified or np.inf)
    for name in sets:
        if (rows := grades.graded & (names == name)).any():
            print(f"{name}: verified {share(verified[rows])}, of which right {share(grades.correct[rows & verified])}")
    for kind in KINDS:
        labels, taken = table.routes[kind.name], fitted[kind].left_out >= 0.5
        others = labels.graded & ~labels.correct
        print(f"{kind}: finds {share(taken[labels.correct])}, and takes {share(taken[others])} of the others")


if __name__ == "__main__":
    main()
