"""The figures for the person who pays, from learning's books or from a decision log. Amounts are in dollars."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from datetime import date
from itertools import accumulate
from pathlib import Path

from kenroute.errors import InputError
from kenroute.evaluation.sources.logs.decisions import is_decision
from kenroute.evaluation.sources.reading.files import records
from kenroute.learning.books import BOOKS, Books
from kenroute.records import Json
from kenroute.telling import Note, counted

VERSION = 1  # of the JSON
_Z = 1.96
_SUMS = ", ".join(
    f"total({name}) as {name}"
    for name in ("requests", "cheap", "spent", "known", "input", "output", "shadowed", "unpriced")
)


def statement_of(source: Path, note: Note) -> Json:
    if source.is_dir() and not (source / BOOKS).is_file():
        raise InputError(f"{source} is no folder of `kenroute serve --learn`; name one, or a decision log")
    with closing(Books(source / BOOKS if source.is_dir() else None)) as books:
        if not source.is_dir():
            _read_log(source, books, note)
        figures = _figures(books)
    return {"version": VERSION, "verdict": _verdict(figures), **figures}


def dollars(amount: float) -> str:
    sign, size = "-" if amount < 0 else "", abs(amount)
    return f"{sign}${size:,.2f}" if size >= 0.05 or size == 0 else f"{sign}${size:.4f}"


def points(quality: Json) -> str:
    value, low, high = (100 * quality[name] for name in ("value", "low", "high"))
    return f"{value:+.1f} ({low:+.1f} to {high:+.1f})"


def _read_log(path: Path, books: Books, note: Note) -> None:
    read, left_out, policy = 0, 0, None
    with books.together():
        for _, line in records(path, is_decision, reads_text=False):
            if not (isinstance(line, dict) and is_decision(line)):
                left_out += 1
                continue
            try:
                if (unit := line.get("cost", {}).get("unit", "usd")) != "usd":
                    raise InputError(f"{path} counts {unit}, and the report is in dollars; set `cost_unit: usd`")
                day = date.fromisoformat(line["time"][:10]).isoformat()
                books.add(line)
                books.compare(line)
                books.learnt((line.get("audit") or line.get("shadow") or {}).get("spent", 0.0), day)
                if name := line.get("baseline", {}).get("model"):
                    books.set_fact("baseline", name)
                if line.get("policy_hash", policy) != policy:
                    policy = line["policy_hash"]
                    books.changed(policy, "the log's first request under this policy", line["time"])
                read += 1
            except InputError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
                left_out += 1
    if not read:
        raise InputError(f"{path} is no decision log; name the file of operations.log, or a folder of --learn")
    if left_out:
        note(f"left out {counted(left_out, 'line')} that could not be read")


def _figures(books: Books) -> Json:
    comparisons = books.rows("select * from comparisons")
    # The baseline may write more or less than the model that answered. The compared pairs say how much.
    [lengths] = books.rows(
        "select total(weight * baseline_tokens) as its, total(weight * served_tokens) as served, count(*) as pairs "
        "from comparisons where served_tokens > 0 and baseline_tokens > 0"
    )
    longer = lengths["its"] / lengths["served"] if lengths["pairs"] >= 20 else 1.0

    def totals(*keys: str) -> list[Json]:
        grouping = f" group by {', '.join(keys)} order by total(spent) desc" if keys else ""
        return [
            {key: row[key] for key in keys}
            | {"requests": int(row["requests"]), "cheap": int(row["cheap"]), "answers_cost": row["spent"]}
            | {"baseline_cost": row["known"] + row["input"] + longer * row["output"]}
            for row in books.rows(f"select {', '.join([*keys, _SUMS])} from totals{grouping}")
        ]

    [whole], [sums] = totals(), books.rows(f"select {_SUMS} from totals")
    days = _days(totals("day"), books.rows("select * from days"))
    learning = sum(day["learning_cost"] for day in days)
    applications = totals("application")
    for one in applications:
        one["quality"] = _quality(one, [row for row in comparisons if row["application"] == one["application"]])
    [feedback] = books.rows("select total(liked) as liked, total(disliked) as disliked from days")
    return {
        "baseline": books.fact("baseline"),
        **whole,
        "learning_cost": learning,
        "spent": whole["answers_cost"] + learning,
        "saved": whole["baseline_cost"] - whole["answers_cost"] - learning,
        "paid_back": _paid_back(days),
        "quality": _quality(whole, comparisons),
        "shadow_cost": whole["answers_cost"] + sums["shadowed"] if sums["shadowed"] else None,
        "unpriced": int(sums["unpriced"]),
        "feedback": {name: int(count) for name, count in feedback.items()},
        "waiting": (books.fact("waiting") or {}).get("why"),
        "days": days,
        "applications": applications,
        "models": totals("model", "route"),
        "changes": books.rows("select * from changes order by rowid"),
        "worse": books.rows("select * from examples order by rowid desc"),
    }


def _days(served: Sequence[Json], learnt: Sequence[Json]) -> list[Json]:
    empty = {"requests": 0, "cheap": 0, "answers_cost": 0.0, "baseline_cost": 0.0, "learning_cost": 0.0}
    days: dict[str, Json] = defaultdict(lambda: dict(empty))
    for row in (*served, *({"day": row["day"], "learning_cost": row["learning"]} for row in learnt)):
        days[row["day"]] |= row
    return [days[day] | {"spent": days[day]["answers_cost"] + days[day]["learning_cost"]} for day in sorted(days)]


def _paid_back(days: Sequence[Json]) -> str | None:
    """The day since whose end the savings have covered all of learning."""
    since = None
    for day, saved in zip(days, accumulate(day["baseline_cost"] - day["spent"] for day in days), strict=True):
        since = (since or day["day"]) if saved > 1e-9 else None
    return since


def _quality(part: Json, comparisons: Sequence[Json]) -> Json | None:
    """Wins less losses beside the baseline, as a share of all requests. None if no cheaper answer was compared.

    A comparison stands for one over its chance of being drawn. The interval takes each conversation as one.
    """
    if not comparisons or not part["cheap"]:
        return None
    total = sum(row["weight"] for row in comparisons)
    mean = sum(row["weight"] * row["gain"] for row in comparisons) / total
    strays: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for row in comparisons:
        strays[row["conversation"]] += row["weight"] * (row["gain"] - mean)
        weights[row["conversation"]] += row["weight"]
    worth = total**2 / sum(weight**2 for weight in weights.values())  # in conversations of equal weight
    # A few comparisons may all agree by chance, so the variance holds one more win and one more loss.
    half = _Z * math.sqrt(sum(stray**2 for stray in strays.values()) / total**2 + 2 / worth**2)
    share = part["cheap"] / part["requests"]
    gains = [row["gain"] for row in comparisons]
    return {
        "value": share * mean,
        "low": share * max(mean - half, -1),
        "high": share * min(mean + half, 1),
        "compared": len(gains),
        "worse": gains.count(-1),
        "better": gains.count(1),
    }


def _verdict(figures: Json) -> str:
    if not figures["requests"]:
        return "No request has been answered yet."
    name, saved, learning = figures["baseline"] or "the baseline", figures["saved"], figures["learning_cost"]
    text = f"{counted(figures['requests'], 'request')} cost {dollars(figures['spent'])}"
    text += f", with {dollars(learning)} of learning. " if learning else ". "
    if figures["shadow_cost"] is not None:
        text += f"They were served in shadow mode; the policy would have cost {dollars(figures['shadow_cost'])}. "
    elif not figures["cheap"]:
        unknown = figures["unpriced"] == figures["requests"]
        return text + (
            "The log does not say what the baseline would have cost."
            if unknown
            else f"{name} answered them all, so nothing is saved yet."
        )
    else:
        outcome = f"{dollars(saved)} is saved" if saved > 0 else f"{dollars(-saved)} is still to be earned back"
        text += f"{name} alone would have cost about {dollars(figures['baseline_cost'])}, so {outcome}. "
    if figures["quality"] is None:
        return text + "No cheaper answer has been compared with the baseline's, so their quality is not known."
    return text + f"Quality changed by {points(figures['quality'])} points."
