"""`kenroute index`."""

from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, progress
from kenroute.telling import counted


def index(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Folders, or Markdown, text, HTML, PDF, Word, PowerPoint, Excel, CSV or JSON files.",
            readable=False,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The index to build or update.")],
    embedder: Annotated[
        str | None, typer.Option(help="A sentence-transformers model or folder. The default suits the text's script.")
    ] = None,
    chunk_tokens: Annotated[int | None, typer.Option(help="The size that passages aim for, in tokens.")] = None,
    overlap_tokens: Annotated[
        int | None, typer.Option(help="Repeat whole sentences, up to this many tokens, in the next passage.")
    ] = None,
    query_prefix: Annotated[
        str | None, typer.Option(help="Text that the embedder needs before a query, if its files do not state it.")
    ] = None,
    passage_prefix: Annotated[str | None, typer.Option(help="The same, before a passage.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the paths that were indexed earlier.")] = False,
) -> None:
    """Build or update an index of documents. An option that is left out keeps the index's setting."""
    from kenroute.retrievers.store.building import build_index

    with progress("embedding") as advance:
        report = build_index(
            paths,
            out,
            embedder=embedder,
            chunk_tokens=chunk_tokens,
            overlap_tokens=overlap_tokens,
            query_prefix=query_prefix,
            passage_prefix=passage_prefix,
            replace=replace,
            on_progress=advance,
        )
    for line in report.notes():
        note(line)
    print(
        f"{out}: {counted(report.passages, 'passage')} from {counted(report.files, 'file')} "
        f"({report.embedded:,} embedded, {report.removed:,} removed, {len(report.skipped):,} skipped)"
    )
