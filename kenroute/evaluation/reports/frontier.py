"""The report's main plot: quality against cost, for routing, each single route and their random mixes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from kenroute.evaluation.fitting.statistics import Interval
from kenroute.evaluation.reports.figures import Figures, Report
from kenroute.evaluation.reports.mixes import Point, hull

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999933")
_CURVES = {
    "routed": ("routed, with 95% band", "-", COLOURS[0]),
    "never_abstaining": ("routed, never abstaining", "--", COLOURS[5]),
    "internal_confidence": ("Internal Confidence alone", "-.", COLOURS[3]),
}
_MOST_LABELS = 14
_WIDE = 30  # from this ratio between the routes' costs, a linear axis would heap the cheap ones together
# Where a label may go, in points from its mark, and how it is aligned there.
_PLACES = [(7, -9, "left"), (-7, -9, "right"), (7, 6, "left"), (-7, 6, "right"), (0, -17, "center"), (0, 14, "center")]


def cost_axis(axes: Axes, report: Report) -> float:
    """Labels the axis, and returns what turns a query's cost into its unit."""
    costs = [one.cost["value"] for one in report.always.values()]
    is_wide = min(costs) > 0 and max(costs) > _WIDE * min(costs)
    if is_wide:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    baseline = report.always[report.large].cost["value"]
    if report.unit == "usd":
        label, scale, form = "dollars per 1,000 requests", 1000.0, "${:,g}"
    elif baseline:
        label, scale, form = f"cost, as a share of always {report.large}", 1 / baseline, "{:g}"
    else:
        label, scale, form = f"cost of a query ({report.unit})", 1.0, "{:g}"
    axes.set_xlabel(f"{label} (log scale)" if is_wide else label)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: form.format(value)))
    return scale


def frontier(axes: Axes, report: Report) -> None:
    scale = cost_axis(axes, report)
    is_log = axes.get_xscale() == "log"

    def at(figures: Figures) -> Point:
        return figures.cost["value"] * scale, height(figures)["value"]

    def height(figures: Figures) -> Interval:
        return figures.gain if report.counts_wins else figures.quality

    for name, points in report.frontier.items():
        label, line, colour = _CURVES[name]
        if name != "routed" and points == report.frontier["routed"]:
            continue
        points = sorted((point for point in points if at(point)[0] > 0 or not is_log), key=at)
        if not points:
            continue
        x, y = np.array([at(point) for point in points]).T
        axes.plot(x, y, line, color=colour, label=label, marker="o" if name == "routed" else "", markersize=3)
        if name == "routed":
            low, high = [height(one)["low"] for one in points], [height(one)["high"] for one in points]
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
    singles = {name: at(point) for name, point in report.always.items()}
    best = hull(singles)
    x, y = np.array([singles[name] for name in best]).T
    along = np.union1d(x, np.geomspace(x[0], x[-1], 200)) if is_log else x  # a mix is straight in cost, not in its log
    axes.plot(along, np.interp(along, x, y), ":", color="#555555", label="best random mix")

    marks = []
    if report.policy:
        ours = at(report.featured)
        same = next((name for name, point in singles.items() if np.allclose(point, ours)), None)
        marks.append((f"policy.yaml: {same}" if same else "policy.yaml", ours, "D", COLOURS[4]))
        singles.pop(same or "", None)
    if len(singles) > _MOST_LABELS:  # the table below the plot names the others
        others = np.array([singles.pop(name) for name in list(singles) if name not in (*best, report.large)]).reshape(
            -1, 2
        )
        axes.plot(*others.T, "s", color="#aaaaaa", markersize=4)
    marks += [(name, point, "s", "#222222") for name, point in singles.items()]
    if len(report.always) <= 4:  # among many routes some one is nearly always right, by luck alone
        marks.append(("oracle", at(report.oracle), "*", COLOURS[1]))
    for number, (_, point, marker, colour) in enumerate(marks):
        axes.plot(*point, marker, color=colour, markersize={"*": 12, "D": 8}.get(marker, 5), zorder=4 - bool(number))
    axes.margins(x=0.16, y=0.1)
    if not is_log:
        axes.set_xlim(left=0)
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    measure = "wins less losses" if report.counts_wins else report.measure
    axes.set_ylabel(f"{measure} on {report.rows:,} held-out queries")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    _label(axes, marks)


def _label(axes: Axes, marks: list[tuple[str, Point, str, str]]) -> None:
    """Each label takes the place beside its mark where it covers the least."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    taken = [line.get_window_extent() for line in axes.lines if len(line.get_path()) == 1]
    curves = [axes.transData.transform_path(line.get_path()) for line in axes.lines if len(line.get_path()) > 1]
    frame = axes.get_window_extent()
    for text, point, marker, colour in marks:
        style: dict[str, Any] = {"color": colour, "weight": "bold"} if marker == "D" else {}
        label = axes.annotate(text, point, (0, 0), textcoords="offset points", fontsize=8.5, va="center", **style)
        label.set_in_layout(False)
        penalties = {}
        for x, y, align in _PLACES[::-1] if marker == "D" else _PLACES:
            label.set(position=(x, y), horizontalalignment=align)
            box = label.get_window_extent()
            is_outside = box.x0 < frame.x0 or box.x1 > frame.x1
            crossed = sum(curve.intersects_bbox(box, filled=False) for curve in curves)
            penalties[x, y, align] = 2 * box.count_overlaps(taken) + crossed + 4 * is_outside
        x, y, align = min(penalties, key=lambda place: penalties[place])
        label.set(position=(x, y), horizontalalignment=align)
        taken.append(label.get_window_extent())
