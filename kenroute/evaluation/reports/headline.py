"""A sweep's result in a few sentences: what the written policy does to the bill, or which one model to use."""

from kenroute.evaluation.fitting.statistics import Interval
from kenroute.evaluation.reports.figures import Figures, Report, is_positive

_FEW = 100  # conversations; a bootstrap never draws a failure that they do not hold
ENOUGH = 300  # to see a change of about three points


def shown(figure: Interval, form: str, scale: float = 1.0) -> str:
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
    if total >= 1 or total == 0:
        return f"${total:,.2f}"
    return f"${total:.3f}" if total >= 0.01 else f"${total:.5f}"


def verdict(report: Report) -> str:
    text = _of_the_policy(report) if report.policy else _of_the_curve(report)
    if report.quality == "agreement":
        text += " Only agreement is known, and not which answer is better; a --judge would tell."
    if report.changes.conversations < _FEW and not text.startswith("Too few"):
        text += f" On only {_sample(report)}, even the intervals are rough."
    return text


def _sample(report: Report) -> str:
    changes = report.changes
    return f"{changes.conversations} conversations" if changes.conversations < changes.rows else f"{changes.rows} rows"


def _does_not_pay(report: Report) -> str:
    if report.changes.conversations < _FEW:
        return f"Too few to tell whether routing pays ({_sample(report)}, where it takes about {ENOUGH})"
    return "Routing does not pay here"


def _of_the_policy(report: Report) -> str:
    pick, model = report.featured, report.one_model
    if report.unmet:
        return f"No policy meets the target, so this one uses {model} alone. {_of_one_model(report)}"
    if report.pays:
        return f"Routing pays: the policy {_against_baseline(report, pick)}."
    if pick.chooses or pick.routes[-1]["name"] != model:
        if report.always[model].gain["value"] < pick.gain["low"]:
            return (
                f"The policy {_against_baseline(report, pick)}. It is not shown to beat a random mix of the models, "
                f"but no single one does as well: {model} gives {_alone(report)}."
            )
        return (
            f"{_does_not_pay(report)}: the policy is not shown to beat a random mix of the models. It "
            f"{_against_baseline(report, pick)}. Without a router, use {model}: {_alone(report)}."
        )
    text = f"{_does_not_pay(report)}: use {model} alone, as the policy does. {_of_one_model(report)}"
    if is_positive(report.gain_over_mixing):
        gain = _points(report.gain_over_mixing)
        text += f" At other budgets routing does beat random mixes, by {gain}: see --max-loss."
    return text


def _of_the_curve(report: Report) -> str:
    large, match = report.large, report.cost_to_match
    over_mixing = f"{_points(report.gain_over_mixing)} of {report.quality} over a random mix of the routes"
    if not report.pays:
        return (
            f"{_does_not_pay(report)}: on {report.rows:,} held-out rows it gains {over_mixing}. "
            f"Use {report.one_model} alone. {_of_one_model(report)}"
        )
    goal = f"the {report.always[large].quality['value']:.1%} accuracy of {large} alone"
    if report.measure == "agreement":
        goal = (
            f"the quality of {large}" if report.counts_wins else f"{1 - report.usual_loss:.0%} agreement with {large}"
        )
    if match["high"] is None or match["high"] >= 1:
        return f"Routing gains {over_mixing}, but is not shown to reach {goal} for less than its cost."
    text = f"Routing reaches {goal} at {shown(match, '.0%')} of its cost"
    if is_positive(report.gain_at_same_cost):
        text += f", or gains {_points(report.gain_at_same_cost)} for no more than its cost"
    return f"{text}."


def _points(figure: Interval) -> str:
    return f"{shown(figure, '+.1f', 100)} points"


def _against_baseline(report: Report, one: Figures) -> str:
    large, cost, share = report.large, one.cost["value"], one.cost_share["value"]
    before = cost / share if share else report.always[large].cost["value"]  # a certified policy has rows of its own
    money = f"{per_thousand(cost, report.unit)} instead of {per_thousand(before, report.unit)} per 1,000 requests"
    if share is None:
        text = f"costs {money} beside {large}, and "
    else:
        text = f"costs {shown(one.cost_share, '.0%' if share >= 0.03 else '.1%')} as much as {large}, {money}, and "
    if report.quality == "agreement":
        text += f"{shown(one.quality, '.1%')} of its answers agree with that model's"
    else:
        text += f"changes {report.quality} by {_points(one.gain)}"
    if one.abstained["value"] >= 0.005:
        text += f", leaving {one.abstained['value']:.0%} unanswered"
    return text


def _alone(report: Report) -> str:
    cost, quality = report.always[report.one_model].point
    given = f"{quality:.1%} {report.measure}"
    if report.counts_wins:
        gain = report.always[report.one_model].gain
        given = "today's quality" if report.one_model == report.large else f"{_points(gain)} of judged quality"
    return f"{given} at {per_thousand(cost, report.unit)} per 1,000 requests"


def _of_one_model(report: Report) -> str:
    """What it gives, and the best of the models that would at least halve its bill."""
    always = report.always
    if report.one_model != report.large:
        return f"It {_against_baseline(report, always[report.one_model])}."
    text = f"It gives {_alone(report)}."
    if cheaper := [name for name in always if (always[name].cost_share["value"] or 1) <= 0.5]:
        best = max(cheaper, key=lambda name: always[name].gain["value"])
        text += (
            f" To spend less, {best} costs {always[best].cost_share['value']:.0%} of that, and changes "
            f"{report.quality} by {_points(always[best].gain)}."
        )
    return text
