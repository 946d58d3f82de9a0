"""Write docs/reference.md from the code's signatures, docstrings and help texts.

python docs/generate.py
"""

import inspect
import textwrap
from pathlib import Path

from typer.models import ArgumentInfo

import kenroute.evaluation
from kenroute import Router, register_signal
from kenroute.cli.main import application

PAGE = Path(__file__).with_name("reference.md")
OPENING = """\
# Reference

`python docs/generate.py` writes this page from the code. Other pages describe [the policy's keys](policies.md#keys),
[a result's fields](policies.md#results), [`ChatRouter`](langchain.md) and [the server's API](server.md#endpoints).

## Commands

Results go to standard output, and all else to standard error. Bad input exits 2, and any other failure exits 1.
"""


def signature(name: str, function) -> str:
    """Without annotations, which mostly name private aliases, and without private parameters."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        is_callback = inspect.isfunction(parameter.default)
        default = ... if is_callback else parameter.default
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    call = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")
    if inspect.iscoroutinefunction(function):
        call = f"await {call}"
    return textwrap.fill(call, 110, subsequent_indent="    ")


def entry(title: str, call: str, described) -> str:
    return f"### {title}\n\n```python\n{call}\n```\n\n{inspect.getdoc(described) or ''}".rstrip() + "\n"


def router_entries() -> list[str]:
    entries = [entry("Router", signature("Router", Router), Router)]
    for name, member in vars(Router).items():
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            call = f"router.{name}"
        elif isinstance(member, classmethod):
            call = signature(f"Router.{name}", getattr(Router, name))
        else:
            call = signature(f"router.{name}", member)
        entries.append(entry(f"Router.{name}", call, getattr(Router, name)))
    return entries


def function_entries() -> list[str]:
    functions = {
        f"kenroute.evaluation.{name}": getattr(kenroute.evaluation, name) for name in kenroute.evaluation.__all__
    }
    functions["kenroute.register_signal"] = register_signal
    return [entry(name, signature(function.__name__, function), function) for name, function in functions.items()]


def option_row(parameter: inspect.Parameter) -> str:
    info = parameter.annotation.__metadata__[0]
    if isinstance(info, ArgumentInfo):
        name = info.metavar or parameter.name.upper()
    else:
        # Inside Annotated, typer keeps an option's first spelling in `default`.
        flag = info.default if isinstance(info.default, str) else "--" + parameter.name.replace("_", "-")
        name = f"{flag} {info.metavar or ''}".strip()
    if parameter.default is parameter.empty:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    return f"| `{name}` | {default} | {info.help or ''} |"


def command_entry(command) -> str:
    rows = map(option_row, inspect.signature(command.callback).parameters.values())
    table = "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])
    return f"### kenroute {command.name}\n\n{inspect.getdoc(command.callback)}\n\n{table}\n"


def reference() -> str:
    commands = map(command_entry, application().registered_commands)
    return "\n".join([OPENING, *commands, "## Python\n", *router_entries(), *function_entries()])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
