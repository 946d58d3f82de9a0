"""`kenroute tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kenroute.cli.answering import PricesOption
from kenroute.cli.import_ import PassMarkOption, ScoreOption
from kenroute.cli.record import Bars, asking
from kenroute.cli.sweep import show, with_target
from kenroute.cli.terminal.console import note

UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="A gateway that serves all the models, such as LiteLLM.")
]
ApiKeyOption = Annotated[str | None, typer.Option(metavar="NAME", help="The variable with the gateway's key.")]


@with_target
def tune(
    data: Annotated[list[Path], typer.Argument(help="Logs, evals and question files, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the policy, the report and the answers.")],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="M", help="A candidate besides the log's: gpt-5.6-luna, groq/NAME or NAME@URL. Repeatable."
        ),
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="M", help="Leave out a logged model. Repeatable.")
    ] = None,
    url: UrlOption = None,
    api_key_env: ApiKeyOption = None,
    policy: Annotated[
        str | None, typer.Option(metavar="P", help="Take this policy's routes as the candidates.")
    ] = None,
    prices: PricesOption = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="M", help="What you use today. Left out: the log's one model, or the most accurate."),
    ] = None,
    judge: Annotated[
        str | None, typer.Option(metavar="M", help="Let this model grade; with no gold answers, beside the baseline.")
    ] = None,
    grader: Annotated[str | None, typer.Option(metavar="NAME", help="contains, exact, f1 or number.")] = None,
    score: ScoreOption = None,
    pass_mark: PassMarkOption = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="USD", help="The most to spend; left out, it asks. 0 only estimates."),
    ] = None,
    limit: Annotated[
        int, typer.Option(metavar="N", help="Use at most N rows, as whole conversations drawn at random.")
    ] = 30_000,
    **target: Any,
) -> None:
    """Go from logs or questions to the cheapest policy that is as good as your model, and a report. It resumes."""
    from kenroute.evaluation.tuning import tune as tuning

    with Bars() as bars:
        found = tuning.tune(
            data,
            out=out,
            policy=policy,
            models=model or (),
            without=without or (),
            url=url,
            api_key_env=api_key_env,
            prices=prices,
            baseline=baseline,
            judge=judge,
            grader=grader,
            score=score,
            pass_mark=pass_mark,
            budget=budget,
            limit=limit,
            confirm=asking(budget, bars),
            on_note=note,
            on_progress=bars.advance,
            **target,
        )
    if found["spent"]:
        note(f"this run spent {found['spent']:.3g} {found['unit']}")
    show(found, out)
