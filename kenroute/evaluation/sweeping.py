"""`sweep`: cost against accuracy on held-out rows, and the policy that meets a target. It loads no model."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from kenroute.cascades.plan import Plan
from kenroute.errors import InputError, KenrouteError, PolicyError
from kenroute.evaluation.reports.headline import verdict
from kenroute.evaluation.reports.report import write_report
from kenroute.evaluation.reports.scorecard import Scorecard, calibrated, figures, latency, mistakes
from kenroute.evaluation.runs.columns import FOLDS, Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.certifying import certified, upper_bound
from kenroute.evaluation.search.compatibility import check_profile, complete_rows, paired
from kenroute.evaluation.search.picking import Picker, pooled
from kenroute.evaluation.search.replay import replay
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.evaluation.search.targets import Target, Unmet
from kenroute.policies.loading import parse_policy, save_policy
from kenroute.policies.schema import Gate, Policy
from kenroute.signals.profile import Profile
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Calibrated
from kenroute.storage import sole_writer

PathLike = str | os.PathLike[str]
VERSION = 1  # of sweep.json


def sweep(
    run: PathLike,
    *,
    out: PathLike,
    profile: PathLike | None = None,
    test: PathLike | None = None,
    min_accuracy: float | None = None,
    max_cost: float | str | None = None,
    escalate_share: float | None = None,
    max_abstain: float | None = None,
    max_error: float | None = None,
    delta: float = 0.1,
    keep_routes: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write report.html, sweep.json, CSV and PNG files into the folder `out`, and for a target, policy.yaml.

    `max_cost` is the mean cost of a query, or a share of the large route's such as "60%". Returns what sweep.json
    holds. If no policy meets the target, the report is written and a KenrouteError says why.
    """
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta:g}; give a chance between 0 and 1, such as 0.1")
    target, folder = Target(min_accuracy, None, escalate_share, max_abstain, max_error), Path(out)
    notes: list[str] = []
    table = complete_rows(tabulate(Run.open(run)), notes)
    target = replace(target, max_cost=_cost(max_cost, table))
    if table.run.grading.reference and max_error is not None and max_abstain is None:
        target = replace(target, max_abstain=0.0)  # a doubtful query goes to the reference, so the aim is thrift
    given = Profile.load(Path(profile)) if profile else None
    held = table
    if test:
        table, held = paired(table, tabulate(Run.open(test)), given, notes)
    if given:
        check_profile(given, Path(profile or "").name, table, notes)

    with sole_writer(folder):
        picker = Picker(table, given, keep_routes=keep_routes)
        notes += picker.fit.notes
        if test:
            trial = picker.try_on(held, target)
        else:
            folds, trials = table.folds(), []
            for fold in range(FOLDS):
                on_progress(fold + 1, FOLDS + 2)
                inner = Picker(table.take(folds != fold), given, keep_routes=keep_routes, refit=True)
                trials.append(inner.try_on(table.take(folds == fold), target))
            trial = pooled(trials, folds)
        on_progress(FOLDS + 1, FOLDS + 2)
        found = {
            "version": VERSION,
            "verdict": "",
            "measure": table.run.grading.measure,
            "grader": str(table.run.grading),
            "unit": table.policy.cost_unit,
            "held_out": "test run" if test else "cross-fitted",
            "fitted_rows": len(table),
            "candidates": picker.candidates,
            "small": table.small,
            "large": table.large,
            "actions": {route.name: table.policy.action(route) for route in table.policy.routes},
            "target": target.given(),
            **figures(held, trial),
        }
        found["verdict"] = verdict(found)
        for name, policy in picker.picks(target).items():
            found["picks"][name] |= _conditions(policy)

        shown = "target" if "target" in trial.picks else "match"
        rows, outcomes, seconds, scores = held, trial.picks[shown], trial.seconds[shown], calibrated(trial)
        found |= {"policy": None, "unmet": None}
        try:
            if target.max_error is not None:
                policy, picker, certifying = certified(table, given, target, delta, keep_routes, notes)
                shown, rows = "target", held if test else certifying
                (outcomes, seconds), scores = replay(policy, picker.profile, rows), picker.predictions(rows)
                found["picks"]["target"] = Scorecard(rows).of(outcomes) | _conditions(policy)
                found["policy"] = _write_policy(policy, picker.profile, rows, outcomes, target, folder)
            elif target.given():
                policy = target.meeting(picker.search)
                predicted = outcomes if test else replay(policy, picker.profile, held)[0]
                policy = _with_idle_routes(policy, picker.profile, table) if keep_routes else policy
                found["policy"] = _write_policy(policy, picker.profile, held, predicted, target, folder)
        except Unmet as error:
            found["unmet"] = str(error)
        if not found["policy"] and (folder / "policy.yaml").exists():
            notes.append("the policy.yaml in this folder is from an earlier sweep")
        found |= {"shown": shown, "latency": latency(rows, seconds), "mistakes": mistakes(rows, outcomes, scores)}
        write_report(found | {"notes": notes}, folder)
    on_progress(FOLDS + 2, FOLDS + 2)
    if found["unmet"]:
        raise KenrouteError(f"no policy was written: {found['unmet']}. The report is {folder / 'report.html'}")
    return found | {"notes": notes}


def _cost(given: float | str | None, table: Table) -> float | None:
    text = str(given).strip()
    try:
        share = float(table.routes[table.large].cost.mean()) / 100 if text.endswith("%") else 1.0
        return None if given is None else float(text.removesuffix("%")) * share
    except ValueError:
        raise InputError(
            f"max_cost is {given!r}; give a mean cost in {table.policy.cost_unit}, or a share such as 60%"
        ) from None


def _with_idle_routes(policy: Policy, profile: Profile, table: Table) -> Policy:
    """Put back, as written, the routes that could take no row, such as one that waits for documents."""
    swept = {route.name: route for route in policy.routes}
    idle = {name for name, drafts in table.run.drafts.items() if drafts and all(d.error for d in drafts.values())}
    routes = [swept.get(route.name, route) for route in table.run.policy.routes if route.name in idle | swept.keys()]
    try:
        return Plan(policy.changed(routes=tuple(routes)), profile).policy
    except PolicyError:  # they would need calibrated signals of their own
        return policy


def _conditions(policy: Policy) -> dict[str, Any]:
    reads = any("advantage" in route.when.names() + route.verify.names() for route in policy.routes)
    routes = [route.model_dump(exclude_unset=True, exclude={"generation"}, mode="json") for route in policy.routes]
    return {"routes": routes, "cost_weight": policy.gate.cost_weight if reads else None}


def _write_policy(
    policy: Policy, profile: Profile, table: Table, outcomes: Outcomes, target: Target, folder: Path
) -> dict[str, Any]:
    """A certified policy always has a profile, which remembers the models and the index that it was certified with."""
    certificate = policy.certificate
    reads = any(isinstance(REGISTRY[key.name], Calibrated) for key in Plan(policy, profile).named)
    gate = policy.gate.model_dump(exclude_unset=True, exclude={"profile"})
    if reads or certificate:
        profile.save(folder / "policy.profile")
        gate["profile"] = (folder / "policy.profile").resolve()
    plain = policy.changed(gate=Gate.model_validate(gate)).to_dict()
    policy = parse_policy({name: value for name, value in plain.items() if value is not None}, folder)
    if certificate:
        seal = certificate.seal_for(policy.hash, profile.fingerprint)
        policy = policy.changed(certificate=certificate.model_copy(update={"seal": seal}))
    asked = ", ".join(f"{name} {value:g}" for name, value in target.given().items())
    header = f"Written by `kenroute sweep` for: {asked}."
    if certificate:
        header += "\nAny edit voids the certificate."
    save_policy(policy, folder / "policy.yaml", header)
    names = [*table.routes, None]  # -1 is no route
    return {
        "file": "policy.yaml",
        "hash": policy.hash,
        "certificate": certificate
        and certificate.claims()
        | {"upper_bound": upper_bound(certificate.answered, certificate.wrong, certificate.delta)},
        "rows": [
            {"id": row.id, "set": row.set, "route": names[route], "cost": float(cost), "correct": bool(correct)}
            for row, route, cost, correct in zip(
                table.rows, outcomes.route, outcomes.cost, outcomes.correct, strict=True
            )
        ],
    }
