"""What a sweep found, as records. Every interval is 95%, and paired with the large route's."""

from dataclasses import asdict, dataclass
from typing import Any

from kenroute.evaluation.fitting.statistics import Interval
from kenroute.records import Json

NOISE = 1e-6


def is_positive(figure: Interval) -> bool:
    return (figure["low"] or 0) > NOISE


@dataclass(frozen=True)
class Figures:
    """Of one policy."""

    quality: Interval  # accuracy or agreement
    gain: Interval  # wins less losses, beside the baseline
    cost: Interval
    cost_share: Interval
    saving_per_1000: Interval
    error: Interval
    abstained: Interval
    escalated: Interval
    mix: dict[str, float]  # by route: the share of the rows that it answers

    @property
    def point(self) -> tuple[float, float]:
        return self.cost["value"], self.quality["value"]


@dataclass(frozen=True)
class RandomMix:
    shares: dict[str, float]
    cost: float
    quality: Interval
    gain: Interval


@dataclass(frozen=True)
class Compared(Figures):
    """Also beside the best random mix of single routes that costs no more."""

    over_mixing: Interval
    random_mix: RandomMix


@dataclass(frozen=True)
class Pick(Compared):
    routes: list[Json]  # as in a policy file
    cost_weight: float | None
    calls: dict[str, float]  # by route: the share of the rows on which it is paid
    waits: Interval  # the share of the requests that wait for a second call

    @property
    def chooses(self) -> bool:
        first, *others = (route for route in self.routes if not route.get("abstain"))
        return bool(others or first.get("when") or first.get("verify"))

    @property
    def pays(self) -> bool:
        return self.chooses and is_positive(self.over_mixing)


@dataclass(frozen=True)
class Curve:
    """What is read off the best policies for a range of budgets."""

    cost_to_match: Interval
    gain_at_same_cost: Interval
    gain_over_mixing: Interval


@dataclass(frozen=True)
class Summary(Curve):
    """Of all rows, or of one set."""

    rows: int
    never_abstaining: Curve
    picks: dict[str, Compared]
    always: dict[str, Figures]
    oracle: Figures
    signals: list[Json]


@dataclass(frozen=True)
class Written:
    """The policy in the folder."""

    file: str
    hash: str
    calls: dict[str, float]
    certificate: Json | None
    rows: list[Json]


@dataclass(frozen=True)
class Changes:
    """How many rows only the baseline gets right, and how many only the policy."""

    rows: int
    worse: int
    better: int
    conversations: int
    conversations_worse: int  # those that hold a worse step
    examples: list[Json]


@dataclass(frozen=True)
class Report(Summary):
    measure: str  # "accuracy" or "agreement"
    counts_wins: bool  # a judge's, so that a gain can be had under "agreement" too
    usual_loss: float  # what counts as matching the baseline
    grader: str
    logged_grades: float  # the share of the grades that came with the rows
    unit: str
    held_out: str
    fitted_rows: int
    candidates: int
    small: str
    large: str
    actions: dict[str, str]
    target: dict[str, float]
    sets: dict[str, Summary]
    applications: dict[str, Figures]  # of the featured policy
    frontier: dict[str, list[Figures]]
    two_routes: list[Json]
    reliability: dict[str, list[Json]]
    risk_coverage: dict[str, list[Json]]
    policy: Written | None
    unmet: str | None
    one_model: str  # the route to use without a router
    shown: str  # the pick that the report leads with
    latency: dict[str, Json]
    mistakes: list[Json]
    changes: Changes
    notes: list[str]

    @property
    def quality(self) -> str:
        """What a gain is of."""
        return "judged quality" if self.counts_wins else self.measure

    @property
    def featured(self) -> Pick:
        pick = self.picks[self.shown]
        assert isinstance(pick, Pick)
        return pick

    @property
    def pays(self) -> bool:
        """With no policy to speak of: whether routing beats the random mixes over the range of budgets."""
        return self.featured.pays if self.policy else is_positive(self.gain_over_mixing)

    def plain(self, record: Any) -> Json:
        """This record or a part of it as files show it, where quality goes by the measure's name."""

        def named(fields: list[tuple[str, Any]]) -> Json:
            return {self.measure if name == "quality" else name: value for name, value in fields}

        return asdict(record, dict_factory=named)
