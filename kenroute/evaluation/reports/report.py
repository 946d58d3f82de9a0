"""Writes a sweep's figures as JSON, CSV, PNG and one self-contained page."""

import base64
import csv
import io
import json
from pathlib import Path

import yaml
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from kenroute.evaluation.folders import FIGURES, SWEEP
from kenroute.evaluation.reports.figures import Figures, Report, Summary
from kenroute.evaluation.reports.headline import per_thousand, shown, verdict
from kenroute.evaluation.reports.plots import draw
from kenroute.records import Json
from kenroute.storage import output

VERSION = 1  # of sweep.json
_PICKS = {"match": "picked to match", "same_cost": "picked for the same cost", "target": "picked for the target"}


def write_report(report: Report, folder: Path) -> Json:
    """Returns what sweep.json holds."""
    found = {"version": VERSION, "verdict": verdict(report), "pays": report.pays, **report.plain(report)}
    images = draw(report)
    files = {f"{name}.png": image for name, image in images.items()}
    files |= {f"{name}.csv": _csv(lines) for name, lines in _tables(report).items()}
    files[FIGURES] = json.dumps(found, indent=1, allow_nan=False).encode() + b"\n"
    files["report.html"] = _page(report, images, folder).encode()
    for name, content in files.items():
        with output(folder / name, SWEEP) as draft:
            draft.write_bytes(content)
    return found


def _tables(report: Report) -> dict[str, list[Json]]:
    frontier, policies, signals = [], [], []
    for name, points in report.frontier.items():
        frontier += [{"curve": name, **report.plain(point)} for point in points]
    for name, part in {"(pooled)": report, **report.sets}.items():
        policies += [{"set": name, "policy": label, **report.plain(one)} for label, one in _policies(part)]
        signals += [{"set": name, **signal} for signal in part.signals]
    tables = {"frontier": frontier, "policies": policies, "signals": signals}
    tables |= {"mistakes": report.mistakes, "worse": report.changes.examples}
    if report.policy:
        tables["predictions"] = report.policy.rows
    return tables


def pages_of(package: str) -> Environment:
    """The package's templates, which may include this one's style."""
    loader = ChoiceLoader([PackageLoader(package, ""), PackageLoader(__package__, "")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def _page(report: Report, images: dict[str, bytes], folder: Path) -> str:
    pages = pages_of(__package__)
    pages.filters |= {
        "shown": shown,
        "per_thousand": lambda cost: per_thousand(cost, report.unit),
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, default_flow_style=None, allow_unicode=True),
    }
    return pages.get_template("report.html").render(
        vars(report),
        report=report,
        verdict=verdict(report),
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        policies=_policies,
        shares=_shares(report),
        rules=_rules(report, folder),
    )


def _rules(report: Report, folder: Path) -> Json:
    """What decides the routing. A written policy may have a route for outages that no recording shows."""
    if report.policy:
        written = yaml.safe_load((folder / report.policy.file).read_bytes())
        return {key: written[key] for key in ("gate", "routes") if key in written}
    pick = report.featured
    gate = {} if pick.cost_weight is None else {"gate": {"cost_weight": pick.cost_weight}}
    return gate | {"routes": pick.routes}


def _shares(report: Report) -> dict[str, Json]:
    """By route, how often it answers and how often it is paid. Each fold's policy may have had other routes."""
    answers, calls = report.featured.mix, report.featured.calls
    if report.policy:
        rows, calls = report.policy.rows, report.policy.calls
        answers = {name: sum(row["route"] == name for row in rows) / len(rows) for name in answers}
    used = sorted((name for name in answers if calls[name]), key=lambda name: -answers[name])
    return {name: {"answers": answers[name], "calls": calls[name]} for name in used}


def _policies(part: Summary) -> list[tuple[str, Figures]]:
    picks = [(_PICKS[name], one) for name, one in part.picks.items()]
    singles = [(f"always {name}", one) for name, one in part.always.items()]
    return [*picks, *singles, ("oracle", part.oracle)]


def _csv(lines: list[Json]) -> bytes:
    flat = [_flat(line) for line in lines]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in flat for name in row)))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue().encode()


def _flat(row: Json) -> Json:
    cells: Json = {}
    for name, value in row.items():
        if name in ("routes", "random_mix"):
            continue
        if isinstance(value, dict):
            cells |= {name if part == "value" else f"{name}_{part}": item for part, item in value.items()}
        else:
            cells[name] = ", ".join(value) if isinstance(value, list) else value
    # A spreadsheet would run such a cell as a formula.
    formula = ("=", "+", "-", "@")
    return {k: f"'{v}" if isinstance(v, str) and v.lstrip().startswith(formula) else v for k, v in cells.items()}
