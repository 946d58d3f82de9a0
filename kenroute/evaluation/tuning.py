"""`tune`: from logs or questions to a policy and its report, by `import`, `record` and `sweep`."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.intake.pools import NO_URL, Pool
from kenroute.evaluation.intake.setups import describe, from_models, from_policy, grading_for
from kenroute.evaluation.logs.entries import Record
from kenroute.evaluation.logs.importing import TUNED, import_logs, paths_of
from kenroute.evaluation.recording import record
from kenroute.evaluation.runs.prices import read_prices
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.compatibility import MIN_QUESTIONS
from kenroute.evaluation.search.targets import Target
from kenroute.evaluation.sweeping import sweep
from kenroute.policies.loading import load_policy, parse_policy, save_policy
from kenroute.storage import replacing
from kenroute.textfiles import counted

PathLike = str | os.PathLike[str]
Note = Callable[[str], None]
LIMIT = 30_000  # rows; more would add little to a fit, and much to the bill
_ENOUGH = 0.95  # of the rows; with fewer, the failures are an outage and not a few hard prompts


def tune(
    data: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    policy: PathLike | None = None,
    models: Sequence[str] = (),
    without: Sequence[str] = (),
    url: str | None = None,
    api_key_env: str | None = None,
    prices: PathLike | Mapping[str, Any] | None = None,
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
    delta: float = 0.1,
    keep_routes: bool = False,
    confirm: Callable[[float], bool] | None = None,
    on_note: Note = lambda text: None,
    on_progress: Callable[[str, int, int], None] = lambda step, done, total: None,
) -> dict[str, Any]:
    """Write policy.yaml and report.html into the folder `out`, from logs or question files. Returns what `sweep` does.

    The candidates are the log's models and `models`, or else the routes of `policy`. Only answers that neither the log
    nor `out` holds are paid for, up to `budget` dollars. `confirm` is given their estimated cost, and may refuse.
    With no target, the policy is the cheapest that is as good as the baseline.
    """
    folder, models = Path(out), [models] if isinstance(models, str) else models
    _check(folder, budget, bool(policy and (models or without or url)), bool(api_key_env and not url))
    # A mistake in the target should not wait until the answers are paid for.
    Target(min_accuracy, _number(max_cost), escalate_share, max_abstain, max_error)
    given = read_prices(prices) if prices else {}
    rows_file, candidates = folder / "imported.jsonl", folder / TUNED
    import_logs(
        paths_of(data),
        out=rows_file,
        model=baseline and baseline.partition("@http")[0],
        score=score,
        pass_mark=pass_mark,
        limit=limit,
        reads_text=True,
        on_note=on_note,
        on_progress=partial(on_progress, "importing"),
    )
    rows = _outline(rows_file)
    if len(rows) < MIN_QUESTIONS:
        raise InputError(
            f"{counted(len(rows), 'row')} can be used, and tuning takes {MIN_QUESTIONS} at least; add more"
        )
    pool = Pool(rows, on_note)
    if policy:
        setup = from_policy(pool, policy, given, baseline, judge)
    else:
        setup = from_models(pool, models, without, url, api_key_env, given, baseline, judge)
    if pool.unfillable:
        on_note(f"left out rows that lack the answer of a model whose provider is not known: {len(pool.unfillable):,}")
        with rows_file.open("rb") as old, replacing(rows_file) as new:
            new.writelines(line for number, line in enumerate(old) if number not in pool.unfillable)
        rows = _outline(rows_file)
    checked = parse_policy(setup.policy, folder, "the models", needs_profile=False)
    save_policy(checked, candidates, "The candidates that `kenroute tune` compared. It writes this file on every run.")
    grading = grading_for(rows, setup, grader, on_note)
    describe(rows, setup, on_note)

    recording = partial(record, rows_file, out=folder / "run", policy=candidates, **grading)
    if confirm:
        estimate = recording(budget=0.0, on_progress=partial(on_progress, "reading"))["estimate"]
        if estimate and not confirm(estimate):
            raise KenrouteError("nothing was spent. To spend less, give --budget or --limit")
    spent = _record(recording, folder / "run", budget, on_note, partial(on_progress, "recording"))
    found = sweep(
        folder / "run",
        out=folder,
        baseline=setup.baseline,
        prices=setup.prices or None,
        match=True,
        min_accuracy=min_accuracy,
        max_cost=max_cost,
        escalate_share=escalate_share,
        max_abstain=max_abstain,
        max_error=max_error,
        delta=delta,
        keep_routes=keep_routes,
        on_progress=partial(on_progress, "sweeping"),
    )
    written = load_policy(folder / "policy.yaml").to_dict()["models"]
    if unplaced := [name for name, entry in written.items() if entry.get("url") == NO_URL]:
        found["notes"].append(
            f"the provider of {', '.join(unplaced)} is not known: before serving, put the `url` into policy.yaml, "
            "or tune again with --url or --model NAME@URL"
        )
    return found | {"spent": spent}


def _record(
    recording: Callable[..., Any], run: Path, budget: float | None, note: Note, advance: Callable[[int, int], None]
) -> float | None:
    """What was spent, if no call failed. Real traffic has a few prompts that some model always refuses."""
    try:
        summary = recording(budget=budget, on_note=note, on_progress=advance)
    except KenrouteError as error:
        if isinstance(error, InputError) or _complete_share(run) < _ENOUGH:
            raise
        note(str(error))
        return None
    if summary["unfinished"] and summary["rows"] - summary["unfinished"] < MIN_QUESTIONS:
        raise KenrouteError(
            f"no policy was written, since the budget covers too few rows. The rest would cost about "
            f"{summary['estimate']:.3g} {summary['unit']}; give a larger --budget, or a --limit"
        )
    return summary["spent"]


def _complete_share(folder: Path) -> float:
    try:
        run = Run.open(folder)
    except KenrouteError:
        return 0.0
    routes = [route.name for route in run.policy.all_routes]
    return sum(all(run.grade(row, route) is not None for route in routes) for row in run.rows) / max(1, len(run.rows))


def _check(folder: Path, budget: float | None, has_both: bool, has_lone_key: bool) -> None:
    if has_both:
        raise InputError("--policy names the models itself; leave out --model, --without and --url")
    if has_lone_key:
        raise InputError("--api-key-env names the key for --url; give that too")
    if budget is not None and not 0 <= budget < math.inf:
        raise InputError(f"budget is {budget:g}; give dollars, 0 or more")
    if folder.is_file():
        raise InputError(f"{folder} is a file; name a folder")
    if (folder / "policy.yaml").exists() and not (folder / "sweep.json").exists():
        raise InputError(f"{folder} holds a policy.yaml of your own, which would be replaced; name another folder")


def _number(max_cost: float | str | None) -> float | None:
    try:
        return None if max_cost is None else float(str(max_cost).strip().removesuffix("%"))
    except ValueError:
        raise InputError(f"max_cost is {max_cost!r}; give a mean cost, or a share such as 60%") from None


def _outline(path: Path) -> list[Record]:
    """Each row's gold answers and outcomes, without the long texts."""
    rows = []
    with path.open(encoding="utf-8", newline="\n") as file:
        for row in map(json.loads, file):
            for outcome in row.get("outcomes", {}).values():
                outcome.pop("answer", None)
            rows.append({"answers": row.get("answers", []), "outcomes": row.get("outcomes", {})})
    return rows
