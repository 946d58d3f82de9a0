"""The leaderboard's comparisons of a method with its rivals."""

from collections.abc import Mapping

import numpy as np
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from benchmarks.support.reporting import difference, figure, markdown, mean, share
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import Fitter, predict
from kenroute.signals.signal import Key

DIRECT = "direct"


def column(table: Table, name: str, route: str = DIRECT, part: int = 0) -> np.ndarray:
    found = table.signals.get(Key(name, route))
    if found is None:
        return np.full(len(table), np.nan)
    return np.where(found.present & table.routes[route].graded, found.values[:, part], np.nan)


def area(table: Table, scores: np.ndarray, route: str = DIRECT) -> dict[str, float] | None:
    at = ~np.isnan(scores) & table.routes[route].graded
    return auroc(scores[at], table.routes[route].correct[at], table.groups[at])


def glu_study(test: Table, ablations: Mapping[str, np.ndarray]) -> str:
    """`ablations` has other forms of GLU by name, NaN on the rows that they were not read on."""
    glu, correct = column(test, "glu"), test.routes[DIRECT].correct
    rivals = {
        "Mean log-probability": column(test, "mean_logprob"),
        "S + R, the authors' additive form": column(test, "glu_additive"),
        **ablations,
    }
    rows = [["GLU, (1 + S) R", f"{(~np.isnan(glu)).sum():,}", figure(area(test, glu), ".3f"), ""]]
    for name, scores in rivals.items():
        at = ~np.isnan(glu + scores)
        lead = difference(roc_auc_score, correct[at], glu[at], scores[at], test.groups[at])
        rows.append([name, f"{at.sum():,}", figure(area(test, scores), ".3f"), lead])
    order = np.argsort(-glu)[: (~np.isnan(glu)).sum()]
    errors = [
        [number, f"{glu[at].max():.3f} to {glu[at].min():.3f}", share(~correct[at])]
        for number, at in enumerate(filter(len, np.array_split(order, 10)), 1)
    ]
    return (
        "## GLU against its rivals\n\nThe paper finds GLU 0.055 above S + R and 0.021 above mean log-probability.\n\n"
        + markdown(["Score", "Rows", "AUROC", "GLU's lead, paired"], rows)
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


def sampling_study(tables: Mapping[str, Table]) -> str:
    lines = []
    for label, ours, theirs in (
        ("Autoregressive", "steered", "plain"),
        ("Autoregressive, NLI tuned for `[TRUNC]`", "tuned", "plain"),
        ("Masked", "masked", "masked-plain"),
    ):
        if ours in tables and theirs in tables:
            lines += [[label, *cells] for cells in _steered_against_plain(tables[ours], tables[theirs])]
            options = tables[ours].policy.options("semantic_entropy")
    if not lines:
        return ""
    return (
        f"## Steered against plain sampling\n\nBoth draw {options.samples} samples, with no early stop. Steering has "
        f"{options.steering.candidates} candidates, and the NLI model is\n{options.nli.hf}. The masked sampler is "
        "DistilBERT, a stand-in for a diffusion model. It gives\nno answer of its own to grade, so it has no AUROC. "
        "On TriviaQA the paper finds steering worth 0.05 to 0.16 of AUROC,\nwith 16 samples from 7-13B models.\n"
        "The tuned model also does the clustering in its rows, so their counts of clusters are not like for like.\n\n"
        + markdown(["Sampler", "Rows", "Measure", "Steered", "Plain", "Difference, paired"], lines)
    )


def _steered_against_plain(steered: Table, plain: Table) -> list[list[object]]:
    both = ~np.isnan(column(steered, "semantic_shape") + column(plain, "semantic_shape"))
    if not both.any():
        return []
    steered, plain = steered.take(both), plain.take(both)
    correct, groups, lines = steered.routes[DIRECT].correct, steered.groups, []

    def pair(name: str, part: int = 0) -> list[np.ndarray]:
        return [column(table, name, part=part) for table in (steered, plain)]

    for label, part in (("Clusters found", 0), ("Effective samples", 2)):
        ours, theirs = pair("semantic_shape", part)
        gap = mean(ours - theirs, groups, "+.2f")
        lines.append([len(steered), label, mean(ours, groups), mean(theirs, groups), gap])
    if steered.policy.options("semantic_entropy").masked:
        return lines
    for label, (ours, theirs) in (
        ("AUROC of the entropy", pair("semantic_entropy")),
        ("the same, with the control variate", pair("semantic_shape", 3)),
        ("AUROC of the information", pair("mutual_information")),
    ):
        if (at := ~np.isnan(ours + theirs)).any():
            areas = [figure(auroc(-scores[at], correct[at], groups[at])) for scores in (ours, theirs)]
            gap = difference(roc_auc_score, correct[at], -ours[at], -theirs[at], groups[at])
            lines.append([at.sum(), label, *areas, gap])
    return lines
