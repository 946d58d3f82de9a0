"""The page that leaderboard.py writes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from benchmarks.papers.fusion import fusion_study
from benchmarks.papers.leaderboard_studies import DIRECT, area, column, glu_study, kl_study, sampling_study
from benchmarks.support.reporting import figure, markdown, share
from kenroute.evaluation.fitting.quality import raw_scores
from kenroute.evaluation.fitting.selection import fit_profile
from kenroute.evaluation.fitting.statistics import prr
from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import predict
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Key

PAPERS = {
    "internal_confidence": "0.72 / 0.63, 14B [1]",
    "p_yes": "0.68 / 0.60, 14B [1]",
    "p_yes_mean": "0.67 / 0.60, 14B [1]",
    "query_max_surprisal": "0.56 / 0.51, 3.8B [1]",
    "query_surprisal": "0.59 / 0.51, 3.8B [1]",
    "glu": "0.68, 7-12B [2]",
    "glu_additive": "0.62, 7-12B [2]",
    "mean_logprob": "0.66, 7-12B [2]",
    "p_true": "0.65, 7-12B [2]",
    "rauq": "0.65, 7-12B [2]",
    "logtoku": "0.57, 7-12B [2]",
    "kl_signature": "AUPRC only, 7-14B: see below",
    "bte": "none for right answers",
    "query_bte": "none for right answers",
    "semantic_entropy, steered": "0.84, 8B [3]",
    "semantic_entropy, plain": "0.79, 8B [3]",
    "mutual_information, steered": "0.53 to 0.69, 7-13B [3]",
}
OPENING = """# Leaderboard

How well each signal tells a model's right answers from its wrong ones, on {rows:,} questions ({sets}), graded by
`{grader}`. Calibrated signals, probes and unknown signs were fitted on {fitted:,} other questions.
[Signals](../signals.md) and [methods](methods.md) define the signals, and [studies](studies.md) says what follows. One
command writes this page from the two runs of [results](../results.md), in about an hour and a half on two CPU cores:

```
python -m benchmarks.papers.leaderboard fit.run test.run --work leaderboard.work{options}
```

`--tuning` is optional, and names the file for cut text from [the NLI study](studies.md#tuning-the-nli-model).
Intervals are 95%. Expensive signals were recorded on the first rows only, so compare each with GLU on the same rows.
Added cost is a signal's arithmetic when it is used alone, as a share of the cost of the route's answer.
"""
SOURCES = """
A blank in the last column is a signal of our own, or one whose figure the papers do not give.

1. Internal Confidence (arXiv 2506.09669), from the authors' repository: TriviaQA / SciQ.
2. GLU (arXiv 2606.09875): the mean over 3 models and 6 data sets. On TriviaQA alone, GLU has 0.82 to 0.83.
3. Diversity-steered sampling (arXiv 2510.21310). Entropy: TriviaQA, 16 samples. Information: the range of its tables.
"""


@dataclass(frozen=True)
class Entry:
    name: str
    route: str
    scores: np.ndarray  # higher is better; NaN where absent
    table: Table
    inputs: tuple[Key, ...]


def entries(tables: Mapping[str, Table]) -> Iterable[Entry]:
    fit, test = tables["fit"], tables["test"]
    signs = tables.get("fusion", fit)
    for (text, route, _), scores in raw_scores(test, signs).items():
        key = Key.parse(text)
        name = key.name
        if not REGISTRY[name].direction:
            raw = np.where(test.signals[key].present, test.signals[key].values[:, 0], np.nan)
            side = "higher" if np.array_equal(raw, scores, equal_nan=True) else "lower"
            basis = f"fitted on {signs.signals[key].present.sum():,} rows" if key in signs.signals else "not fitted"
            name += f", {side} is better ({basis})"
        yield Entry(name, route, scores, test, (key,))
    profile = fit_profile(fit, trees="fit").profile
    for key, head in profile.chances.items():
        if head.inputs and key != Key("route_confidence", DIRECT):
            yield Entry(f"{key.name}, calibrated", profile.targets[key], predict(head, test), test, head.inputs)
    for how, key in product(("steered", "plain"), (Key("semantic_entropy", DIRECT), Key("mutual_information", DIRECT))):
        if how in tables and key in tables[how].signals:
            yield Entry(f"{key.name}, {how}", DIRECT, -column(tables[how], key.name), tables[how], (key,))


def ranking(found: Iterable[Entry], route: str) -> str:
    lines = []
    for entry in (entry for entry in found if entry.route == route):
        table, answer = entry.table, entry.table.routes[route]
        at = ~np.isnan(entry.scores) & answer.graded
        if (own := area(table, entry.scores, route)) is None or not np.ptp(entry.scores[at]):
            continue
        units = {unit: cost for key in entry.inputs for unit, cost in table.signals[key].work.items()}
        added = sum(cost[at].mean() for unit, cost in units.items() if unit not in answer.work) / answer.cost[at].mean()
        glu = area(table, np.where(at, column(table, "glu", route), np.nan), route)
        name, comma, remark = entry.name.partition(",")
        cells = [f"`{name}`{comma}{remark}", REGISTRY[name].stage, f"{at.sum():,}", figure(own)]
        cells += [f"{glu['value']:.2f}" if glu else "", f"{prr(entry.scores[at], answer.correct[at]):.2f}"]
        paper = PAPERS.get(entry.name) or PAPERS.get(name, "")
        lines.append((own["value"], [*cells, f"{added:,.0%}", *[paper] * (route == DIRECT)]))
    header = ["Signal", "Stage", "Rows", "AUROC", "GLU, same rows", "PRR", "Added cost"]
    header += ["Paper's AUROC, model size"] * (route == DIRECT)
    return markdown(header, [cells for _, cells in sorted(lines, key=lambda line: -line[0])])


def page(tables: Mapping[str, Table], ablations: Mapping[str, np.ndarray], options: str) -> str:
    fit, test = tables["fit"], tables["test"]
    if np.isin(test.groups, fit.groups).mean() > 0.05:
        raise SystemExit("the two runs share their questions; report on questions that nothing is fitted on")
    sets = ", ".join(sorted({row.set for row in test.rows} - {""})) or "one set"
    parts, found = (
        [OPENING.format(rows=len(test), sets=sets, grader=test.run.grading, fitted=len(fit), options=options)],
        [*entries(tables)],
    )
    for route in test.policy.routes:
        answers = test.routes[route.name]
        model = test.run.routes[route.name]["model"].rpartition("/")[2] + " with a passage" * bool(route.retriever)
        facts = f"Accuracy is {share(answers.correct[answers.graded])}, and an answer costs "
        facts += f"{answers.mean_cost:.2g} {test.policy.cost_unit}."
        parts.append(f"## {model}\n\n{facts}\n\n{ranking(found, route.name)}" + SOURCES * (route.name == DIRECT))
    parts += [glu_study(test, ablations), kl_study(fit, test, tables.get("int8")), sampling_study(tables)]
    if "fusion" in tables:
        parts.append("## Does an expensive signal earn its cost?\n\n" + fusion_study(tables["fusion"]))
    return "\n".join(filter(None, parts))
