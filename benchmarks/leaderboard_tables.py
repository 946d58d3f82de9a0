"""The page that leaderboard.py writes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from reporting import difference, figure, markdown, resampled, share
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from kenroute.evaluation.fitting import fit_profile
from kenroute.evaluation.heads import Fitter, predict
from kenroute.evaluation.metrics import auroc, prr
from kenroute.evaluation.signal_quality import raw_scores
from kenroute.evaluation.table import Table
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Key
from kenroute.signals.steering import rates

DIRECT = "direct"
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
    "semantic_entropy, steered": "0.84, 8B [3]",
    "semantic_entropy, plain": "0.79, 8B [3]",
    "mutual_information, steered": "0.53 to 0.69, 7-13B [3]",
    "mutual_information, plain": "steered: 0.53 to 0.69, 7-13B [3]",
}
OPENING = """# Leaderboard

How well each signal tells a model's right answers from its wrong ones, on {rows:,} questions ({sets}), graded by
`{grader}`. Calibrated signals, probes and unknown signs were fitted on {fitted:,} other questions.
[methods.md](methods.md) and [signals.md](signals.md) define the signals. One command writes this page from two runs
of `kenroute record` under `benchmarks/benchmark.yaml`:

```
python benchmarks/leaderboard.py fit.run test.run --work leaderboard.work --rows STEP=N ...
```

Intervals are 95%. Dear signals were recorded on the first rows only, so compare each with GLU on the same rows.
Added cost is a signal's arithmetic when it is used alone, as a share of the cost of the route's answer.
A signal that is absent from the tables was not recorded, and has not been measured.
"""
SOURCES = """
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


def column(table: Table, name: str, route: str = DIRECT, part: int = 0) -> np.ndarray:
    found = table.signals.get(Key(name, route))
    if found is None:
        return np.full(len(table), np.nan)
    return np.where(found.present & table.routes[route].graded, found.values[:, part], np.nan)


def area(table: Table, scores: np.ndarray, route: str = DIRECT) -> dict[str, float] | None:
    at = ~np.isnan(scores) & table.routes[route].graded
    return auroc(scores[at], table.routes[route].correct[at], table.groups[at])


def entries(tables: Mapping[str, Table]) -> Iterable[Entry]:
    fit, test = tables["fit"], tables["test"]
    for (text, route, _), scores in raw_scores(test, fit).items():
        key = Key.parse(text)
        name = key.name
        if not REGISTRY[name].direction:
            raw = np.where(test.signals[key].present, test.signals[key].values[:, 0], np.nan)
            side = "higher" if np.array_equal(raw, scores, equal_nan=True) else "lower"
            basis = f"fitted on {fit.signals[key].present.sum()} rows" if key in fit.signals else "not fitted"
            name += f", {side} is better ({basis})"
        yield Entry(name, route, scores, test, (key,))
    profile = fit_profile(fit, trees="fit").profile
    for key, head in profile.heads.items():
        if head.inputs and key != Key("route_confidence", DIRECT):
            yield Entry(f"{key.name}, calibrated", profile.targets[key], predict(head, test), test, head.inputs)
    for table in (tables[name] for name in ("steered", "plain") if name in tables):
        for key in (Key("semantic_entropy", DIRECT), Key("mutual_information", DIRECT)):
            if key in table.signals:
                how = "steered" if any(rates(table.policy.options(key.name).steering)) else "plain"
                yield Entry(f"{key.name}, {how}", DIRECT, -column(table, key.name), table, (key,))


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
        lines.append((own["value"], [*cells, f"{added:.0%}", *[PAPERS.get(entry.name, "")] * (route == DIRECT)]))
    header = ["Signal", "Stage", "Rows", "AUROC", "GLU, same rows", "PRR", "Added cost"]
    header += ["Paper's AUROC, model size"] * (route == DIRECT)
    return markdown(header, [cells for _, cells in sorted(lines, key=lambda line: -line[0])])


def glu_study(test: Table) -> str:
    table = test.take(~np.isnan(column(test, "glu") + column(test, "glu_additive") + column(test, "mean_logprob")))
    glu, additive, correct = column(table, "glu"), column(table, "glu_additive"), table.routes[DIRECT].correct
    # (1 + S) R and S + R determine S and R, since R <= 0 <= S.
    local = (1 + additive - np.sqrt((1 + additive) ** 2 - 4 * glu)) / 2
    spread = additive - local
    rivals = {
        "S + R, the authors' additive form": additive,
        "R - S, additive with both terms counting against the answer": local - spread,
        "R alone": local,
        "-S alone": -spread,
        "mean log-probability": column(table, "mean_logprob"),
    }
    rows = [
        [name, figure(area(table, scores), ".3f"), difference(roc_auc_score, correct, glu, scores, table.groups)]
        for name, scores in rivals.items()
    ]
    deciles = [part for part in np.array_split(np.argsort(-glu), 10) if len(part)]
    errors = [
        [n, f"{glu[at].max():.3f} to {glu[at].min():.3f}", share(~correct[at])] for n, at in enumerate(deciles, 1)
    ]
    return (
        "## GLU against its rivals\n\nThe paper finds GLU 0.055 above S + R and 0.021 above mean log-probability.\n\n"
        + markdown(
            ["Score", "AUROC", "GLU's lead, paired"], [["(1 + S) R", figure(area(table, glu), ".3f"), ""], *rows]
        )
        + "\n"
        + markdown(["Decile", "GLU", "Wrong answers"], errors)
    )


def kl_study(fit: Table, test: Table, int8: Table | None) -> str:
    keys = Key("kl_map", DIRECT), Key("answer_state", DIRECT)

    def usable(table: Table, name: str = "all") -> Table:
        rows = table.routes[DIRECT].graded & table.signals[keys[0]].present & table.signals[keys[1]].present
        return table.take(rows & np.array([name in ("all", row.set) for row in table.rows]))

    sets = sorted({row.set for row in fit.rows} & {row.set for row in test.rows} - {""})
    lines = []
    for source in ("all", *sets):
        train = usable(fit, source)
        fitter = Fitter(train, np.ones(len(train), bool))
        heads = fitter.trees(DIRECT, keys[0], left_out=False).head, fitter.linear(DIRECT, keys[1:]).head
        targets = {name: usable(test, name) for name in (["all"] if source == "all" else sets)}
        if source == "all" and int8:
            quantised = usable(int8)
            targets["all, int8"] = quantised
            targets["those rows, unquantised"] = targets["all"].take(np.isin(targets["all"].groups, quantised.groups))
        for target, table in targets.items():
            wrong, (kl, probe) = ~table.routes[DIRECT].correct, (1 - predict(head, table) for head in heads)
            cells = [source, target, len(table), f"{wrong.mean():.2f}"]
            cells.append(" / ".join(f"{roc_auc_score(wrong, scores):.3f}" for scores in (kl, probe)))
            for metric in (average_precision_score, lambda *given, **named: 1 - brier_score_loss(*given, **named)):
                cells.append(" / ".join(f"{metric(wrong, scores):.3f}" for scores in (kl, probe)))
                cells.append(difference(metric, wrong, kl, probe, table.groups))
            lines.append(cells)
    header = ["Fitted on", "Tested on", "Rows", "Error rate", "AUROC", "AUPRC", "KL's lead", "1 - Brier", "KL's lead"]
    return (
        "## KL signatures against a linear probe\n\n"
        "Each pair is KL signature / probe. The probe reads the answer's mean hidden state, two thirds deep. AUPRC is\n"
        "for finding wrong answers, so its chance level is the error rate. For int8, the quantised model answers and\n"
        "the heads stay as they were fitted, on the unquantised one. On 7-14B models, the paper (arXiv 2603.22299)\n"
        "finds KL's lead in AUPRC and 1 - Brier to be at most -0.018 and +0.049 on the same set, up to +0.029 and\n"
        "+0.210 across sets, and +0.019 and +0.053 at 4 bits.\n\n" + markdown(header, lines)
    )


def sampling_study(steered: Table, plain: Table) -> str:
    both = ~np.isnan(column(steered, "semantic_shape") + column(plain, "semantic_shape"))
    if not both.any():
        return ""
    steered, plain = steered.take(both), plain.take(both)
    correct, groups, options = (
        steered.routes[DIRECT].correct,
        steered.groups,
        steered.policy.options("semantic_entropy"),
    )

    def mean(values: np.ndarray, form: str = ".2f") -> str:
        return figure(resampled(lambda weights: np.average(values, weights=weights), groups), form)

    def pair(name: str, part: int = 0) -> list[np.ndarray]:
        return [column(table, name, part=part) for table in (steered, plain)]

    lines = [
        [label, mean(ours), mean(theirs), mean(ours - theirs, "+.2f")]
        for label, (ours, theirs) in (
            ("Clusters found", pair("semantic_shape", 0)),
            ("Effective samples", pair("semantic_shape", 2)),
        )
    ]
    for label, (ours, theirs) in (
        ("AUROC", pair("semantic_entropy")),
        ("AUROC with the control variate", pair("semantic_shape", 3)),
    ):
        gap = difference(roc_auc_score, correct, -ours, -theirs, groups)
        lines.append([label, figure(area(steered, -ours)), figure(area(plain, -theirs)), gap])
    return (
        f"## Steered against plain sampling\n\n{len(steered)} questions, {options.samples} samples each with no early "
        f"stop, {options.steering.candidates} steered candidates, and the NLI model\n{options.nli.hf}, "
        f"{'tuned' if options.nli.tuning else 'not tuned'} for cut text.\n\n"
        + markdown(["", "Steered", "Plain", "Difference, paired"], lines)
    )


def page(tables: Mapping[str, Table]) -> str:
    fit, test = tables["fit"], tables["test"]
    if np.isin(test.groups, fit.groups).mean() > 0.05:
        raise SystemExit("the two runs share their questions; report on questions that nothing is fitted on")
    sets = ", ".join(sorted({row.set for row in test.rows} - {""})) or "one set"
    parts, found = (
        [OPENING.format(rows=len(test), sets=sets, grader=test.run.grading, fitted=len(fit))],
        [*entries(tables)],
    )
    for route in test.policy.routes:
        answers = test.routes[route.name]
        model = test.run.routes[route.name]["model"].rpartition("/")[2] + " with a passage" * bool(route.retriever)
        facts = f"Accuracy is {share(answers.correct[answers.graded])}, and an answer costs "
        facts += f"{answers.mean_cost:.2g} {test.policy.cost_unit}."
        parts.append(f"## {model}\n\n{facts}\n\n{ranking(found, route.name)}" + SOURCES * (route.name == DIRECT))
    parts += [glu_study(test), kl_study(fit, test, tables.get("int8"))]
    if "steered" in tables and "plain" in tables:
        parts.append(sampling_study(tables["steered"], tables["plain"]))
    return "\n".join(filter(None, parts))
