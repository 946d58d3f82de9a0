"""The payer's report, as one self-contained page."""

import base64
from datetime import date
from functools import partial
from itertools import accumulate
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from kenroute.evaluation.reports.plots import picture
from kenroute.evaluation.reports.report import pages_of
from kenroute.learning.statement import dollars, points
from kenroute.records import Json
from kenroute.storage import claim, output

_WRITER = "report"
_BLUE, _ORANGE = "#2f6db5", "#e08a3c"


def write_page(figures: Json, path: Path, source: Path) -> None:
    claim([path], reads=[source] if source.is_file() else [], by=_WRITER)
    plots = {"Spend by day": _by_day, "Saved so far, after learning": _saved} if figures["days"] else {}
    images = {title: picture(partial(plot, days=figures["days"]), (6, 3.4)) for title, plot in plots.items()}
    pages = pages_of(__package__)
    pages.filters |= {"dollars": dollars, "points": points}
    encoded = {title: base64.b64encode(image).decode() for title, image in images.items()}
    with output(path, _WRITER) as draft:
        draft.write_text(pages.get_template("statement.html").render(figures, images=encoded), encoding="utf-8")


def _places(axes: Axes, days: list[Json]) -> list[int]:
    """Days with no traffic keep their room."""
    places = [date.fromisoformat(day["day"]).toordinal() for day in days]
    axes.set(xlim=(places[0] - 1, places[-1] + 1), ylabel="dollars")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(lambda place, _: f"{date.fromordinal(int(place)):%d %b}")
    return places


def _by_day(axes: Axes, days: list[Json]) -> None:
    places = _places(axes, days)
    answers, learning, baseline = (
        [day[f"{name}_cost"] for day in days] for name in ("answers", "learning", "baseline")
    )
    axes.bar(places, answers, 0.7, color=_BLUE, label="answers")
    axes.bar(places, learning, 0.7, answers, color=_ORANGE, label="learning")
    starts, ends = ([place + side for place in places] for side in (-0.45, 0.45))
    axes.hlines(baseline, starts, ends, color="black", label="the baseline alone")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _saved(axes: Axes, days: list[Json]) -> None:
    saved = list(accumulate(day["baseline_cost"] - day["spent"] for day in days))
    axes.bar(_places(axes, days), saved, 0.7, color=[_BLUE if amount > 0 else _ORANGE for amount in saved])
    axes.axhline(0, color="black", linewidth=1)
