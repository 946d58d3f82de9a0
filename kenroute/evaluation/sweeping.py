"""`sweep`: cost against accuracy on held-out rows, and the policy that meets a target. It loads no model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kenroute.cascades.costs import unpriced
from kenroute.cascades.plan import ADVANTAGES
from kenroute.errors import InputError, KenrouteError, suggest
from kenroute.evaluation.edits import read_edits
from kenroute.evaluation.folders import POLICY, POLICY_FILES, REPORT_FILES, SWEEP, claim_folder
from kenroute.evaluation.reports.examples import changes, mistakes
from kenroute.evaluation.reports.headline import curve_pays, one_model, pays, verdict
from kenroute.evaluation.reports.report import write_report
from kenroute.evaluation.reports.scorecard import Scorecard, calibrated, figures, latency
from kenroute.evaluation.runs.columns import FOLDS, Table, tabulate
from kenroute.evaluation.runs.prices import Prices, no_price, price_file, read_prices, reprice
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.candidates import gated
from kenroute.evaluation.search.certifying import certified
from kenroute.evaluation.search.compatibility import check_profile, complete_rows, paired
from kenroute.evaluation.search.picking import Picker, Trial, pooled
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.evaluation.search.targets import Aim, Target, Unmet
from kenroute.evaluation.writing import with_idle_routes, write_policy
from kenroute.policies.schema import Policy
from kenroute.signals.profile import Profile
from kenroute.storage import PathLike, sole_writer, writer_of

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
    baseline: str | None = None,
    prices: Prices | None = None,
    match: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write report.html, sweep.json, CSV and PNG files into the folder `out`, and for a target, policy.yaml.

    `max_cost` is the mean cost of a query, or a share of the baseline's such as "60%". `baseline` names a route or
    its model. `prices` is a file or a mapping that replaces the run's. With `match`, no policy abstains unless
    `max_abstain` says so, the baseline defaults to the most accurate route, and with no target the policy is the
    cheapest that is as good as the baseline.

    Returns what sweep.json holds. If no policy meets the target, the report is written and a KenrouteError says why;
    with `match`, so is a policy of the one model that comes nearest.
    """
    bounds = Target(min_accuracy, None, escalate_share, max_abstain, max_error)
    aim, folder = Aim(bounds, max_cost, delta, keep_routes, match), Path(out)
    notes: list[str] = []
    table = swept_rows(run, prices, baseline, match, notes)
    names = (*REPORT_FILES, *POLICY_FILES) if aim.gives_a_policy else REPORT_FILES
    with sole_writer(folder):
        claim_folder(folder, names, [profile, price_file(prices)], notes.append)
        if aim.gives_a_policy:
            read_edits(folder, table.run.policy)
        held = _table(test, prices, []) if test else None
        return sweep_into(folder, table, aim, notes, on_progress, profile, held)


def swept_rows(run: PathLike, prices: Prices | None, baseline: str | None, match: bool, notes: list[str]) -> Table:
    return _against(complete_rows(_table(run, prices, notes), notes), baseline, match)


def sweep_into(
    folder: Path,
    table: Table,
    aim: Aim,
    notes: list[str],
    on_progress: Callable[[int, int], None],
    profile: PathLike | None = None,
    test: Table | None = None,
) -> dict[str, Any]:
    """The caller has locked and claimed the folder."""
    target, match, keep_routes = aim.target(table), aim.match, aim.keep_routes
    is_matching = match and not target.given().keys() - {"max_abstain"}
    if target.max_abstain is None and (match or (table.run.grading.reference and target.max_error is not None)):
        target = replace(target, max_abstain=0.0)  # a doubtful query goes to the baseline, so the aim is thrift
    given = Profile.load(Path(profile)) if profile else None
    held = table
    if test:
        table, held = paired(table, test, given, notes)
    if given:
        check_profile(given, Path(profile or "").name, table, notes)

    picker = Picker(table, given, keep_routes=keep_routes)
    notes += picker.fit.notes
    trial = picker.try_on(held, target) if test else _cross_fitted(table, given, target, keep_routes, on_progress)
    on_progress(FOLDS + 1, FOLDS + 2)
    found = {
        "version": VERSION,
        "verdict": "",
        "measure": table.run.grading.measure,
        "grader": str(table.run.grading),
        "logged_grades": _logged_grades(held),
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
    picks = picker.picks(target)
    for name, policy in picks.items():
        found["picks"][name] |= _conditions(policy) | _calls(held, trial.called[name])

    shown = "target" if "target" in trial.picks and not is_matching else "match"
    rows, outcomes, seconds, scores = held, trial.picks[shown], trial.seconds[shown], calibrated(trial)
    found |= {"policy": None, "unmet": None, "one_model": one_model(found)}
    try:
        if target.max_error is not None:
            policy, picker, certifying = certified(table, given, target, aim.delta, keep_routes, notes)
            shown, rows = "target", held if test else certifying
            (outcomes, seconds), scores = picker.replay(policy, rows), picker.predictions(rows, policy)
            called = picker.simulate([policy], rows)[0].called()
            found["picks"]["target"] = Scorecard(rows).of_pick(outcomes) | _conditions(policy) | _calls(rows, called)
            found["policy"] = write_policy(policy, picker, rows, _described(target), folder, notes)
        elif is_matching:
            shown, policy, found["picks"]["target"] = "target", picks["match"], found["picks"]["match"]
            if not (keep_routes or pays(found["picks"]["match"])):  # then a router is only one more thing to run
                policy, outcomes, seconds, found["picks"]["target"] = _alone(found["one_model"], picker, table, held)
            purpose = f"the {found['measure']} of {table.large}, at the least cost"
            found["policy"] = write_policy(policy, picker, held, purpose, folder, notes)
        elif target.given():
            policy = target.meeting(picker.search)
            policy = with_idle_routes(policy, picker) if keep_routes else picker.finished(policy)
            found["policy"] = write_policy(policy, picker, held, _described(target), folder, notes)
    except Unmet as error:
        found["unmet"] = str(error)
        if match:
            policy, outcomes, seconds, found["picks"]["target"] = _alone(found["one_model"], picker, table, held)
            purpose = f"one model, since no policy reaches {_described(target)}"
            shown, found["policy"] = "target", write_policy(policy, picker, held, purpose, folder, notes)
    if not found["policy"] and writer_of(folder / POLICY) == SWEEP and (folder / POLICY).exists():
        notes.append(f"{POLICY} and predictions.csv are from an earlier sweep, and this report is not about them")
    found |= {"shown": shown, "latency": latency(rows, seconds), "mistakes": mistakes(rows, outcomes, scores)}
    found["changes"] = changes(rows, outcomes)
    found["pays"] = pays(found["picks"]["target"]) if found["policy"] else curve_pays(found)
    found["verdict"] = verdict(found)
    write_report(found | {"notes": notes}, folder)
    on_progress(FOLDS + 2, FOLDS + 2)
    if found["unmet"]:
        what = (
            f"policy.yaml uses {found['one_model']} alone and misses the target" if match else "no policy was written"
        )
        raise KenrouteError(f"{what}: {found['unmet']}. The report is {folder / 'report.html'}")
    return found | {"notes": notes}


def _cross_fitted(
    table: Table, profile: Profile | None, target: Target, keep_routes: bool, on_progress: Callable[[int, int], None]
) -> Trial:
    folds, trials = table.folds(), []
    for fold in range(FOLDS):
        on_progress(fold + 1, FOLDS + 2)
        picker = Picker(table.take(folds != fold), profile, keep_routes=keep_routes, refit=True)
        trials.append(picker.try_on(table.take(folds == fold), target))
    return pooled(trials, folds)


def _alone(
    route: str, picker: Picker, table: Table, held: Table
) -> tuple[Policy, Outcomes, np.ndarray, dict[str, Any]]:
    """The policy of one route, with its outcomes, seconds and figures on the held-out rows."""
    policy = table.policy.changed(routes=(gated(table.policy.route(route)),))
    outcomes, seconds = picker.replay(policy, held)
    calls = _calls(held, picker.simulate([policy], held)[0].called())
    return policy, outcomes, seconds, Scorecard(held).of_pick(outcomes) | _conditions(policy) | calls


def _table(run: PathLike, prices: Prices | None, notes: list[str]) -> Table:
    opened = Run.open(run)
    if prices is not None:
        reprice(opened, read_prices(prices), notes)
    table = tabulate(opened)
    for name, route in table.routes.items():
        model = table.policy.route(name).model
        if unpriced(table.policy, model) and not route.cost[route.graded].all():  # a log may say what each call cost
            raise no_price(model)
    return table


def _against(table: Table, baseline: str | None, match: bool) -> Table:
    reference, policy = table.run.grading.reference, table.policy
    if baseline is None:
        if reference or not match:
            return table
        routes = table.routes
        return table.against(max(routes, key=lambda name: (routes[name].correct.mean(), -routes[name].mean_cost)))
    of_model = [r.name for r in policy.routes if baseline in (r.model, policy.models[r.model].model_name)]
    if baseline not in table.routes and not of_model:
        raise InputError(f"the run has no answers of the baseline '{baseline}'; {suggest(baseline, table.routes)}")
    route = baseline if baseline in table.routes else of_model[0]
    if reference and route != reference:
        raise InputError(f"the run is graded against {reference}, which is therefore the baseline; leave it out")
    return table.against(route)


def _logged_grades(table: Table) -> float:
    """The share of the grades that came with the rows, and not from the grader."""
    if table.run.grading.reference:
        return 0.0
    logged = sum(row.outcomes.get(name, {}).get("correct") is not None for row in table.rows for name in table.routes)
    return logged / (len(table) * len(table.routes))


def _described(target: Target) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in target.given().items())


def _calls(table: Table, called: np.ndarray) -> dict[str, Any]:
    return {"calls": dict(zip(table.routes, called.mean(axis=0).tolist(), strict=True))}


def _conditions(policy: Policy) -> dict[str, Any]:
    reads = any(name in ADVANTAGES for route in policy.routes for name in route.signal_names)
    routes = [route.model_dump(exclude_unset=True, exclude={"generation"}, mode="json") for route in policy.routes]
    return {"routes": routes, "cost_weight": policy.gate.cost_weight if reads else None}
