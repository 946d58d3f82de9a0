"""The report's plots, as PNG bytes."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kenroute.evaluation.reports.figures import Report
from kenroute.evaluation.reports.frontier import COLOURS, cost_axis, frontier
from kenroute.records import Json
from kenroute.signals.signal import Key

_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "text.parse_math": False,  # a route's name is text, dollar signs and all
}
_CALIBRATED = {"answer_confidence": "-o", "kl_signature": ":^"}  # the gate's signals are dashed


def draw(report: Report) -> dict[str, bytes]:
    """By name, the plots for which there is something to show."""
    plots = {"frontier": frontier, "actions": _actions}
    if report.latency:
        plots["latency"] = _latency
    if report.risk_coverage:
        plots["risk_coverage"] = _risk
    if report.reliability:
        plots["reliability"] = _reliability
    sizes = dict.fromkeys(plots, (6, 4.0)) | {"frontier": (8, 4.6)}
    return {name: picture(partial(plot, report=report), sizes[name]) for name, plot in plots.items()}


def picture(plot: Callable[[Axes], None], inches: tuple[float, float]) -> bytes:
    with rc_context(_STYLE):
        figure, image = Figure(inches, layout="constrained"), io.BytesIO()
        plot(figure.subplots())
        figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return image.getvalue()


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _actions(axes: Axes, report: Report) -> None:
    scale = cost_axis(axes, report)
    points = sorted(report.frontier["routed"], key=lambda point: point.cost["value"])
    shares = {name: [point.mix[name] for point in points] for name in report.actions}
    shares = {name: column for name, column in shares.items() if any(column)}
    colours = [*map(_colour, range(len(shares))), "#cccccc"]
    if any(abstained := [point.abstained["value"] for point in points]):
        shares["abstain"] = abstained
    x = [point.cost["value"] * scale for point in points]
    if x[0] == x[-1]:  # one policy is best at every budget
        x, shares = [x[0] * 0.99, x[0] * 1.01 or 0.01], {name: [column[0]] * 2 for name, column in shares.items()}
    if x[0] == 0:
        axes.set_xscale("linear")
    axes.stackplot(x, *shares.values(), labels=list(shares), colors=colours)
    axes.set(ylabel="share of queries", ylim=(0, 1), xlim=(x[0], x[-1]))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _latency(axes: Axes, report: Report) -> None:
    places = np.arange(len(report.latency))
    for number, (name, label) in enumerate((("median", "median"), ("p95", "95th percentile"))):
        seconds = [one[name] for one in report.latency.values()]
        axes.barh(places + 0.38 * number - 0.19, seconds, 0.36, color=_colour(number), label=label)
    axes.set_yticks(places, list(report.latency))
    axes.invert_yaxis()
    axes.set_xlabel("seconds a query, as batched while recording")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _of_main_routes(signals: Json, report: Report) -> Json:
    """Those of the routes that answer most along the curve, since a legend has room for few."""
    use = {name: sum(point.mix[name] for point in report.frontier["routed"]) for name in report.always}
    main = sorted(use, key=lambda name: -use[name])[:4]
    return {name: one for name, one in signals.items() if Key.parse(name).scope in (None, *main)} or signals


def _risk(axes: Axes, report: Report) -> None:
    curves = _of_main_routes(report.risk_coverage, report)
    names = [name for name in curves if name.startswith("answer_confidence")] or list(curves)
    for number, name in enumerate(names):
        for one, line in reversed({name.replace("answer_confidence", "glu"): ":", name: "-"}.items()):
            if one in curves:
                x, y = ([point[side] for point in curves[one]] for side in ("coverage", "error"))
                axes.plot(x, y, line, color=_colour(number), label=one)
    wrong = "disagreement" if report.measure == "agreement" else "error"
    axes.set(xlabel="share of answers kept, most confident first", ylabel=f"{wrong} among those kept", xlim=(0, 1))
    axes.set_ylim(bottom=0)
    axes.legend()


def _reliability(axes: Axes, report: Report) -> None:
    axes.plot([0, 1], [0, 1], ":", color="#666666")
    signals = _of_main_routes(report.reliability, report)
    routes = list(dict.fromkeys(key.scope for key in map(Key.parse, signals) if key.scope))
    for name, bins in signals.items():
        key = Key.parse(name)
        colour = _colour(routes.index(key.scope)) if key.scope else "#555555"
        bins = [one for one in bins if one["rows"] >= 10] or bins
        x, y = ([one[side] for one in bins] for side in ("predicted", "observed"))
        axes.plot(x, y, _CALIBRATED.get(key.name, "--s"), color=colour, label=name, markersize=3, linewidth=1)
    axes.set(
        xlabel="predicted probability (bins of 10 rows or more)",
        ylabel=f"observed {report.measure}",
        xlim=(0, 1),
        ylim=(0, 1),
    )
    axes.legend()
