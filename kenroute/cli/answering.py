"""What `ask` and `decide` share: their options, and running one question or a file of them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kenroute.cli.terminal.console import model_status, note, progress
from kenroute.cli.terminal.piped import with_piped_text
from kenroute.cli.terminal.showing import show_row, show_stream
from kenroute.errors import InputError, KenrouteError
from kenroute.messages.queries import Query, parse_query
from kenroute.telling import listed

if TYPE_CHECKING:
    from kenroute.policies.schema import Policy
    from kenroute.router.router import Router

QueryArgument = Annotated[
    str | None, typer.Argument(help="The question. Text that is piped in is added after it.", show_default=False)
]
InputOption = Annotated[
    Path | None, typer.Option("--input", help="A file of questions: JSONL, JSON, CSV, TSV or text.")
]
PolicyOption = Annotated[str | None, typer.Option("--policy", help="A policy file, or the name of a ready policy.")]
DocsOption = Annotated[list[Path] | None, typer.Option("--docs", help="Documents to index and answer from first.")]
LocalOption = Annotated[
    str | None,
    typer.Option("--local", metavar="MODEL", help="Another local model: a Hugging Face name or a GGUF file."),
]
EscalateOption = Annotated[
    str | None,
    typer.Option("--escalate-to", metavar="MODEL", help="A larger model, such as gpt-5.5, groq/NAME or NAME@URL."),
]
PricesOption = Annotated[
    Path | None,
    typer.Option("--prices", metavar="FILE", help="{model: {input_per_million, output_per_million}}, in dollars."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line, in input order.")]
StepsOption = Annotated[bool, typer.Option("--steps", help="Show what became of every route.")]
Asked = list[tuple[str | None, Query | KenrouteError]]  # with their ids, if they come from a file


def read_queries(query: str | None, file: Path | None) -> Query | Asked:
    if file is None:
        query = with_piped_text(query)
    if (query is None) == (file is None):
        raise InputError("give one question in quotes, or a file of them with --input, and not both")
    if file is None:
        return parse_query(query)
    from kenroute.evaluation.sources.questions.rows import read_rows
    from kenroute.router.router import checked

    return [
        (row.id, InputError(row.error) if row.error else checked(row.query, row.documents, {}))
        for row in read_rows(file)
    ]


def chosen_policy(
    policy: str | None, local: str | None, escalate_to: Sequence[str | None], prices: Path | None
) -> "Policy | str | None":
    """The default policy with these models, or `policy` if there are none."""
    larger = [name for name in escalate_to if name is not None]
    if prices and not larger:
        raise InputError("--prices gives the price of the --escalate-to model; name one, or leave it out")
    if local is None and not larger:
        return policy
    from kenroute.default.building import default_policy
    from kenroute.evaluation.runs.prices import read_prices
    from kenroute.router.opening import ONLY_DEFAULT, is_default

    if not is_default(policy):
        raise InputError(ONLY_DEFAULT)
    with model_status(), ExitStack() as stack:
        bar = cache(lambda: stack.enter_context(progress("calibrating")))  # most calls need none
        return default_policy(local, larger, read_prices(prices) if prices else {}, note, lambda *at: bar()(*at))


def open_router(policy: "Policy | str | None", docs: list[Path] | None, **options: Any) -> "Router":
    from kenroute.policies.loading import load_policy
    from kenroute.router.router import Router

    if docs:
        from kenroute.retrievers.store.building import cached_index

        if isinstance(policy, str):
            load_policy(policy)  # a mistake in it should not wait for the indexing
        with progress("indexing") as advance:
            index, report = cached_index(docs, advance)
        for line in report.news():
            note(line)
        docs = [index]
    return Router(policy, docs=docs or None, **options)


def run(router: "Router", asked: Query | Asked, as_json: bool, *, decide_only: bool, every_step: bool) -> None:
    with router, model_status():
        if isinstance(asked, list):
            _run_file(router, asked, as_json, decide_only)
            return
        events = router.events(asked, stream=not as_json, decide_only=decide_only)
        if as_json:
            list(events)
            show_row(None, events.result, as_json)
        else:
            show_stream(events, every_step=every_step)


def _run_file(router: "Router", rows: Asked, as_json: bool, decide_only: bool) -> None:
    from kenroute.router.router import BATCH

    batch: Callable[..., Any] = router.decide_many if decide_only else router.ask_many
    errors: list[KenrouteError] = []
    warned: dict[str, list[str | None]] = {}  # the rows of each warning, since one about the policy comes with all
    with progress("questions") as advance:
        advance(0, len(rows))
        for start in range(0, len(rows), BATCH):
            ids, queries = zip(*rows[start : start + BATCH], strict=True)
            for row_id, outcome in zip(ids, batch(queries), strict=True):
                if isinstance(outcome, KenrouteError):
                    errors.append(outcome)
                elif not as_json:
                    for warning in outcome.warnings:
                        warned.setdefault(warning, []).append(row_id)
                show_row(row_id, outcome, as_json)
            sys.stdout.flush()
            advance(start + len(ids), len(rows))
    for warning, row_ids in warned.items():
        note(f"warning: {listed(row_ids)}: {warning}")
    if errors:
        kind = InputError if all(isinstance(error, InputError) for error in errors) else KenrouteError
        raise kind(f"{len(errors)} of {len(rows)} rows failed; the first: {errors[0]}")
