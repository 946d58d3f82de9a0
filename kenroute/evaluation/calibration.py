"""`calibrate`: fit the calibrated signals on a run, and measure every signal out of fold."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.fitting.checks import Checks
from kenroute.evaluation.fitting.quality import calibrated, held_out_scores, pooled_scores, qualities
from kenroute.evaluation.fitting.selection import COVERAGE, fit_profile, with_quantiles
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.fitting.readings import FOLDS
from kenroute.policies.schema import Policy
from kenroute.records import Json
from kenroute.signals.profile import Profile
from kenroute.signals.registry import KINDS
from kenroute.storage import PathLike, adopt, claim, output, writer_of
from kenroute.telling import OnProgress, unheard


def calibrate(
    run: PathLike,
    *,
    out: PathLike,
    on_progress: OnProgress = unheard,
) -> Json:
    """Write the profile `out`. Returns each signal's quality, with the whole fit repeated inside every fold."""
    path = Path(out)
    if path.is_dir():
        raise InputError(f"{out} is a folder, and a profile is one file; name a file such as {path / 'my.profile'}")
    claim([path], spared=[path] if _is_foreign_profile(path) else [], by="calibrate")
    table = tabulate(Run.open(run))
    fit = fit_profile(table, trees="fit")
    if not any(head.inputs for head in fit.profile.chances.values()):
        why = "; ".join(fit.notes) or "the run holds no signal that tells its right answers from its wrong ones"
        raise InputError(f"nothing can be fitted on {run}: {why}. Record more, and more varied, questions")
    on_progress(1, FOLDS + 1)

    folds, parts = table.folds(), []
    for fold in range(FOLDS):
        train, test = table.take(folds != fold), table.take(folds == fold)
        parts.append(held_out_scores(fit_profile(train, trees="fit"), train, test))
        on_progress(fold + 2, FOLDS + 1)

    fit = Checks(table, fit).fit_for(table.policy)
    heads = fit.profile.chances
    # A constant has nothing to measure, and a head that only some fold could fit is not in the profile.
    fitted = {str(key) for key, head in heads.items() if head.inputs}
    scores = pooled_scores(parts, folds)
    scores = {label: values for label, values in scores.items() if label[2] != "calibrated" or label[0] in fitted}
    profile = _with_kinds(with_quantiles(fit.profile, fit.left_out | calibrated(scores)), table.run.policy)

    notes = list(fit.notes)
    if _is_foreign_profile(path):
        notes.append(f"the profile that was there is kept as {adopt(path, 'calibrate')}")
    with output(path, "calibrate") as draft:
        profile.save(draft)
    if ignored := [route.name for route in table.run.policy.answering if route.name not in table.routes]:
        notes.append(f"no row has a graded answer from: {', '.join(ignored)}")
    if table.reference:
        notes.append(f"route {table.reference} is the reference, so it is not calibrated")
    if sparse := [str(key) for key, column in table.signals.items() if column.present.mean() < COVERAGE]:
        notes.append(f"recorded on under {COVERAGE:.0%} of the rows: {', '.join(sparse)}")
    centre = next((f.centres[route] for route, f in fit.fitters.items() if route in f.centres), None)
    return {
        "rows": len(table),
        "questions": len(np.unique(table.groups)),
        "measure": table.run.grading.measure,
        "unit": table.policy.cost_unit,
        "signals": qualities(table, scores),
        "inputs": {str(key): [str(one) for one in head.inputs] for key, head in heads.items()},
        "dropped": fit.dropped,
        "centre": centre and {"position": centre[0], "layer": centre[1]},
        "notes": notes,
    }


def _is_foreign_profile(path: Path) -> bool:
    """Whether it is a profile that an earlier kenroute or another command wrote."""
    try:
        return writer_of(path) != "calibrate" and Profile.load(path) is not None
    except KenrouteError:
        return False


def _with_kinds(profile: Profile, policy: Policy) -> Profile:
    """No grade says what kind of request a row is, so those heads come over from the policy's own profile."""
    path, named = policy.gate.profile, {name for route in policy.routes for name in route.signal_names}
    if not (path and path.is_file() and any(kind.name in named for kind in KINDS)):
        return profile
    old = Profile.load(path)
    heads = {kind: old.heads[kind] for kind in KINDS if kind in old.heads}
    targets = {kind: old.targets[kind] for kind in heads}
    # The old fingerprints stay, so that a gate that has changed since is still refused.
    signals = {key: old.signals[key] for head in heads.values() for key in head.inputs}
    return replace(
        profile,
        heads={**profile.heads, **heads},
        targets={**profile.targets, **targets},
        signals={**profile.signals, **signals},
    )
