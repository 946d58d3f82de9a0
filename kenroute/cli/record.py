"""`kenroute record`."""

from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, progress


def record(
    data: Annotated[Path, typer.Argument(help="Questions or conversations: JSONL, JSON, CSV or TSV.", readable=False)],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run to make, resume or extend.")],
    policy: Annotated[str | None, typer.Option(metavar="P", help="A policy file or a ready policy's name.")] = None,
    docs: Annotated[Path | None, typer.Option(metavar="PATH", help="Documents or an index, as for `ask`.")] = None,
    grader: Annotated[
        str | None, typer.Option(metavar="NAME", help="contains (a new run's default), exact, f1 or number.")
    ] = None,
    judge: Annotated[str | None, typer.Option(metavar="MODEL", help="Let this model of the policy grade.")] = None,
    reference: Annotated[
        bool | None, typer.Option(help="Grade by agreement with the last route; needs no gold answers.")
    ] = None,
    reference_route: Annotated[
        str | None, typer.Option(metavar="NAME", help="Grade by agreement with this route.")
    ] = None,
    signal: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also keep this signal, or `all`. Repeatable.")
    ] = None,
    route: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this route. Repeatable.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N usable rows.")] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="AMOUNT", help="Spend at most this, in the policy's unit, and then stop.")
    ] = None,
    ray_workers: Annotated[int | None, typer.Option(metavar="N", help="Share the rows among N Ray workers.")] = None,
) -> None:
    """Run every route on every question, keeping signals, answers, grades and costs. Run it again to resume."""
    from kenroute.evaluation import recording

    with progress("recording") as advance:
        summary = recording.record(
            data,
            out=out,
            policy=policy,
            docs=docs,
            grader=grader,
            judge=judge,
            reference=reference_route or reference,
            signals=signal or (),
            routes=route or (),
            limit=limit,
            budget=budget,
            ray_workers=ray_workers,
            on_note=note,
            on_progress=advance,
        )
    measure, unit = summary["measure"], summary["unit"]
    print(f"{out}: {summary['rows']:,} rows; this call spent {summary['spent']:.3g} {unit}")
    for name, figures in summary["routes"].items():
        if figures["graded"]:
            cost = f"{figures['mean_cost']:.3g} {unit} an answer"
            print(f"  {name}: {measure} {figures[measure]:.3f} on {figures['graded']:,} rows, {cost}")
        else:
            print(f"  {name}: {figures['unsupported'] or 'nothing is graded yet'}")
