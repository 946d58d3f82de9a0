"""Writes a sweep's figures as JSON, CSV, PNG and one self-contained page."""

import base64
import csv
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from kenroute.evaluation.folders import SWEEP
from kenroute.evaluation.reports.headline import per_thousand, shown
from kenroute.evaluation.reports.plots import draw
from kenroute.storage import output


def write_report(found: Mapping[str, Any], folder: Path) -> None:
    images = draw(found)
    for name, image in images.items():
        _write(folder / f"{name}.png", image)
    parts = {"(pooled)": found, **found["sets"]}
    tables = {
        "frontier": [{"curve": name, **point} for name, points in found["frontier"].items() for point in points],
        "policies": [
            {"set": name, "policy": label, **one} for name, part in parts.items() for label, one in _policies(part)
        ],
        "signals": [{"set": name, **signal} for name, part in parts.items() for signal in part["signals"]],
        "mistakes": found["mistakes"],
        "worse": found["changes"]["examples"],
    }
    if found["policy"]:
        tables["predictions"] = found["policy"]["rows"]
    for name, rows in tables.items():
        _write(folder / f"{name}.csv", _csv(rows).encode())
    _write(folder / "sweep.json", json.dumps(found, indent=1, allow_nan=False).encode() + b"\n")

    pages = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "shown": shown,
        "per_thousand": lambda cost: per_thousand(cost, found["unit"]),
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, default_flow_style=None, allow_unicode=True),
    }
    template = pages.get_template("report.html")
    encoded = {name: base64.b64encode(image).decode() for name, image in images.items()}
    page = template.render(
        found=found, images=encoded, policies=_policies, shares=_shares(found), rules=_rules(found, folder), **found
    )
    _write(folder / "report.html", page.encode())


def _write(path: Path, content: bytes) -> None:
    with output(path, SWEEP) as draft:
        draft.write_bytes(content)


def _rules(found: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """What decides the routing. A written policy may have a route for outages that no recording shows."""
    if found["policy"]:
        written = yaml.safe_load((folder / found["policy"]["file"]).read_bytes())
        return {key: written[key] for key in ("gate", "routes") if key in written}
    pick = found["picks"][found["shown"]]
    gate = {} if pick["cost_weight"] is None else {"gate": {"cost_weight": pick["cost_weight"]}}
    return gate | {"routes": pick["routes"]}


def _shares(found: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """By route, how often it answers and how often it is paid. Each fold's policy may have had other routes."""
    pick = found["picks"][found["shown"]]
    answers, calls = pick["mix"], pick["calls"]
    if found["policy"]:
        rows, calls = found["policy"]["rows"], found["policy"]["calls"]
        answers = {name: sum(row["route"] == name for row in rows) / len(rows) for name in answers}
    used = sorted((name for name in answers if calls[name]), key=lambda name: -answers[name])
    return {name: {"answers": answers[name], "calls": calls[name]} for name in used}


def _policies(part: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    names = {"match": "picked to match", "same_cost": "picked for the same cost", "target": "picked for the target"}
    picks = [(names[name], one) for name, one in part["picks"].items()]
    return [*picks, *((f"always {name}", one) for name, one in part["always"].items()), ("oracle", part["oracle"])]


def _csv(rows: Iterable[Mapping[str, Any]]) -> str:
    flat = [_flat(row) for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in flat for name in row)))
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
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
