"""What a user asks of a policy, and the candidate that best gives it."""

import math
from dataclasses import asdict, dataclass, replace

import numpy as np

from kenroute.errors import InputError, KenrouteError
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.search import HANDICAP, Search
from kenroute.policies.schema import Policy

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

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            share = name != "max_cost"
            if not 0 <= value <= (1 if share else math.inf) or (name == "max_error" and value in (0, 1)):
                hint = f"; did you mean {value / 100:g}?" if share and 1 < value <= 100 else ""
                raise InputError(
                    f"{name} is {value:g}; give a {'share between 0 and 1' if share else 'cost of 0 or more'}{hint}"
                )

    def given(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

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
        return np.where(np.array(gaps) > 1e-9, gaps, 0).sum(axis=0)

    def preference(self, search: Search) -> np.ndarray:
        """Higher is better. With a floor on quality, the cheapest; with a ceiling on spending, the most accurate."""
        cost = search.cost / search.table.baseline_cost
        if self.min_accuracy is not None or (self.max_error is not None and self.max_abstain is not None):
            return -cost - 4 * HANDICAP * search.thresholds
        if list(self.given()) == ["max_abstain"]:
            return search.expected / np.maximum(search.answered, 1e-9) - HANDICAP * (search.thresholds + cost)
        return search.merit - 2 * HANDICAP * cost

    def pick(self, search: Search) -> tuple[int, bool]:
        """The best candidate and True, or else the nearest and False."""
        shortfall = self.shortfall(search)
        allowed = shortfall == shortfall.min()
        if (
            self.min_accuracy is not None
            and (steady := allowed & (search.expected >= self.min_accuracy - _SLACK)).any()
        ):
            allowed = steady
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


@dataclass(frozen=True)
class Aim:
    """A sweep's target as the user gave it, checked before any work is done."""

    bounds: Target  # without the cost, which may depend on the run
    max_cost: float | str | None  # a mean cost, or a share of the baseline's such as "60%"
    delta: float
    keep_routes: bool
    match: bool

    def __post_init__(self) -> None:
        if not 0 < self.delta < 1:
            raise InputError(f"delta is {self.delta:g}; give a chance between 0 and 1, such as 0.1")
        self._with_cost(1.0)

    @property
    def gives_a_policy(self) -> bool:
        return self.match or self.max_cost is not None or bool(self.bounds.given())

    def target(self, table: Table) -> Target:
        return self._with_cost(float(table.routes[table.large].cost.mean()))

    def _with_cost(self, baseline: float) -> Target:
        if self.max_cost is None:
            return self.bounds
        text = str(self.max_cost).strip()
        try:
            cost = float(text.removesuffix("%"))
        except ValueError:
            raise InputError(f"max_cost is {self.max_cost!r}; give a mean cost, or a share such as 60%") from None
        return replace(self.bounds, max_cost=cost * (baseline / 100) if text.endswith("%") else cost)
