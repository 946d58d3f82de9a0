"""What `ask` and `decide` share: their options, the batches, and how a result is shown."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kenroute.cli.console import note, progress
from kenroute.errors import InputError, KenrouteError
from kenroute.queries import Query, parse_query
from kenroute.records import Decision, Passage, Result

if TYPE_CHECKING:
    from kenroute.router.router import Router

QueryArgument = Annotated[str | None, typer.Argument(help="The question.", show_default=False)]
InputOption = Annotated[
    Path | None, typer.Option("--input", help="A file of questions: JSONL, JSON, CSV, TSV or text.")
]
PolicyOption = Annotated[str | None, typer.Option("--policy", help="A policy file, or the name of a ready policy.")]
DocsOption = Annotated[list[Path] | None, typer.Option("--docs", help="Documents to index and answer from first.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, in input order.")]
Rows = list[tuple[str | None, Query | KenrouteError]]  # with their ids, if they come from a file


def read_queries(query: str | None, file: Path | None) -> Rows:
    if (query is None) == (file is None):
        raise InputError("give one question in quotes, or a file of them with --input, and not both")
    if file is None:
        return [(None, parse_query(query))]
    from kenroute.evaluation.questions.rows import read_rows
    from kenroute.router.router import checked

    return [
        (row.id, InputError(row.error) if row.error else checked(row.query, row.documents, {}))
        for row in read_rows(file)
    ]


def open_router(policy: str | None, docs: list[Path] | None, **options: Any) -> "Router":
    from kenroute.policies.loading import load_policy
    from kenroute.router.router import Router

    if docs:
        from kenroute.retrievers.store.building import cached_index

        load_policy(policy)  # a mistake in it should not wait for the indexing
        with progress("indexing") as advance:
            index, report = cached_index(docs, advance)
        for line in report.notes():
            note(line)
        docs = [index]
    return Router(policy, docs=docs or None, **options)


def run_rows(router: "Router", rows: Rows, *, as_json: bool, decide_only: bool) -> None:
    from kenroute.router.router import BATCH

    run: Callable[[Any], Sequence[Decision | KenrouteError]] = router.decide_many if decide_only else router.ask_many
    from_file = not rows or rows[0][0] is not None
    errors: list[KenrouteError] = []
    with closing(router), progress("questions") if from_file else nullcontext(lambda *_: None) as advance:
        advance(0, len(rows))
        for start in range(0, len(rows), BATCH):
            ids, queries = zip(*rows[start : start + BATCH], strict=True)
            for row_id, outcome in zip(ids, run(queries), strict=True):
                if isinstance(outcome, KenrouteError):
                    if not from_file:
                        raise outcome
                    errors.append(outcome)
                _show(row_id, outcome, as_json)
            sys.stdout.flush()
            advance(start + len(ids), len(rows))
    if errors:
        kind = InputError if all(isinstance(error, InputError) for error in errors) else KenrouteError
        raise kind(f"{len(errors)} of {len(rows)} rows failed; the first: {errors[0]}")


def _show(row_id: str | None, outcome: Decision | KenrouteError, as_json: bool) -> None:
    if as_json:
        body = {"error": str(outcome)} if isinstance(outcome, KenrouteError) else outcome.to_dict()
        print(json.dumps(body if row_id is None else {"id": row_id, **body}))
    elif isinstance(outcome, KenrouteError):
        print(f"{row_id}\terror\t{outcome}")
    elif row_id is not None:
        last = " ".join(outcome.answer.split()) if isinstance(outcome, Result) else outcome.route or ""
        print(f"{row_id}\t{outcome.action}\t{last}")
        for warning in outcome.warnings:
            note(f"warning: {row_id}: {warning}")
    else:
        print("\n".join(_headline(outcome)), flush=True)
        note("\n".join(_account(outcome)))


def _headline(outcome: Decision) -> Sequence[str]:
    if not isinstance(outcome, Result):
        signals = [f"  {name} {value:.4g}" for name, value in outcome.signals.items()]
        return [outcome.action + (f" (route {outcome.route})" if outcome.route else ""), *signals]
    places = map(_place, outcome.sources)
    return [outcome.answer, *(f"  source: {place}" for place in dict.fromkeys(places))]


def _place(passage: Passage) -> str:
    place = passage.source
    if passage.page:
        place += f", page {passage.page}"
    if passage.title:
        place += f": {passage.title}"
    return place


def _account(outcome: Decision) -> Sequence[str]:
    cost = outcome.cost
    return [
        *(f"  {step.route}: {step.outcome}, {step.reason}" for step in outcome.steps),
        f"  {outcome.action}; cost {cost.total:.3g} {cost.unit}, {cost.seconds:.1f} s",
        *(f"warning: {warning}" for warning in outcome.warnings),
    ]
