"""`tune`: from logs or questions to a policy and its report, by `import`, `record` and `sweep`."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kenroute.cascades.spending.budget import Budget
from kenroute.errors import Cancelled, InputError, KenrouteError
from kenroute.evaluation.edits import read_edits
from kenroute.evaluation.fitting.selection import MIN_ROWS
from kenroute.evaluation.folders import (
    CANDIDATES,
    CANDIDATES_HEADER,
    POLICY,
    ROWS,
    RUN,
    SWEEP,
    TUNE_FILES,
    claim_folder,
)
from kenroute.evaluation.recording import check_run_folder, record
from kenroute.evaluation.reports.headline import ENOUGH
from kenroute.evaluation.runs.prices import Prices, price_file, read_prices
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.runs.spending import check_budget
from kenroute.evaluation.search.compatibility import MIN_QUESTIONS
from kenroute.evaluation.search.targets import Target
from kenroute.evaluation.sources.logs.importing import import_logs, paths_of
from kenroute.evaluation.sweeping import sweep_into, swept_rows
from kenroute.evaluation.tuning.pools import NO_URL, Pool
from kenroute.evaluation.tuning.screening import hopeless
from kenroute.evaluation.tuning.setups import Setup, check_prices, describe, from_models, from_policy, grading_for
from kenroute.models.shutdowns import ending_note
from kenroute.policies.loading import load_policy, locate, parse_policy, save_policy
from kenroute.records import Json
from kenroute.storage import PathLike, output, sole_writer
from kenroute.telling import Note, OnProgress, counted, unheard

LIMIT = 30_000  # rows; more would add little to a fit, and much to the bill
_NEEDED = f"{MIN_ROWS} at least, and about {ENOUGH} for a clear verdict"
_COMPLETE = 0.95  # of the rows; with fewer, the failures are an outage and not a few hard prompts


def tune(
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    policy: PathLike | None = None,
    models: Sequence[str] = (),
    without: Sequence[str] = (),
    url: str | None = None,
    api_key_env: str | None = None,
    prices: Prices | None = None,
    baseline: str | None = None,
    judge: str | None = None,
    grader: str | None = None,
    score: str | None = None,
    pass_mark: float | None = None,
    budget: float | None = None,
    limit: int = LIMIT,
    min_accuracy: float | None = None,
    max_cost: float | str | None = None,
    escalate_share: float | None = None,
    max_abstain: float | None = None,
    max_error: float | None = None,
    max_loss: float | None = None,
    must_stream: bool = False,
    delta: float = 0.1,
    keep_routes: bool = False,
    confirm: Callable[[float], bool] | None = None,
    on_note: Note = unheard,
    on_progress: Callable[[str, int, int], None] = unheard,
    _within: Budget | None = None,
    _is_pool: bool = False,
) -> Json:
    """Write policy.yaml and report.html into the folder `out`, from logs or question files. Returns what `sweep` does.

    The candidates are the log's models and `models`, or else the routes of `policy`. Only answers that neither the log
    nor `out` holds are paid for, up to `budget` dollars. Paid work needs that, or `confirm`, as in `record`.
    With no target, the policy is the cheapest that is as good as the baseline, or within `max_loss` points of it.
    """
    folder, models = Path(out), [models] if isinstance(models, str) else models
    if policy and (models or without or url):
        raise InputError("--policy names the models itself; leave out --model, --without and --url")
    if api_key_env and not url:
        raise InputError("--api-key-env names the key for --url; give that too")
    check_budget(budget)
    bounds = (min_accuracy, max_cost, escalate_share, max_abstain, max_error)
    target = Target.parse(*bounds, delta, keep_routes, True, max_loss, must_stream)
    given = read_prices(prices) if prices else {}
    rows_file, candidates, run = folder / ROWS, folder / CANDIDATES, folder / RUN
    reads = [*paths_of(data), price_file(prices)]
    if policy:
        reads += [locate(policy), load_policy(policy, needs_profile=False).gate.profile]
    with sole_writer(folder):
        check_run_folder(run, reads)
        claim_folder(folder, TUNE_FILES, reads, on_note)
        edits = read_edits(folder)
        import_logs(
            paths_of(data),
            out=rows_file,
            model=baseline and baseline.partition("@http")[0],
            score=score,
            pass_mark=pass_mark,
            limit=limit,
            reads_text=True,
            besides=[run, *(folder / name for name in TUNE_FILES)],
            on_note=on_note,
            on_progress=partial(on_progress, "importing"),
        )
        rows = _outline(rows_file)
        if len(rows) < MIN_QUESTIONS:
            raise InputError(f"{counted(len(rows), 'row')} can be used, and tuning takes {_NEEDED}; add more")
        pool = Pool(rows, on_note, edits)
        if policy:
            setup = from_policy(pool, load_policy(policy, needs_profile=False), given, baseline, judge)
        else:
            setup = from_models(pool, models, without, url, api_key_env, given, baseline, judge)
        if pool.unfillable:
            lack = "the answer of a model whose provider is not known, or the cost of one with no price"
            on_note(f"left out rows that lack {lack}: {len(pool.unfillable):,}")
            with output(rows_file) as draft, rows_file.open("rb") as old, draft.open("wb") as new:
                new.writelines(line for number, line in enumerate(old) if number not in pool.unfillable)
            rows = _outline(rows_file)
        setup.policy["models"] = edits.applied_to_models(setup.policy["models"])
        checked = parse_policy(setup.policy, folder, "the models", needs_profile=False)
        check_prices(rows, setup, checked)
        with output(candidates, SWEEP) as draft:
            save_policy(checked, draft, f"{CANDIDATES_HEADER} It writes this file on every run.")
        grading = grading_for(rows, setup, grader, on_note)
        describe(rows, setup, on_note)
        _check_enough(rows, setup, on_note)

        if (_is_pool or not policy) and not keep_routes:
            grading["_screen"] = partial(hopeless, setup.baseline)
        grading["_within"] = _within
        recording = partial(record, rows_file, out=run, policy=candidates, budget=budget, confirm=confirm, **grading)
        spent, unfinished = _record(recording, run, on_note, partial(on_progress, "recording"))
        notes: list[str] = []
        table = swept_rows(run, setup.prices or None, setup.baseline, True, notes, pool.outdated)
        found = sweep_into(folder, table, target, notes, partial(on_progress, "sweeping"))
    written = load_policy(folder / POLICY).to_dict()["models"]
    found["notes"] += filter(None, (ending_note(entry) for entry in written.values()))
    if unplaced := [name for name, entry in written.items() if entry.get("url") == NO_URL]:
        found["notes"].append(
            f"the provider of {', '.join(unplaced)} is not known: before serving, put the `url` into policy.yaml, "
            "or tune again with --url or --model NAME@URL"
        )
    return found | {"spent": spent, "unfinished": unfinished}


def _check_enough(rows: Sequence[Json], setup: Setup, note: Note) -> None:
    """Before anything is bought."""
    count = len({row["conversation_id"] or number for number, row in enumerate(rows)})
    held = counted(count, "conversation" if count < len(rows) else "row")
    is_paid = setup.judge or any(setup.outcome(row, route) is None for row in rows for route in setup.names)
    if count < (MIN_ROWS if is_paid else MIN_QUESTIONS):
        raise InputError(f"nothing was spent. {held} are too few: tuning takes {_NEEDED}. Add more, or raise --limit")
    if count < ENOUGH:
        note(f"{held} are few: it takes about {ENOUGH} to see a change of three points, and {9 * ENOUGH:,} to see one")


def _record(recording: Callable[..., Any], run: Path, note: Note, advance: OnProgress) -> tuple[float | None, int]:
    """What was spent, if no call failed, and how many rows the budget left unfinished.

    Real traffic has a few prompts that some model always refuses.
    """
    try:
        summary = recording(on_note=note, on_progress=advance)
    except KenrouteError as error:
        if isinstance(error, InputError | Cancelled) or _complete_share(run) < _COMPLETE:
            raise
        note(str(error))
        return None, 0
    if summary["unfinished"] and summary["rows"] - summary["unfinished"] < MIN_QUESTIONS:
        raise KenrouteError(
            f"no policy was written, since the budget covers too few rows. The rest would cost about "
            f"{summary['estimate']:.3g} {summary['unit']}; give a larger --budget, or a --limit"
        )
    return summary["spent"], summary["unfinished"]


def _complete_share(folder: Path) -> float:
    try:
        run = Run.open(folder)
    except KenrouteError:
        return 0.0
    routes = [route.name for route in run.policy.all_routes]
    return sum(all(run.grade(row, route) is not None for route in routes) for row in run.rows) / max(1, len(run.rows))


def _outline(path: Path) -> list[Json]:
    """Each row's gold answers and outcomes, without the long texts."""
    rows = []
    with path.open(encoding="utf-8", newline="\n") as file:
        for row in map(json.loads, file):
            for outcome in row.get("outcomes", {}).values():
                outcome.pop("answer", None)
            defaults: Json = {"answers": [], "outcomes": {}, "conversation_id": ""}
            rows.append({name: row.get(name, default) for name, default in defaults.items()})
    return rows
