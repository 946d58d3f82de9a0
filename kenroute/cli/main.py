"""The `kenroute` command. Bad input exits 2 and other failures 1, each with one message."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from keyword import iskeyword
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, print_plainly
from kenroute.errors import InputError, KenrouteError

COMMANDS = (
    "ask",
    "decide",
    "init",
    "check",
    "index",
    "import",
    "tune",
    "record",
    "calibrate",
    "sweep",
    "serve",
    "report",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("kenroute"))
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Route each query to the cheapest route that can answer it, and verify the answer."""


def application(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in commands:
        home = f"{name}_" if iskeyword(name) else name
        app.command(name)(getattr(import_module(f"kenroute.cli.{home}"), home))
    return app


def main() -> None:
    # Importing torch and transformers makes a million objects that live to the end. Left alone, the collector
    # walks them again and again on the way in, and once more on the way out.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may hold what the terminal cannot show
    print_plainly()
    called = [name for name in COMMANDS if name in sys.argv[1:2]]  # importing only that one starts faster
    app = application(called or COMMANDS)
    try:
        app(prog_name="kenroute")
    except (KenrouteError, OSError) as error:
        note(f"error: {error}")
        if isinstance(error, OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or flushing at exit would fail again
        sys.exit(2 if isinstance(error, InputError) else 1)
