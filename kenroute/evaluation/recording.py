"""`record`: every route on every question, into a run that can be resumed and extended."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kenroute.cascades.costs import unpriced
from kenroute.errors import InputError, KenrouteError, suggest
from kenroute.evaluation.questions.rows import Row, read_rows
from kenroute.evaluation.runs.entries import is_priceable
from kenroute.evaluation.runs.filling import BATCH, Recorder
from kenroute.evaluation.runs.grades import Grader
from kenroute.evaluation.runs.run import Grading, Run, RunRow
from kenroute.grading.words import GRADERS, ungradable
from kenroute.measures.case import Case
from kenroute.policies.checks import why_unsuited
from kenroute.policies.fingerprints import Identify, differences, in_policy, route_fingerprint, signal_fingerprint
from kenroute.policies.schema import Policy, Route
from kenroute.queries import parse_query
from kenroute.records import Usage
from kenroute.router.pipeline import Pipeline
from kenroute.signals.evidence import AnswerGeometry
from kenroute.signals.profile import Profile
from kenroute.signals.registry import REGISTRY, STUDIED, raw_signal
from kenroute.signals.signal import Key, Signal
from kenroute.storage import digest, sole_writer
from kenroute.textfiles import counted

PathLike = str | os.PathLike[str]
Note = Callable[[str], None]
_SAMPLE = 32  # rows from which the spend is estimated


def record(
    data: PathLike,
    *,
    out: PathLike,
    policy: PathLike | None = None,
    models: Mapping[str, Any] | None = None,
    retrievers: Mapping[str, Any] | None = None,
    docs: PathLike | None = None,
    grader: str | None = None,
    judge: str | None = None,
    reference: bool | str | None = None,
    signals: Sequence[str] = (),
    routes: Sequence[str] = (),
    limit: int | None = None,
    ray_workers: int | None = None,
    on_note: Note = lambda text: None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Run the routes on a file of questions and keep signals, answers, grades and costs in the folder `out`.

    Only what the run lacks is computed. `models` and `retrievers` take LangChain objects, as ChatRouter's do.
    `reference` is a route's name, or True for the last route. Grading that is left out stays as the run has it.
    Returns a summary. If any call failed, the rest is stored and a KenrouteError is raised.
    """
    for name, number in (("limit", limit), ("ray_workers", ray_workers)):
        if number is not None and number < 1:
            raise InputError(f"{name} is {number}; give 1 or more")
    given, folder = read_rows(Path(data)), Path(out)
    pipeline = Pipeline.open(policy, models=models, retrievers=retrievers, docs=docs, needs_profile=False)
    with closing(pipeline):
        plan, identify = pipeline.policy, pipeline.bench.identity
        for name in routes:
            _known(name, "route", [route.name for route in plan.routes])
        chosen = [route for route in plan.routes if not routes or route.name in routes]
        keys = recorded_keys(plan, chosen, signals)
        _check_folder(folder)
        with sole_writer(folder):
            run = Run.open(folder) if Run(folder).journal.exists() else Run(folder)
            grading = _grading(run.grading, plan, identify, grader, judge, reference)
            every = _run_rows(given, plan, grading, on_note)
            rows = every[:limit]
            generated = [route for route in chosen if any(route.name not in row.outcomes for row in rows)]
            answers = {route.name for route in generated}
            keys = [key for key in keys if REGISTRY[key.name].stage == "when" or key.scope in answers]
            _adopt(run, plan, grading, generated, keys, identify, on_note)

            # A search that had no documents may have some now.
            retried = [key for key in keys if key.name in signals or raw_signal(key.name).needs.source == "retrieval"]
            recorder = Recorder(run, pipeline.bench, [route.name for route in generated], keys, retried)
            grades = Grader(run, pipeline.bench, recorder.supplier.price)
            file, still = str(Path(data).resolve()), {row.key for row in every}
            rows = [_with_costs(row, plan, recorder) for row in rows]
            run.set_rows(file, rows, [key for key in run.files.get(file, ()) if key in still])
            for warning in dict.fromkeys(w for route in chosen for w in unpriced(pipeline.policy, route.model)):
                on_note(warning)
            on_note(_estimate(recorder, rows))
            if ray_workers:
                from kenroute.evaluation.runs.sharding import record_sharded

                record_sharded(recorder, rows, keys, retried, ray_workers, on_progress)
            else:
                for start in range(0, len(rows), BATCH):
                    recorder.record(rows[start : start + BATCH])
                    grades.grade(rows[start : start + BATCH])
                    on_progress(min(start + BATCH, len(rows)), len(rows))
            grades.grade(run.rows)  # another grader applies to the earlier files' rows too
    _raise_failures([*recorder.failures, *(("the judge", error) for error in grades.failures.values())])
    return _summary(run, recorder.spent + grades.spent)


def recorded_keys(policy: Policy, routes: Sequence[Route], asked: Sequence[str]) -> list[Key]:
    """The everyday signals that come at little cost, those that the policy reads, and those asked for."""
    signals = {name: signal for name, signal in REGISTRY.items() if isinstance(signal, Signal)}
    for name in asked:
        _known(name, "signal to record", [*signals, "all"])
    wanted = set(signals) if "all" in asked else set(asked)
    for name, signal in signals.items():
        if signal.needs.source != "extra" and name not in STUDIED and signal.needs is not AnswerGeometry:
            wanted.add(name)
    if "structured" not in asked:
        wanted.discard("structured")  # the same on every row of most runs
    # GLU holds every layer's state for every token, so it is kept only where the policy verifies by it or may.
    if any({"glu", "answer_confidence"} & set(route.verify.names()) for route in routes):
        wanted.add("glu")
    keys, read = [], _read_by(policy)
    for route in routes:
        for name, signal in signals.items():
            if not why_unsuited(policy, route, signal) and (name in wanted or policy.key(name, route) in read):
                keys.append(policy.key(name, route))
    for name in asked:
        if name != "all" and all(key.name != name for key in keys):
            raise InputError(f"{name} suits none of these routes (it may need a local model or passages); leave it out")
    return list(dict.fromkeys(keys))


def _read_by(policy: Policy) -> set[Key]:
    """What the policy's conditions name, and what its profile, if it has one yet, computes them from."""
    keys = {policy.key(name, route) for route in policy.routes for name in route.signal_names}
    keys |= {Key("kl_map", key.scope) for key in keys if key.name == "kl_signature"}
    if policy.gate.profile and policy.gate.profile.is_file():
        heads = Profile.load(policy.gate.profile).heads
        keys |= {one for key in keys if key in heads for one in heads[key].inputs}
    return keys


def _known(name: str, what: str, valid: Iterable[str]) -> str:
    if name not in (names := list(valid)):
        raise InputError(f"unknown {what} '{name}'; {suggest(name, names)}")
    return name


def _check_folder(folder: Path) -> None:
    if folder.is_file() or (
        folder.is_dir() and not Run(folder).journal.exists() and any(p.name[0] != "." for p in folder.iterdir())
    ):
        raise InputError(f"{folder} exists and is not a run; name a new folder")


def _grading(
    old: Grading, policy: Policy, identify: Any, grader: str | None, judge: str | None, reference: bool | str | None
) -> Grading:
    if judge and grader not in (None, "judge"):
        raise InputError("a judge takes the place of the grader; give one of the two")
    if grader in (None, "judge"):
        judge = judge or old.judge
        if grader and not judge:
            raise InputError("name the judge, one of the policy's models, with --judge")
    grader = "judge" if judge else _known(grader or old.grader, "grader", GRADERS)
    model = identify(_known(judge, "model to judge", policy.models)).name if judge else None
    if reference is True:
        reference = policy.routes[-1].name
    route = old.reference if reference is None else reference or None
    return Grading(grader, judge, model, route and _known(route, "reference route", [r.name for r in policy.routes]))


def _run_rows(given: Sequence[Row], policy: Policy, grading: Grading, note: Note) -> list[RunRow]:
    """The rows that can be graded. The others are named, and cost nothing."""
    names = [route.name for route in policy.routes]
    rows, skipped, repeats = [], [], Counter[str]()
    for row in given:
        outcomes = {name: asdict(logged) for name, logged in row.outcomes.items() if name in names}
        if why := row.error or _ungradable(row, outcomes, names, grading):
            skipped.append(why)
            continue
        query = parse_query(row.query, row.documents)
        messages = [message.to_openai() for message in query.messages]
        documents = None if query.documents is None else [asdict(passage) for passage in query.documents]
        name = digest([messages, documents])
        repeats[name] += 1
        key = f"{name}-{repeats[name]}"
        rows.append(RunRow(key, name, row.id, messages, documents, list(row.answers), row.set, outcomes))
    strangers = sorted({name for row in given for name in row.outcomes} - set(names))
    if strangers:
        note(f"the policy has no route '{strangers[0]}', so its outcomes are ignored; {suggest(strangers[0], names)}")
    if not rows:
        raise InputError(f"none of the {len(given):,} rows can be used. {skipped[0]}")
    if skipped:
        note(f"{len(skipped):,} of {len(given):,} rows are left out:")
        for why in skipped[:10]:
            note(f"  {why}")
        if len(skipped) > 10:
            note("  ...")
    return rows


def _ungradable(row: Row, outcomes: Mapping[str, Any], routes: Sequence[str], grading: Grading) -> str | None:
    if grading.reference:
        bare = [name for name, logged in outcomes.items() if logged["answer"] is None]
        why = f"agreement needs the text of outcomes.{bare[0]}; add its `answer`" if bare else None
    elif all(outcomes.get(name, {}).get("correct") is not None for name in routes):
        why = None
    else:
        why = ungradable(grading.grader, row.answers)
    return why and f"line {row.line}: {why}"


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
    for route in policy.routes:
        answered = any(not draft.error for draft in run.drafts[route.name].values())
        now = route_fingerprint(policy, route, identify if answered or route in generated else None)
        changes = differences(run.routes.get(route.name, {}), now)
        if changes.pop("price", None) and any(not (d.error or d.spent) for d in run.drafts[route.name].values()):
            note(f"route {route.name} has answers that were stored without their tokens; they keep their old cost")
        if answered and changes:
            raise InputError(
                f"{run.folder} holds answers of route '{route.name}' made with {' and '.join(changes.values())}. "
                "Undo the change, give the route a new name, or record into another --out"
            )
        run.routes[route.name] = now
    checked = [key for key in dict.fromkeys([*run.signals, *keys]) if in_policy(policy, key)]
    prints = {key: signal_fingerprint(policy, key, identify) for key in checked}
    stale = {key: changes for key in checked if (changes := differences(run.signals.get(key, {}), prints[key]))}
    if stale:
        why = " and ".join(dict.fromkeys(phrase for changes in stale.values() for phrase in changes.values()))
        note(f"{', '.join(map(str, stale))}: recorded with {why}, so the old values are dropped")
    run.forget(list(stale))
    run.policy, run.grading = policy, grading
    run.signals |= prints
    run.save_manifest()
    run.use(policy)


def _with_costs(row: RunRow, policy: Policy, recorder: Recorder) -> RunRow:
    """Tokens are priced when they are read. A logged outcome that this cannot be done for gets its cost now."""
    outcomes = {}
    for route, logged in row.outcomes.items():
        model, cost = policy.route(route).model, logged["cost"]
        has_tokens = logged["input_tokens"] is not None and logged["output_tokens"] is not None
        estimated = cost is None and not has_tokens
        if estimated:
            cost = recorder.supplier.estimate(route, Case(row.parsed()))
        elif cost is None and not is_priceable(policy, model):
            cost = recorder.supplier.price(model, Usage(logged["input_tokens"], logged["output_tokens"]))
        known = {name: value for name, value in logged.items() if value is not None or name in ("correct", "answer")}
        outcomes[route] = known | {"cost": cost, "estimated": estimated}
    return replace(row, outcomes=outcomes)


def _estimate(recorder: Recorder, rows: Sequence[RunRow]) -> str:
    counts, cost = {}, 0.0
    for route in recorder.routes:
        todo = recorder.unanswered(rows, route)
        sample = [Case(row.parsed()) for row in todo[:: max(1, len(todo) // _SAMPLE)]]
        refusals = recorder.supplier.admit(route, sample) if sample else []
        if taken := [case for case, refusal in zip(sample, refusals, strict=True) if refusal is None]:
            counts[route] = len(todo)
            cost += sum(recorder.supplier.estimate(route, case) for case in taken) * len(todo) / len(sample)
    if not counts:
        return f"{len(rows):,} rows; no answer is left to generate"
    answers = ", ".join(f"{count:,} by {route}" for route, count in counts.items())
    judge = ", and the judge's calls" if recorder.run.grading.judge else ""
    unit = recorder.run.policy.cost_unit
    return f"{len(rows):,} rows; answers to generate: {answers}; up to about {cost:.3g} {unit}{judge}"


def _raise_failures(failures: Sequence[tuple[str, KenrouteError]]) -> None:
    if failures:
        counts, first = Counter(what for what, _ in failures), dict(reversed(failures))
        story = "; ".join(f"{what} failed on {counted(n, 'row')} ({first[what]})" for what, n in counts.most_common(3))
        raise KenrouteError(
            f"{story}. All else is stored, and none of this is graded: record again to retry it",
            retryable=any(error.retryable for _, error in failures),
        )


def _summary(run: Run, spent: float) -> dict[str, Any]:
    routes, rows = {}, run.rows
    for route in run.policy.routes:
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
