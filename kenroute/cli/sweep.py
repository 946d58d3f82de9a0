"""`kenroute sweep`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from kenroute.cli.terminal.console import note, progress


def _target(
    *,
    max_loss: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Target: give up at most this much quality, to spend less.")
    ] = None,
    must_stream: Annotated[
        bool, typer.Option("--must-stream", help="Only policies that check no answer, and so stream at once.")
    ] = False,
    min_accuracy: Annotated[
        float | None, typer.Option(metavar="A", help="Target: right answers, as a share of all queries.")
    ] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="C", help="Target: the mean cost, or a share of the baseline's, as 60%.")
    ] = None,
    escalate_share: Annotated[
        float | None, typer.Option(metavar="S", help="Target: at most this share of queries reach a larger model.")
    ] = None,
    max_abstain: Annotated[
        float | None, typer.Option(metavar="S", help="Target: at most this share of queries go unanswered.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(metavar="E", help="Target, certified: wrong answers, as a share of the answers.")
    ] = None,
    delta: Annotated[float, typer.Option(metavar="D", help="The chance that the certificate is wrong.")] = 0.1,
    keep_routes: Annotated[
        bool, typer.Option("--keep-routes", help="Keep the policy's routes and conditions; set only their numbers.")
    ] = False,
) -> None:
    """The options that `sweep`, `tune` and `serve` share."""


NO_TARGET = {name: option.default for name, option in inspect.signature(_target).parameters.items()}


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the target's options in place of the command's `**target`."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *inspect.signature(_target).parameters.values()])
    return command


@with_target
def sweep(
    run: Annotated[Path, typer.Argument(help="The run on which policies are fitted and picked.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the report and the policy.")],
    profile: Annotated[
        Path | None, typer.Option("--profile", metavar="PROFILE", help="From `calibrate`. Left out, one is fitted.")
    ] = None,
    test: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Report on this run. Left out, RUN is cross-fitted.")
    ] = None,
    match: Annotated[
        bool, typer.Option("--match", help="Target: the cheapest policy that is as good as the baseline.")
    ] = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="ROUTE", help="Compare with this route or model. Default: the costliest; with --match, the best."
        ),
    ] = None,
    prices: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Price the run's tokens by this JSON or YAML file.")
    ] = None,
    **target: Any,
) -> None:
    """Chart cost against accuracy on held-out rows, and write the policy that meets a target. Loads no model."""
    from kenroute.evaluation import sweeping

    with progress("sweeping") as advance:
        found = sweeping.sweep(
            run,
            out=out,
            profile=profile,
            test=test,
            baseline=baseline,
            prices=prices,
            match=match,
            on_progress=advance,
            **target,
        )
    show(found, out)


def show(found: dict[str, Any], out: Path) -> None:
    from kenroute.evaluation.reports.headline import shown

    for line in found["notes"]:
        note(line)
    print(found["verdict"])
    print(f"Report: {out / 'report.html'}")
    if not found["policy"]:
        note("Give a target, such as --match or --max-cost 60%, to write a policy.")
        return
    measure, held = found["measure"], found["picks"]["target"]
    print(f"Policy: {out / 'policy.yaml'}. Held out:")
    changes = found["changes"]
    quality = f"{measure} {shown(held[measure], '.3f')}"
    if found["counts_wins"]:
        quality = f"{changes['better']:,} answers better and {changes['worse']:,} worse, of {changes['rows']:,}"
    print(f"  {quality}; abstains on {held['abstained']['value']:.1%}")
    if changes["conversations"] < changes["rows"]:
        print(f"  {changes['conversations_worse']:,} of {changes['conversations']:,} conversations hold a worse step")
    print(f"  {shown(held['cost'], '.3g')} {found['unit']} a query; escalates {held['escalated']['value']:.1%}")
    print(f"  {held['waits']['value']:.1%} of the requests wait for a second call")
    if certificate := found["policy"]["certificate"]:
        print(
            f"  certified: error at most {certificate['max_error']:g} at delta {certificate['delta']:g} "
            f"({certificate['wrong']:,} of {certificate['answered']:,} answers failed the grader); "
            "it covers distinct questions, not their repeats"
        )
