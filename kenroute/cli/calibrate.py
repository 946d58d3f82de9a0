"""`kenroute calibrate`."""

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note, progress
from kenroute.records import Json


def calibrate(
    run: Annotated[Path, typer.Argument(help="A run made by `kenroute record`.")],
    out: Annotated[Path, typer.Option(metavar="PROFILE", help="The profile to write; gate.profile names it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
) -> None:
    """Fit the calibrated signals, and print every signal's out-of-fold quality. Loads no model."""
    from kenroute.evaluation import calibration

    with progress("fitting") as advance:
        summary = calibration.calibrate(run, out=out, on_progress=advance)
    for line in summary["notes"]:
        note(line)
    print(json.dumps(summary) if as_json else _table(summary, out))


def _table(summary: Json, out: Path) -> str:
    lines = [f"{out}: fitted on {summary['rows']:,} rows. The figures are out of fold, with 95% intervals."]
    names = [f"{s['signal']} (fitted alone)" if s["kind"] == "probe" else s["signal"] for s in summary["signals"]]
    width, route = max(map(len, names), default=0), None
    for name, signal in zip(names, summary["signals"], strict=True):
        if signal["route"] != route:
            route = signal["route"]
            lines += ["", f"Predicting the {summary['measure']} of route {route}"]
            lines.append(f"  {'signal':<{width}}   rows  {'AUROC':<21}    PRR    ECE  Brier")
        area = signal["auroc"]
        shown = f"{area['value']:.3f} ({area['low']:.3f}, {area['high']:.3f})" if area else "undefined"
        rest = " ".join("     -" if signal[m] is None else f"{signal[m]:6.3f}" for m in ("prr", "ece", "brier"))
        verdict = "  no better than chance" if area and not signal["beats_chance"] else ""
        lines.append(f"  {name:<{width}} {signal['rows']:>6}  {shown:<21} {rest}{verdict}")
    lines.append("")
    if centre := summary["centre"]:
        lines.append(f"Searched centre: position {centre['position']}, layer {centre['layer']}")
    for block in summary["dropped"]:
        cost = f"{block['cost']:.3g} {summary['unit']} a query"
        lines.append(f"Left out of {block['from']} (saves {block['gain']:.4f} of log-loss for {cost}):")
        lines.append(textwrap.fill(", ".join(block["signals"]), 100, initial_indent="  ", subsequent_indent="  "))
    return "\n".join(lines).rstrip()
