"""`kenroute import`."""

from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, progress
from kenroute.telling import counted

ScoreOption = Annotated[str | None, typer.Option(metavar="NAME", help="The logged score that grades an answer.")]
PassMarkOption = Annotated[
    float | None, typer.Option(metavar="X", help="The least score that passes; 0.5 for scores from 0 to 1.")
]


def import_(
    logs: Annotated[list[Path], typer.Argument(help="Logs, evals and question files, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The question file to write.")],
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Who answered, where a log does not say.")] = None,
    score: ScoreOption = None,
    pass_mark: PassMarkOption = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Keep only N rows, drawn at random.")] = None,
) -> None:
    """Join logs of LiteLLM, Langfuse, LangSmith, OpenTelemetry, OpenAI Batch and eval tools into a question file."""
    from kenroute.evaluation.sources.logs.importing import import_logs

    with progress("importing") as advance:
        summary = import_logs(
            logs, out=out, model=model, score=score, pass_mark=pass_mark, limit=limit, on_note=note, on_progress=advance
        )
    read = ", ".join(f"{name} ({counted(count, 'record')})" for name, count in summary["formats"].items())
    print(f"{out}: {counted(summary['rows'], 'row')}, {summary['with_gold']:,} with a gold answer, from {read}")
    for name, figures in summary["models"].items():
        graded = f"; {figures['correct']:,} right of {figures['graded']:,} graded" if figures["graded"] else ""
        print(f"  {name}: {counted(figures['answers'], 'answer')}{graded}")
    note(f"Next: kenroute tune {out} --out tuned")
