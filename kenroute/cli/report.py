"""`kenroute report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, plain


def report(
    source: Annotated[
        Path, typer.Argument(metavar="DIR_OR_LOG", help="The folder of `serve --learn`, or a decision log.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The page. Default: report.html, in the folder or beside the log."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show what was spent, what the baseline would have cost, and what became of quality."""
    from kenroute.learning.page import write_page
    from kenroute.learning.statement import statement_of

    figures = statement_of(source, note)
    page = out or (source if source.is_dir() else source.parent) / "report.html"
    write_page(figures, page, source)
    print(json.dumps(figures) if as_json else plain(figures["verdict"]))
    note(f"the report is {page}")
