"""What a user asks of a policy, and the candidate that best gives it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.losses import NOISE, Losses, usual_loss
from kenroute.evaluation.search.search import HANDICAP, Search
from kenroute.policies.schema import Policy

_BOUNDS = ("min_accuracy", "max_cost", "escalate_share", "max_abstain", "max_error", "max_loss")
_UNASKED_LOSS_PRICE = 5
_SLACK = 1e-5  # relative; the search adds in float32


class Unmet(KenrouteError):
    """No policy meets the target."""


@dataclass(frozen=True)
class Target:
    min_accuracy: float | None = None  # right answers among all queries
    max_cost: float | None = None  # the mean, in the policy's unit
    escalate_share: float | None = None
    max_abstain: float | None = None
    max_error: float | None = None  # wrong answers among the answered; `certifying` sees to it
    delta: float = 0.1  # the chance that the certificate is wrong
    keep_routes: bool = False
    match: bool = False
    max_loss: float | None = None  # of quality beside the baseline, in points
    must_stream: bool = False
    loss_price: float = 1  # a point of quality is given up only for this many of the bill
    is_percent: bool = False  # `max_cost` is in percent of the baseline's, until `for_run` knows that

    def __post_init__(self) -> None:
        if not 0 < self.delta < 1:
            raise InputError(f"delta is {self.delta:g}; give a chance between 0 and 1, such as 0.1")
        for name, value in self.given().items():
            if name == "max_cost":
                if not value >= 0:
                    raise InputError(f"max_cost is {value:g}; give a cost of 0 or more")
            elif name == "max_loss":
                if not 0 <= value <= 100:
                    raise InputError(f"max_loss is {value:g}; give points from 0 to 100, such as 2")
            elif not 0 <= value <= 1 or (name == "max_error" and value in (0, 1)):
                hint = f"; did you mean {value / 100:g}?" if 1 < value <= 100 else ""
                raise InputError(f"{name} is {value:g}; give a share between 0 and 1{hint}")

    @classmethod
    def parse(cls, min_accuracy: float | None, max_cost: float | str | None, *others: Any) -> "Target":
        """The fields in their order, where the cost may be a share such as "60%"."""
        text = str(max_cost).strip()
        try:
            cost = None if max_cost is None else float(text.removesuffix("%"))
        except ValueError:
            raise InputError(f"max_cost is {max_cost!r}; give a mean cost, or a share such as 60%") from None
        return replace(cls(min_accuracy, cost, *others), is_percent=text.endswith("%"))

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in self.given().items())

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name in _BOUNDS and value is not None}

    @property
    def only_matches(self) -> bool:
        return (self.match or self.max_loss is not None) and self.given().keys() <= {"max_abstain", "max_loss"}

    def matching(self, table: Table) -> "Target":
        """The cheapest that is as good as the baseline."""
        if self.max_loss is not None:
            return Target(max_loss=self.max_loss, max_abstain=self.max_abstain)
        return Target(max_loss=100 * usual_loss(table), max_abstain=self.max_abstain, loss_price=_UNASKED_LOSS_PRICE)

    @property
    def leading(self) -> str:
        """Which of the picks a report leads with."""
        return "match" if self.only_matches or self.max_error or not self.given() else "target"

    def for_run(self, table: Table) -> "Target":
        cost, abstain = self.max_cost, self.max_abstain
        if cost and self.is_percent:
            cost *= table.large_cost / 100
        if abstain is None and (self.match or self.max_loss is not None or (self.max_error and table.reference)):
            abstain = 0.0  # a doubtful query goes to the baseline, so the aim is thrift
        return replace(self, max_cost=cost, max_abstain=abstain, is_percent=False)

    def one_model(self, table: Table) -> str:
        """The route to use without a router: the best within the cost, or the cheapest that is good enough."""
        cost = {name: route.cost.mean() for name, route in table.routes.items()}
        cheapest_first = sorted(cost, key=lambda name: cost[name])
        quality = {name: table.routes[name].score.mean() for name in cheapest_first}
        if self.min_accuracy is not None:
            allowed = [name for name in quality if table.routes[name].correct.mean() >= self.min_accuracy][:1]
        elif self.max_cost is not None:
            allowed = [name for name in quality if cost[name] <= self.max_cost * (1 + _SLACK)] or cheapest_first[:1]
        else:
            losses, loss = Losses(table), self.matching(table).max_loss or 0
            gaps = losses.shortfall(np.array([losses.amounts(name).sum(axis=0) for name in quality]), loss / 100)
            allowed = [name for name, gap in zip(quality, gaps, strict=True) if not gap or name == table.large][:1]
        return max(allowed or cheapest_first, key=lambda name: quality[name])

    def shortfall(self, search: Search) -> np.ndarray:
        """How far each candidate is from the bounds: 0 where it meets them all."""
        gaps = [np.zeros(len(search))]
        if self.min_accuracy is not None:
            gaps.append(self.min_accuracy - search.accuracy)
        if self.max_cost is not None:
            gaps.append((search.cost - self.max_cost * (1 + _SLACK)) / search.table.cost_scale)
        if self.escalate_share is not None:
            gaps.append(search.escalated - self.escalate_share)
        if self.max_abstain is not None:
            gaps.append(1 - search.answered - self.max_abstain)
        if self.max_loss is not None:
            gaps.append(search.losses.shortfall(search.sums, self.max_loss / 100))
        return np.where(np.array(gaps) > 1e-9, gaps, 0).sum(axis=0)

    def preference(self, search: Search) -> np.ndarray:
        """Higher is better. With a floor on quality, the cheapest; with a ceiling on spending, the most accurate."""
        cost = search.cost / search.table.baseline_cost
        if self.max_loss is not None:
            gain = np.minimum(search.gain, search.expected - search.baseline)
            return -cost - 4 * HANDICAP * search.thresholds + self.loss_price * np.minimum(gain, 0)
        if self.min_accuracy is not None or (self.max_error is not None and self.max_abstain is not None):
            return -cost - 4 * HANDICAP * search.thresholds
        if list(self.given()) == ["max_abstain"]:
            return search.expected / np.maximum(search.answered, 1e-9) - HANDICAP * (search.thresholds + cost)
        return search.merit - 2 * HANDICAP * cost

    def pick(self, search: Search) -> tuple[int, bool]:
        """The best candidate and True, or else the nearest and False."""
        shortfall = self.shortfall(search)
        allowed = shortfall == shortfall.min()
        floor = self.min_accuracy
        if self.max_loss is not None:
            floor = search.baseline - (self.max_loss / 100 or NOISE)
        if floor is not None:
            steady = allowed & (search.expected >= floor - _SLACK)
            allowed = steady if steady.any() else allowed
        return int(np.argmax(np.where(allowed, self.preference(search), -np.inf))), bool(shortfall.min() == 0)

    def meeting(self, search: Search) -> Policy:
        best, met = self.pick(search)
        if not met:
            measure, unit = search.table.run.grading.measure, search.table.policy.cost_unit
            raise Unmet(
                f"no candidate meets the target on the fitting rows. The nearest has {measure} "
                f"{search.accuracy[best]:.3f} at {search.cost[best]:.3g} {unit} a query, escalates "
                f"{search.escalated[best]:.1%} and abstains on {1 - search.answered[best]:.1%}; loosen the target"
            )
        return search.policy(best)
