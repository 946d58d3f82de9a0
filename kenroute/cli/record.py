"""`kenroute record`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, progress
from kenroute.telling import OnProgress


class Bars(ExitStack):
    """One progress bar after another."""

    _step = ""
    _move: OnProgress

    def advance(self, step: str, done: int, total: int) -> None:
        if step != self._step:
            self.close()
            self._step, self._move = step, self.enter_context(progress(step))
        self._move(done, total)


def asking(budget: float | None, bars: Bars) -> Callable[[float], bool] | None:
    """With no budget, whoever is at the terminal may accept the estimate, which has just been printed."""

    def confirm(estimate: float) -> bool:
        bars.close()
        return typer.confirm("Go on?", err=True)

    return confirm if budget is None and sys.stdin.isatty() and sys.stderr.isatty() else None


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
        float | None, typer.Option(metavar="AMOUNT", help="The most to spend, in the policy's unit. Left out, it asks.")
    ] = None,
    ray_workers: Annotated[int | None, typer.Option(metavar="N", help="Share the rows among N Ray workers.")] = None,
) -> None:
    """Run every route on every question, keeping signals, answers, grades and costs. Run it again to resume."""
    from kenroute.evaluation import recording

    with Bars() as bars:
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
            confirm=asking(budget, bars),
            ray_workers=ray_workers,
            on_note=note,
            on_progress=partial(bars.advance, "recording"),
        )
    measure, unit = summary["measure"], summary["unit"]
    print(f"{out}: {summary['rows']:,} rows; this call spent {summary['spent']:.3g} {unit}")
    for name, figures in summary["routes"].items():
        if figures["graded"]:
            cost = f"{figures['mean_cost']:.3g} {unit} an answer"
            print(f"  {name}: {measure} {figures[measure]:.3f} on {figures['graded']:,} rows, {cost}")
        else:
            print(f"  {name}: {figures['unsupported'] or 'nothing is graded yet'}")
