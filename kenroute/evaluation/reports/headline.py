"""A sweep's result in one sentence."""

from collections.abc import Mapping
from typing import Any

from kenroute.evaluation.search.picking import AGREEMENT_GOAL


def shown(figure: Mapping[str, float | None], form: str, scale: float = 1.0) -> str:
    """A figure with its interval."""
    if figure["value"] is None:
        return "n/a"
    numbers = (figure["value"], figure["low"], figure["high"])
    value, low, high = ("n/a" if number is None else format(number * scale, form) for number in numbers)
    return f"{value} ({low} to {high})"


def verdict(found: Mapping[str, Any]) -> str:
    """Routing pays if it beats every random mix of single routes at equal cost, by more than the interval."""
    measure, large, always = found["measure"], found["large"], found["always"]
    goal = AGREEMENT_GOAL if measure == "agreement" else always[large][measure]["value"]
    lift, match = found["gain_over_mixing"], found["cost_to_match"]
    over_mixing = f"{shown(lift, '+.1f', 100)} points of {measure} over mixing the routes at random"
    if not lift["low"] or lift["low"] <= 1e-6:
        enough = [name for name in always if name != large and always[name][measure]["value"] >= goal]
        if enough := [name for name in enough if (always[name]["cost_share"]["value"] or 0) < 1]:
            best = min(enough, key=lambda name: always[name]["cost"]["value"])
            return (
                f"Routing does not pay here: route {best} alone reaches {always[best][measure]['value']:.1%} "
                f"{measure}, against {goal:.1%}, at {shown(always[best]['cost_share'], '.0%')} of the cost of {large}."
            )
        return f"Routing does not pay here: on {found['rows']:,} held-out rows it gains {over_mixing}, at equal cost."
    what = (
        f"{goal:.0%} agreement with {large}" if measure == "agreement" else f"the {goal:.1%} accuracy of {large} alone"
    )
    if match["high"] is None or match["high"] >= 1:
        return f"Routing gains {over_mixing}, but is not shown to reach {what} for less than its cost."
    gain = found["gain_at_same_cost"]
    more = f", or gains {shown(gain, '+.1f', 100)} points for no more than its cost" if (gain["low"] or 0) > 0 else ""
    return f"Routing reaches {what} at {shown(match, '.0%')} of its cost{more}."
