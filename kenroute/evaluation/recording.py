"""`record`: every route on every question, into a run that can be resumed and extended."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from kenroute.cascades.spending.budget import Budget
from kenroute.errors import InputError, KenrouteError, ModelError, known
from kenroute.evaluation.runs.entries import LOGGED
from kenroute.evaluation.runs.grades import PAIRWISE, Grader
from kenroute.evaluation.runs.keys import EMBEDDING, read_by, recorded_keys, varying_context
from kenroute.evaluation.runs.recorder import BATCH, Recorder
from kenroute.evaluation.runs.rows import run_rows, with_costs
from kenroute.evaluation.runs.run import Grading, Run, RunRow, conversations_of
from kenroute.evaluation.runs.spending import Confirm, allowed, batch_size, check_budget, estimate
from kenroute.evaluation.runs.twins import with_twins
from kenroute.evaluation.sources.logs.importing import rows_in
from kenroute.grading.words import GRADERS
from kenroute.measures.pool import query_embedder
from kenroute.measures.workbench import Stock, Supplied, Workbench
from kenroute.policies.fingerprints import Identify, differences, in_policy, route_fingerprint, signal_fingerprint
from kenroute.policies.schema import Policy, Route
from kenroute.records import Json, distinct
from kenroute.router.opening import open_policy, with_models
from kenroute.signals.registry import REGISTRY, needs_of
from kenroute.signals.signal import Key
from kenroute.storage import PathLike, claim, sole_writer
from kenroute.telling import Note, OnProgress, counted, unheard

Screen = Callable[[Run, Sequence[str]], Mapping[str, str]]  # which of these routes to drop, and why
_MOST_ROWS = 512  # in a batch of conversations


def record(
    data: PathLike,
    *,
    out: PathLike,
    policy: PathLike | None = None,
    models: Supplied = None,
    retrievers: Supplied = None,
    docs: PathLike | None = None,
    grader: str | None = None,
    judge: str | None = None,
    reference: bool | str | None = None,
    signals: Sequence[str] = (),
    routes: Sequence[str] = (),
    limit: int | None = None,
    budget: float | None = None,
    confirm: Confirm | None = None,
    ray_workers: int | None = None,
    on_note: Note = unheard,
    on_progress: OnProgress = unheard,
    _screen: Screen | None = None,
    _within: Budget | None = None,
) -> Json:
    """Run the routes on a file of questions and keep signals, answers, grades and costs in the folder `out`.

    Only what the run lacks is computed. `models` and `retrievers` take LangChain objects, as ChatRouter's do.
    `reference` is a route's name, or True for the last route. Grading that is left out stays as the run has it.
    `budget` caps what this call spends, in the policy's unit; the summary counts the rows that it left `unfinished`,
    and has an `estimate` of their cost. Paid work needs `budget` or `confirm`, which is given the estimated cost and
    may refuse. With no `budget`, the cap is the accepted estimate and half as much again, or one call more.
    Returns a summary. If any call failed, the rest is stored and a KenrouteError is raised.
    """
    for name, number in (("limit", limit), ("ray_workers", ray_workers)):
        if number is not None and number < 1:
            raise InputError(f"{name} is {number}; give 1 or more")
    check_budget(budget)
    folder = Path(out)
    check_run_folder(folder, [data, policy])
    given = rows_in(Path(data), on_note)
    plan, _ = open_policy(with_models(policy, models, None, None)[0], models, retrievers, docs, needs_profile=False)
    if not any(row.outcomes for row in given):  # a logged answer has no start to check
        plan = with_twins(plan)
    with closing(Stock(models, retrievers)) as stock:
        bench = Workbench(plan, stock)
        for name in routes:
            known(name, "route", [route.name for route in plan.all_routes])
        chosen = [route for route in plan.all_routes if not routes or route.name in routes]
        keys = recorded_keys(plan, chosen, signals, len(given[:limit]))
        with sole_writer(folder):
            run = Run.open(folder) if Run(folder).journal.exists() else Run(folder)
            grading = _grading(run.grading, plan, bench.identity, grader, judge, reference)
            every = run_rows(given, plan, grading, on_note)
            del given  # a large log is held once
            rows = [*chain(*conversations_of(every))][:limit] if limit else every
            if len(chosen) > 1:
                keys = list(distinct([*keys, *varying_context(rows)]))
            generated = [route for route in chosen if any(route.name not in row.outcomes for row in rows)]
            answers = {route.name for route in generated}
            keys = [k for k in keys if REGISTRY[k.name].stage == "when" or k.scope in answers or k.name in LOGGED]
            if EMBEDDING in keys and not (EMBEDDING.name in signals or EMBEDDING in read_by(plan)):
                keys = _if_embeddable(keys, run, plan, rows, on_note)
            _adopt(run, plan, grading, generated, keys, bench.identity, on_note)

            # A search that had no documents may have some now.
            retried = [key for key in keys if key.name in signals or needs_of(key).source == "retrieval"]
            recorder = Recorder(run, bench, [route.name for route in generated], keys, retried)
            file, still = str(Path(data).resolve()), {row.key for row in every}
            rows = [with_costs(row, bench) for row in rows]
            run.set_rows(file, rows, [key for key in run.files.get(file, ()) if key in still])
            grades = Grader(recorder)
            grades.check(rows)
            screen = partial(_drop_hopeless, recorder, _screen, rows, on_note)
            screen()  # an earlier call may have ruled some out
            needed = estimate(recorder, rows)
            on_note(needed.line)
            recorder.budget = allowed(plan, needed, budget, confirm, on_note, _within)
            if ray_workers:
                from kenroute.evaluation.runs.sharding import record_sharded

                record_sharded(recorder, grades, rows, ray_workers, on_progress)
            else:
                _fill(recorder, grades, rows, screen, on_progress)
            grades.grade(run.rows)  # another grader applies to the earlier files' rows too
            still_to_spend = estimate(recorder, rows).cost if recorder.refusal else 0.0
    for line in grades.notes():
        on_note(line)
    # The budget also counts the attempts that were billed and gave nothing to store.
    spent, unfinished = max(recorder.spent, recorder.budget.spent()), 0
    if recorder.refusal:
        kept = [route for route in chosen if route in run.policy.all_routes]
        unfinished = sum(any(_is_open(run, row, route.name) for route in kept) for row in rows)
        on_note(
            f"there is no room for another call ({spent:.3g} {plan.cost_unit} is spent), so {unfinished:,} of "
            f"{len(rows):,} rows are unfinished: {recorder.refusal}. Run it again to go on"
        )
    _raise_failures(recorder.failures)
    return _summary(run, spent) | {"unfinished": unfinished, "estimate": still_to_spend}


def _fill(
    recorder: Recorder, grades: Grader, rows: Sequence[RunRow], screen: Callable[[], None], on_progress: OnProgress
) -> None:
    """Once the money is gone, the rows that need none are still finished."""
    budget, waiting = recorder.budget.per_period, deque(conversations_of(rows))
    done = screened = bought = 0
    while waiting:
        spent, size = recorder.spent, BATCH
        if budget is not None and not recorder.refusal and (recorder.routes or recorder.run.grading.judge):
            size = batch_size(budget - spent, spent, bought)
        batch: list[RunRow] = []
        count = 0
        while waiting and count < size and len(batch) < _MOST_ROWS:
            batch += waiting.popleft()
            count += 1
        recorder.record(batch)
        grades.grade(batch)
        done += len(batch)
        if recorder.spent > spent:
            bought += count
            if waiting and done >= 1.5 * screened:
                screen()
                screened = done
        on_progress(done, len(rows))


def _drop_hopeless(recorder: Recorder, screen: Screen | None, rows: Sequence[RunRow], note: Note) -> None:
    run = recorder.run
    while screen and len(run.policy.routes) > 2:
        paid = [route.name for route in run.policy.routes] if run.grading.judge else recorder.routes
        unfinished = [route for route in paid if any(_is_open(run, row, route) for row in reversed(rows))]
        if not (unfinished and (reasons := screen(run, unfinished))):
            return
        route = next(iter(reasons))  # one at a time, so that a candidate is always left
        note(f"{route} is dropped, since {reasons[route]}")
        recorder.drop([route])


def _is_open(run: Run, row: RunRow, route: str) -> bool:
    draft = run.draft(row, route)
    return draft is None or (draft.error is None and run.grade(row, route) is None)


def _if_embeddable(keys: list[Key], run: Run, policy: Policy, rows: Sequence[RunRow], note: Note) -> list[Key]:
    """Nobody asked for the embedding, so a machine that cannot fetch the embedder goes on without it."""
    try:
        if any(row.query not in run.readings[EMBEDDING] for row in rows):
            query_embedder(policy).load()
    except ModelError as error:
        note(f"the embedder is not available, so the prompt's meaning plays no part in routing: {error}")
        return [key for key in keys if key != EMBEDDING]
    return keys


def check_run_folder(folder: Path, reads: Sequence[PathLike | None]) -> None:
    journal = Run(folder).journal
    if journal.exists():
        journal.read_manifest()
    elif folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} exists and is not a run; name a new folder")
    claim(journal.files, reads, spared=journal.files)


def _grading(
    old: Grading, policy: Policy, identify: Any, grader: str | None, judge: str | None, reference: bool | str | None
) -> Grading:
    judged = (None, "judge", PAIRWISE)
    if judge and grader not in judged:
        raise InputError("a judge takes the place of the grader; give one of the two")
    if grader in judged:
        judge = judge or old.judge
        if grader and not judge:
            raise InputError("name the judge, one of the policy's models, with --judge")
    if judge:
        grader = grader or (old.grader if old.judge else "judge")
    else:
        grader = known(grader or old.grader, "grader", GRADERS)
    model = identify(known(judge, "model to judge", policy.models)).name if judge else None
    if reference is True:
        reference = policy.answering[-1].name
    route = old.reference if reference is None else reference or None
    route = route and known(route, "reference route", [one.name for one in policy.answering])
    return Grading(grader, judge, model, route, counts_wins=bool(route) and grader == PAIRWISE)


def _adopt(
    run: Run,
    policy: Policy,
    grading: Grading,
    generated: Sequence[Route],
    keys: Sequence[Key],
    identify: Identify,
    note: Note,
) -> None:
    """Make this the run's policy. Answers that it would not give are refused; such signals are read again."""
    if run.files and run.policy.cost_unit != policy.cost_unit:
        raise InputError(f"{run.folder} counts costs in {run.policy.cost_unit}; keep that unit, or use another --out")
    for route in policy.all_routes:
        answered = any(not draft.error for draft in run.drafts[route.name].values())
        now = route_fingerprint(policy, route, identify if answered or route in generated else None)
        changes = differences(run.routes.get(route.name, {}), now)
        if changes.pop("price", None) and any(draft.has_fixed_cost for draft in run.drafts[route.name].values()):
            note(f"route {route.name} has answers that were stored without their tokens; they keep their old cost")
        if answered and changes:
            raise InputError(
                f"{run.folder} holds answers of route '{route.name}' made with {' and '.join(changes.values())}. "
                "Undo the change, give the route a new name, or record into another --out"
            )
        run.routes[route.name] = now
    checked = [key for key in distinct([*run.signals, *keys]) if in_policy(policy, key)]
    prints = {key: signal_fingerprint(policy, key, identify) for key in checked}
    stale = {key: changes for key in checked if (changes := differences(run.signals.get(key, {}), prints[key]))}
    if stale:
        why = " and ".join(distinct(phrase for changes in stale.values() for phrase in changes.values()))
        note(f"{', '.join(map(str, stale))}: recorded with {why}, so the old values are dropped")
    run.forget(list(stale))
    run.policy, run.grading = policy, grading
    run.signals |= prints
    run.save_manifest()
    run.use(policy)


def _raise_failures(failures: Sequence[tuple[str, KenrouteError]]) -> None:
    if failures:
        counts, first = Counter(what for what, _ in failures), dict(reversed(failures))
        story = "; ".join(f"{what} failed on {counted(n, 'row')} ({first[what]})" for what, n in counts.most_common(3))
        raise KenrouteError(
            f"{story}. All else is stored, and none of this is graded: record again to retry it",
            retryable=any(error.retryable for _, error in failures),
        )


def _summary(run: Run, spent: float) -> Json:
    routes, rows = {}, run.rows
    for route in run.policy.all_routes:
        drafts = [draft for row in rows if (draft := run.draft(row, route.name))]
        grades = [grade for row in rows if (grade := run.grade(row, route.name)) is not None]
        costs = [sum(draft.work.values()) for draft in drafts if not draft.error]
        routes[route.name] = {
            "answered": len(costs),
            "unsupported": next((str(draft.error) for draft in drafts if draft.error), None),
            "graded": len(grades),
            run.grading.measure: sum(grades) / len(grades) if grades else None,
            "mean_cost": sum(costs) / len(costs) if costs else None,
        }
    unit = run.policy.cost_unit
    return {"rows": len(rows), "measure": run.grading.measure, "routes": routes, "spent": spent, "unit": unit}
