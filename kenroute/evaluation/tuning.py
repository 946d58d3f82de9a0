"""`tune`: from logs or questions to a policy and its report, by `import`, `record` and `sweep`."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.logs.entries import Record
from kenroute.evaluation.logs.importing import import_logs, paths_of
from kenroute.evaluation.logs.pools import NO_URL, Pool
from kenroute.evaluation.questions.outcomes import UNNAMED
from kenroute.evaluation.recording import record
from kenroute.evaluation.runs.grades import PAIRWISE
from kenroute.evaluation.runs.prices import read_prices
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.compatibility import MIN_QUESTIONS
from kenroute.evaluation.search.targets import Target
from kenroute.evaluation.sweeping import sweep
from kenroute.models.prices import Price
from kenroute.models.providers import label_of
from kenroute.policies.loading import load_policy, parse_policy, save_policy
from kenroute.textfiles import counted

PathLike = str | os.PathLike[str]
Note = Callable[[str], None]
LIMIT = 30_000  # rows; more would add little to a fit, and much to the bill
_ENOUGH = 0.95  # of the rows; with fewer, the failures are an outage and not a few hard prompts
_NUMBER = re.compile(r"-?[\d,]*\.?\d+")


@dataclass
class _Setup:
    policy: Record
    names: dict[str, set[str]]  # by route: the names under which a log may hold its answers
    baseline: str | None
    judge: str | None
    prices: dict[str, Price]  # those that overrule the log's costs

    def outcome(self, row: Record, route: str) -> Record | None:
        return next((found for name, found in row.get("outcomes", {}).items() if name in self.names[route]), None)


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
    rows_file, candidates = folder / "rows.jsonl", folder / "candidates.yaml"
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
        setup = _from_policy(pool, policy, given, baseline, judge)
    else:
        setup = _from_models(pool, models, without, url, api_key_env, given, baseline, judge)
    checked = parse_policy(setup.policy, folder, "the models", needs_profile=False)
    save_policy(checked, candidates, "The candidates that `kenroute tune` compared. It writes this file on every run.")
    grading = _grading(rows, setup, grader, on_note)
    _describe(rows, setup, on_note)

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


def _from_models(
    pool: Pool,
    models: Sequence[str],
    without: Sequence[str],
    url: str | None,
    api_key_env: str | None,
    prices: Mapping[str, Price],
    baseline: str | None,
    judge: str | None,
) -> _Setup:
    pool.add_logged(without)
    base = pool.candidates[0] if len(pool.candidates) == 1 else None
    for name in models:
        pool.add(name)
    if baseline:
        base = pool.add(baseline)
    if len(pool.candidates) < 2:
        held = f"only {pool.candidates[0]}" if pool.candidates else "no model"
        raise InputError(f"the rows name {held}; add models to compare with --model, such as --model gpt-5-mini")
    judge = judge and pool.add(judge, as_candidate=False)
    if url:
        pool.use_gateway(url, api_key_env)
    pool.check_servers(judge)
    taken = pool.set_prices(prices)
    policy = pool.policy()
    names = {label_of(name): {name} for name in pool.candidates}
    names = {route["name"]: names[route["name"]] for route in policy["routes"]}
    return _Setup(policy, names, base and label_of(base), judge and label_of(judge), taken)


def _from_policy(
    pool: Pool, path: PathLike, prices: Mapping[str, Price], baseline: str | None, judge: str | None
) -> _Setup:
    given = load_policy(path, needs_profile=False)
    policy = {key: value for key, value in given.to_dict().items() if key != "certificate"}
    spellings = {key: {key, spec.model_name or key} for key, spec in given.models.items()}
    names = {route.name: {route.name} | spellings[route.model] for route in given.routes}
    logged = [route for route in names if names[route] & pool.logged.keys()]
    base = logged[0] if len(logged) == 1 else None
    if baseline:
        spelt = pool.known(baseline, set().union(*names.values()), "baseline")
        base = spelt if spelt in names else next(route for route in names if spelt in names[route])
    if judge:
        judge = next((key for key in spellings if judge in spellings[key]), judge)
    if judge and judge not in spellings:
        judge = pool.add(judge, as_candidate=False)
        pool.check_servers(judge)
        pool.set_prices(prices)
        policy["models"][label_of(judge)], judge = pool.models[judge], label_of(judge)
    taken = {key: prices[name] for key in spellings for name in sorted(spellings[key]) if name in prices}
    for key, price in taken.items():
        policy["models"][key]["price"] = price.model_dump(exclude_none=True)
    return _Setup(policy, names, base, judge, taken)


def _grading(rows: Sequence[Record], setup: _Setup, grader: str | None, note: Note) -> dict[str, Any]:
    """By logged grades and gold answers if most rows have them, and otherwise against the baseline's answers."""
    if grader and setup.judge:
        raise InputError("a judge takes the place of the grader; give one of the two")
    waiting = [row for row in rows if not all("correct" in (setup.outcome(row, r) or ()) for r in setup.names)]
    golds = [row["answers"] for row in waiting if row["answers"]]
    if len(waiting) - len(golds) > len(rows) / 2:
        held = {route: sum(setup.outcome(row, route) is not None for row in rows) for route in setup.names}
        reference = setup.baseline or max(reversed(held), key=lambda route: held[route])
        how = f"{setup.judge} judges each answer beside" if setup.judge else "each answer's words are matched with"
        note(f"grading: there are no gold answers, so {how} that of {reference}")
        return {
            "reference": reference,
            "judge": setup.judge,
            "grader": PAIRWISE if setup.judge else grader or "contains",
        }
    if setup.judge:
        grader = PAIRWISE if any(UNNAMED in row["outcomes"] for row in rows) else "judge"
    elif not grader:  # a worked sum holds many numbers, and `contains` would take any of them
        grader = "number" if golds and all(_NUMBER.fullmatch(one) for gold in golds for one in gold) else "contains"
    ways = []
    if any("correct" in outcome for row in rows for outcome in row["outcomes"].values()):
        ways.append("by the log's own grades")
    if golds:
        ways.append(f"against the gold answers, by {setup.judge or repr(grader)}")
    note(f"grading: {', and where it has none '.join(ways)}")
    return {"reference": False, "judge": setup.judge, "grader": grader}


def _describe(rows: Sequence[Record], setup: _Setup, note: Note) -> None:
    """Say where prompts will go before any is sent."""
    routes = {route["name"]: route["model"] for route in setup.policy["routes"]}
    for name, model in (routes | ({f"the judge, {setup.judge}": setup.judge} if setup.judge else {})).items():
        held = sum(setup.outcome(row, name) is not None for row in rows) if name in routes else 0
        entry = setup.policy["models"][model]
        if held < len(rows) and entry.get("url") != NO_URL:
            logged = f"{held:,} of {len(rows):,} answers are in the log; the rest come" if held else "answers come"
            note(f"{name}: {logged} from {entry.get('url', 'this machine')}")
