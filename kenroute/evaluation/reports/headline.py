"""A sweep's result in a few sentences: what the written policy does to the bill, or which one model to use."""

from collections.abc import Mapping
from typing import Any

from kenroute.evaluation.search.picking import AGREEMENT_GOAL

Found = Mapping[str, Any]
_NOISE = 1e-6
_FEW_ROWS = 100  # a bootstrap never draws a failure that the rows do not hold


def shown(figure: Mapping[str, float | None], form: str, scale: float = 1.0) -> str:
    """A figure with its interval."""
    if figure["value"] is None:
        return "n/a"
    numbers = (figure["value"], figure["low"], figure["high"])
    value, low, high = ("n/a" if number is None else format(number * scale, form) for number in numbers)
    return f"{value} ({low} to {high})"


def per_thousand(cost: float, unit: str) -> str:
    """The cost of 1,000 requests, given that of one."""
    total = 1000 * cost
    if unit != "usd":
        return f"{total:,.0f} {unit}" if total >= 100 else f"{total:.3g} {unit}"
    return f"${total:,.2f}" if total >= 1 or total == 0 else f"${total:.{3 if total >= 0.01 else 5}f}"


def pays(pick: Found) -> bool:
    """Whether a policy beats the best random mix of single routes at its cost, by more than the interval."""
    return _is_positive(pick["over_mixing"]) and _routes_anything(pick)


def one_model(found: Found) -> str:
    """The route to use without a router: the best within the target's cost, or the cheapest that is good enough."""
    always, measure, target = found["always"], found["measure"], found["target"]

    def cost(name: str) -> float:
        return always[name]["cost"]["value"]

    def quality(name: str) -> tuple[float, float]:
        return always[name][measure]["value"], -cost(name)

    if "max_cost" in target and "min_accuracy" not in target:
        within = [name for name in always if cost(name) <= target["max_cost"] * (1 + _NOISE)]
        return max(within, key=quality) if within else min(always, key=cost)
    enough = [name for name in always if quality(name)[0] >= target.get("min_accuracy", _goal(found))]
    return min(enough, key=cost) if enough else max(always, key=quality)


def verdict(found: Found) -> str:
    text = _of_the_policy(found) if found["policy"] else _of_the_curve(found)
    if found["rows"] < _FEW_ROWS:
        text += f" On only {found['rows']} rows, even the intervals are rough."
    return text


def _of_the_policy(found: Found) -> str:
    pick = found["picks"]["target"]
    if found["unmet"]:
        return " ".join(
            [f"No policy meets the target, so this one uses {found['one_model']} alone.", *_of_one_model(found)]
        )
    if found["pays"]:
        return f"Routing pays: the policy {_against_baseline(found, pick)}."
    if not _routes_anything(pick) and pick["routes"][0]["name"] == found["one_model"]:
        advice = f"Routing does not pay here: use {found['one_model']} alone, as the policy does."
        sentences = [advice, *_of_one_model(found)]
        if curve_pays(found):
            gain = shown(found["gain_over_mixing"], "+.1f", 100)
            sentences.append(f"At other budgets routing does beat random mixes, by {gain} points: see --max-cost.")
        return " ".join(sentences)
    return (
        f"Routing does not pay here: the policy is not shown to beat a random mix of the models. It "
        f"{_against_baseline(found, pick)}. Without a router, use {found['one_model']}: "
        f"{_figures(found, found['always'][found['one_model']])}."
    )


def curve_pays(found: Found) -> bool:
    """With no policy to speak of: whether routing beats the random mixes over the range of budgets."""
    return _is_positive(found["gain_over_mixing"])


def _is_positive(figure: Found) -> bool:
    return (figure["low"] or 0) > _NOISE


def _routes_anything(pick: Found) -> bool:
    return len(pick["routes"]) > 1 or any(route.get("when") or route.get("verify") for route in pick["routes"])


def _goal(found: Found) -> float:
    return AGREEMENT_GOAL if found["measure"] == "agreement" else found["always"][found["large"]]["accuracy"]["value"]


def _against_baseline(found: Found, one: Found) -> str:
    large, unit, measure = found["large"], found["unit"], found["measure"]
    before = found["always"][large]["cost"]["value"]
    if one["cost_share"]["value"] and found["policy"] and found["policy"]["certificate"]:
        before = one["cost"]["value"] / one["cost_share"]["value"]  # on the rows that certified it
    money = f"{per_thousand(one['cost']['value'], unit)} instead of {per_thousand(before, unit)} per 1,000 requests"
    if one["cost_share"]["value"] is None:
        text = f"costs {money} beside {large}, and "
    else:
        share = shown(one["cost_share"], ".0%" if one["cost_share"]["value"] >= 0.03 else ".1%")
        text = f"costs {share} as much as {large}, {money}, and "
    if measure == "agreement":
        text += f"{shown(one[measure], '.1%')} of its answers pass beside that model's"
    else:
        text += f"changes accuracy by {shown(one['gain'], '+.1f', 100)} points"
    if one["abstained"]["value"] >= 0.005:
        text += f", leaving {one['abstained']['value']:.0%} unanswered"
    return text


def _figures(found: Found, one: Found) -> str:
    cost = per_thousand(one["cost"]["value"], found["unit"])
    return f"{one[found['measure']]['value']:.1%} {found['measure']} at {cost} per 1,000 requests"


def _of_one_model(found: Found) -> list[str]:
    """What it gives, and the best of the models that would at least halve its bill."""
    always, name = found["always"], found["one_model"]
    if name != found["large"]:
        return [f"It {_against_baseline(found, always[name])}."]
    sentences = [f"It gives {_figures(found, always[name])}."]
    if cheaper := [other for other in always if (always[other]["cost_share"]["value"] or 1) <= 0.5]:
        best = max(cheaper, key=lambda other: always[other][found["measure"]]["value"])
        sentences.append(
            f"To spend less, {best} costs {always[best]['cost_share']['value']:.0%} of that, and changes "
            f"{found['measure']} by {shown(always[best]['gain'], '+.1f', 100)} points."
        )
    return sentences


def _of_the_curve(found: Found) -> str:
    measure, large, goal = found["measure"], found["large"], _goal(found)
    over_mixing = f"{shown(found['gain_over_mixing'], '+.1f', 100)} points of {measure} over a random mix of the routes"
    if not found["pays"]:
        opening = f"Routing does not pay here: on {found['rows']:,} held-out rows it gains {over_mixing}."
        return " ".join([opening, f"Use {found['one_model']} alone.", *_of_one_model(found)])
    what = f"the {goal:.1%} accuracy of {large} alone"
    if measure == "agreement":
        what = f"{goal:.0%} agreement with {large}"
    match, gain = found["cost_to_match"], found["gain_at_same_cost"]
    if match["high"] is None or match["high"] >= 1:
        return f"Routing gains {over_mixing}, but is not shown to reach {what} for less than its cost."
    more = f", or gains {shown(gain, '+.1f', 100)} points for no more than its cost" if _is_positive(gain) else ""
    return f"Routing reaches {what} at {shown(match, '.0%')} of its cost{more}."
