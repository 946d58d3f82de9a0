"""Whether a tuned policy has held well enough, on held-out rows, to be served."""

from dataclasses import dataclass

from kenroute.evaluation.reports.headline import shown
from kenroute.learning.watch import MARGIN
from kenroute.records import Json

_NOISE = 0.015  # how far below the allowed loss the figure may lie. The folds' policies saw fewer rows than this one
_DOUBT = 0.03  # how far below the allowed loss the interval may reach


@dataclass(frozen=True)
class Evidence:
    holds: bool
    words: str
    gain: float
    allowed_loss: float
    cost_share: float
    conversations: int


def evidence_of(found: Json, max_loss: float | None) -> Evidence:
    """`found` is what `tune` returned. Its figures are cross-fitted: each row's is of a policy made without it."""
    pick, count = found["picks"]["target"], found["changes"]["conversations"]
    gains, cost = [pick["gain"]], pick["cost_share"]
    if found["target"].keys() <= {"max_abstain", "max_loss"}:
        allowed = found["usual_loss"] if max_loss is None else max_loss / 100
        gains.append(found["picks"]["match"]["gain"])  # the folds' own, also where one model was then chosen
    else:  # the user asked for something else than the baseline's quality
        allowed = max(-pick["gain"]["value"], 0.0)
    words = (
        f"on {count:,} held-out conversations it costs {shown(cost, '.0%')} of the baseline, "
        f"and changes quality by {shown(pick['gain'], '+.1f', 100)} points"
    )
    # Rows that show no loss at all still leave room for three in their number.
    lowest = min(*(gain["low"] for gain in gains), pick["gain"]["value"] - 3 / count)
    losing = [name for name, one in found["applications"].items() if one["gain"]["high"] < -allowed - MARGIN]
    doubt = ""
    if min(gain["value"] for gain in gains) < -allowed - _NOISE:
        doubt = "That is too large a loss"
    elif lowest < -allowed - _DOUBT:
        doubt = "That is not yet certain enough"
    elif losing:
        doubt = f"The application '{losing[0]}' would lose more"
    words = f"{words}. {doubt}" if doubt else words
    return Evidence(
        not doubt, words, pick["gain"]["value"], allowed, 1.0 if cost["value"] is None else cost["value"], count
    )
