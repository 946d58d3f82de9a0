"""The figures behind a chart, from the copy that the chart keeps of them."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from kenroute.markup.number_formats import shown_number
from kenroute.retrievers.documents.sections import CELL


def chart_rows(chart: Element) -> Iterator[str]:
    """Such as "May | Sales: 10 | Costs: 4"."""
    rows: dict[tuple[int, str], list[tuple[str, str]]] = {}
    for series in chart.iterfind(".//plotArea/*/ser"):
        name = series.findtext("tx//v", "")
        levels = _points(series, "cat") + _points(series, "xVal")
        labels = [""] * len(levels)
        for points in _points(series, "val") + _points(series, "yVal"):
            for at, figure in points.items():
                # An outer label, such as a year, is stored only at the first of its points.
                labels = [level.get(at, last) for level, last in zip(levels, labels, strict=True)]
                rows.setdefault((at, " ".join(labels[::-1])), []).append((name, figure))
    for (_, label), figures in rows.items():
        cells = [f"{name}: {figure}" if name else figure for name, figure in figures]
        yield CELL.join(filter(None, [label, *cells]))


def _points(series: Element, axis: str) -> list[dict[int, str]]:
    """By position, for each level of labels."""
    levels = []
    for cache in series.findall(f"{axis}//pt/..")[:9]:
        points = {int(point.attrib["idx"]): point.findtext("v", "") for point in cache.iterfind("pt")}
        if cache.tag.startswith("num"):
            form = cache.findtext("formatCode", "")
            points = {at: shown_number(float(text), form) for at, text in points.items() if text[-1:].isdigit()}
        levels.append(points)
    return levels
