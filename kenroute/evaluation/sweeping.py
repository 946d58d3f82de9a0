"""`sweep`: cost against accuracy on held-out rows, and the policy that meets a target. It loads no model."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kenroute.cascades.costs import unpriced
from kenroute.errors import InputError, KenrouteError, suggest
from kenroute.evaluation.edits import read_edits
from kenroute.evaluation.fitting.quality import calibrated
from kenroute.evaluation.folders import POLICY, POLICY_FILES, REPORT_FILES, SWEEP, claim_folder
from kenroute.evaluation.reports.examples import changes, mistakes
from kenroute.evaluation.reports.figures import Report
from kenroute.evaluation.reports.report import write_report
from kenroute.evaluation.reports.scorecard import Scorecard, by_application, confidence_curves, latency, two_routes
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.prices import Prices, no_price, price_file, read_prices, reprice
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.certifying import certified
from kenroute.evaluation.search.compatibility import check_profile, complete_rows, paired
from kenroute.evaluation.search.losses import usual_loss
from kenroute.evaluation.search.picking import Picker, Trial, pooled
from kenroute.evaluation.search.targets import Target, Unmet
from kenroute.evaluation.writing import write_policy
from kenroute.fitting.readings import FOLDS
from kenroute.records import Json
from kenroute.signals.profile import Profile
from kenroute.storage import PathLike, sole_writer, writer_of
from kenroute.telling import OnProgress, unheard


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
    max_loss: float | None = None,
    must_stream: bool = False,
    delta: float = 0.1,
    keep_routes: bool = False,
    baseline: str | None = None,
    prices: Prices | None = None,
    match: bool = False,
    on_progress: OnProgress = unheard,
) -> Json:
    """Write report.html, sweep.json, CSV and PNG files into the folder `out`, and for a target, policy.yaml.

    `max_cost` is the mean cost of a query, or a share of the baseline's such as "60%". `baseline` names a route or
    its model. `prices` is a file or a mapping that replaces the run's. With `match`, no policy abstains unless
    `max_abstain` says so, the baseline defaults to the most accurate route, and with no target the policy is the
    cheapest that is as good as the baseline, or within `max_loss` points of it.

    Returns what sweep.json holds. If no policy meets the target, the report is written and a KenrouteError says why;
    with `match`, so is a policy of the one model that comes nearest.
    """
    bounds = (min_accuracy, max_cost, escalate_share, max_abstain, max_error)
    target = Target.parse(*bounds, delta, keep_routes, match, max_loss, must_stream)
    folder, gives_a_policy = Path(out), match or target.given()
    notes: list[str] = []
    table = swept_rows(run, prices, baseline, match, notes)
    names = (*REPORT_FILES, *POLICY_FILES) if gives_a_policy else REPORT_FILES
    with sole_writer(folder):
        claim_folder(folder, names, [profile, price_file(prices)], notes.append)
        if gives_a_policy:
            read_edits(folder, table.run.policy)
        held = _table(test, prices, []) if test else None
        return sweep_into(folder, table, target, notes, on_progress, profile, held)


def swept_rows(
    run: PathLike,
    prices: Prices | None,
    baseline: str | None,
    match: bool,
    notes: list[str],
    outdated: Collection[str] = (),
) -> Table:
    """`outdated` are the models whose logged costs give way to today's price."""
    return _against(complete_rows(_table(run, prices, notes, outdated), notes), baseline, match)


def sweep_into(
    folder: Path,
    table: Table,
    target: Target,
    notes: list[str],
    on_progress: OnProgress,
    profile: PathLike | None = None,
    test: Table | None = None,
) -> Json:
    """The caller has locked and claimed the folder."""
    target = target.for_run(table)
    if target.must_stream:
        table = _streaming(table, target.keep_routes)
    given = Profile.load(Path(profile)) if profile else None
    held = table
    if test:
        table, held = paired(table, test, given, notes)
    if given:
        check_profile(given, Path(profile or "").name, table, notes)

    picker = Picker(table, given, keep_routes=target.keep_routes)
    notes += picker.fit.notes
    trial = picker.try_on(held, target) if test else _cross_fitted(table, given, target, on_progress)
    on_progress(FOLDS + 1, FOLDS + 2)
    card, policies, candidates = Scorecard(held), picker.picks(target), picker.candidates
    summary = card.summary(trial)
    picks = {name: card.of_pick(policy, trial.picks[name]) for name, policy in policies.items()}
    summary.picks.update(picks)

    # The policy to write, and the rows and outcomes that the report is about.
    rows, tried, scores = held, trial.picks[target.leading], calibrated(trial.scores)
    policy, unmet, aim, one_model = None, None, str(target), target.one_model(held)
    try:
        if target.max_error:
            policy, picker, certifying = certified(table, given, target, notes)
            rows = held if test else certifying
            tried, scores = picker.tried(policy, rows), picker.predictions(rows, policy)
        elif target.only_matches:
            less = f" less {target.max_loss:g} points" if target.max_loss else ""
            policy, aim = policies["match"], f"the quality of {table.large}{less}, at the least cost"
        elif target.given():
            policy = picker.finished(target.meeting(picker.search))
    except Unmet as error:
        unmet, aim = str(error), f"one model, since no policy reaches {target}"
    is_needless = target.only_matches and not (target.keep_routes or picks["match"].pays)
    folds: Json = {}
    if is_needless or (unmet and target.match):  # a router would only be one more thing to run
        policy = picker.alone(one_model)
        tried = picker.tried(policy, held)
    elif policy and not (test or target.max_error):
        tried = picker.promised(policy, tried)
        folds = {"over_mixing": picks[target.leading].over_mixing}  # at one cost, and so of the same policies

    written, earlier = None, ""
    if policy:
        summary.picks["target"] = replace(Scorecard(rows).of_pick(policy, tried), **folds)
        written = write_policy(policy, picker, rows, aim, folder, notes)
    elif writer_of(folder / POLICY) == SWEEP and (folder / POLICY).exists():
        notes.append(f"{POLICY} and predictions.csv are from an earlier sweep, and this report is not about them")
        earlier = f". {folder / POLICY} is from an earlier sweep"
    reliability, risk_coverage = confidence_curves(held, trial)
    report = Report(
        **vars(summary),
        measure=table.run.grading.measure,
        counts_wins=table.run.grading.counts_wins,
        usual_loss=usual_loss(table),
        grader=str(table.run.grading),
        logged_grades=_logged_grades(held),
        unit=table.policy.cost_unit,
        held_out="test run" if test else "cross-fitted",
        fitted_rows=len(table),
        candidates=candidates,
        small=table.small,
        large=table.large,
        actions={route.name: table.policy.action(route) for route in table.policy.routes},
        target=target.given(),
        sets={name: part.summary(trial) for name, part in by_application(held).items()},
        applications={name: part.of(tried.outcomes) for name, part in by_application(rows).items()},
        frontier={name: card.points(curve) for name, curve in trial.curves.items()},
        two_routes=two_routes(held, trial, card.draws),
        reliability=reliability,
        risk_coverage=risk_coverage,
        policy=written,
        unmet=unmet,
        one_model=one_model,
        shown="target" if policy else target.leading,
        latency=latency(rows, tried.seconds),
        mistakes=mistakes(rows, tried.outcomes, scores),
        changes=changes(rows, tried.outcomes),
        notes=notes,
    )
    found = write_report(report, folder)
    on_progress(FOLDS + 2, FOLDS + 2)
    if unmet:
        what = f"policy.yaml uses {one_model} alone and misses the target" if policy else "no policy was written"
        raise KenrouteError(f"{what}: {unmet}{earlier}. The report is {folder / 'report.html'}")
    return found


def _streaming(table: Table, keep_routes: bool) -> Table:
    if keep_routes and (checked := [route.name for route in table.policy.routes if route.verify]):
        raise InputError(f"route {checked[0]} waits for its `verify`; leave out --keep-routes or --must-stream")
    routes = tuple(route.changed(stream=True, verify_after=None) for route in table.policy.routes)
    return replace(table, policy=table.policy.changed(routes=routes))


def _cross_fitted(table: Table, profile: Profile | None, target: Target, on_progress: OnProgress) -> Trial:
    folds, trials = table.folds(), []
    for fold in range(FOLDS):
        on_progress(fold + 1, FOLDS + 2)
        picker = Picker(table.take(folds != fold), profile, keep_routes=target.keep_routes, refit=True)
        trials.append(picker.try_on(table.take(folds == fold), target))
    return pooled(trials, folds)


def _table(run: PathLike, prices: Prices | None, notes: list[str], outdated: Collection[str] = ()) -> Table:
    opened = Run.open(run)
    if outdated:
        opened.use(opened.policy, outdated)
    if prices is not None:
        reprice(opened, read_prices(prices), notes)
    table = tabulate(opened)
    for name, route in table.routes.items():
        model = table.policy.model_of(name)
        if unpriced(table.policy, model) and not route.cost[route.graded].all():  # a log may say what each call cost
            raise no_price(model)
    return table


def _against(table: Table, baseline: str | None, match: bool) -> Table:
    reference, policy = table.reference, table.policy
    if baseline is None:
        if reference or not match:
            return table
        return table.against(table.best)
    of_model = [r.name for r in policy.routes if baseline in (r.model, policy.models[r.model].model_name)]
    if baseline not in table.routes and not of_model:
        raise InputError(f"the run has no answers of the baseline '{baseline}'; {suggest(baseline, table.routes)}")
    route = baseline if baseline in table.routes else of_model[0]
    if reference and route != reference:
        raise InputError(f"the run is graded against {reference}, which is therefore the baseline; leave it out")
    return table.against(route)


def _logged_grades(table: Table) -> float:
    """The share of the grades that came with the rows, and not from the grader."""
    if table.reference:
        return 0.0
    logged = sum(row.outcomes.get(name, {}).get("correct") is not None for row in table.rows for name in table.routes)
    return logged / (len(table) * len(table.routes))
