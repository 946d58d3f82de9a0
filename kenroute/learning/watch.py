"""The test that sends traffic back to the baseline, and how much of the traffic it needs.

It bets that the mean gain beside the baseline is below what is allowed. While that is false no bet is favourable, so by
Ville's inequality the winnings ever reach 1 / FALSE_ALARMS with at most that chance, however often they are looked at.
Each comparison starts a small new stake, so that a long good past does not hide a late fall.
"""

import math
from dataclasses import dataclass, field

FALSE_ALARMS = 0.05
USUAL_SHARE = 0.05  # of the conversations, while nothing looks wrong
MARGIN = 0.01  # beyond the allowed loss, since tuning knows a policy's quality only so well
_BETS = (0.25, 0.5, 0.9)  # for a small, a large and a total fall
_HALF_STAKED = 200  # comparisons, by which half of all the stakes are placed
_AFTER_A_CHANGE = 2.0  # suspicion, in lost comparisons; with this much, every conversation is compared
_FORGETTING = 0.98
_ENOUGH = 300  # comparisons, to set a policy beside another
_COST_WINDOW = 250  # conversations


@dataclass
class Watch:
    """Plain fields, so that it is stored as JSON."""

    compared: int = 0
    winnings: list[float] = field(default_factory=lambda: [0.0] * len(_BETS))
    suspicion: float = _AFTER_A_CHANGE
    gains: list[int] = field(default_factory=lambda: [0, 0])  # of the present policy: their sum, and their number
    costs: list[list[float]] = field(default_factory=list)  # of recent conversations: as served, and at the baseline

    def see(self, gain: int, allowed_loss: float, turn: int = 1) -> None:
        """A conversation's steps tend to fail together, so its n-th has an n-th of the bet."""
        bound = allowed_loss + MARGIN
        excess = (-gain - bound) / (1 + bound)  # at least -1
        self.compared += 1
        self.gains = [self.gains[0] + gain, self.gains[1] + 1]
        stake = _HALF_STAKED / ((_HALF_STAKED + self.compared - 1) * (_HALF_STAKED + self.compared))
        pairs = zip(self.winnings, _BETS, strict=True)
        self.winnings = [(won + stake) * (1 + bet / turn * excess) for won, bet in pairs]
        self.suspicion = max(_FORGETTING * self.suspicion + excess, 0.0)

    def pay(self, served: float, at_the_baseline: float, turn: int = 1) -> None:
        if turn == 1 or not self.costs:
            self.costs = [*self.costs[1 - _COST_WINDOW :], [0.0, 0.0]]
        self.costs[-1][0] += served
        self.costs[-1][1] += at_the_baseline

    def changed(self) -> None:
        """The test goes on across policies, so that its false alarms are bounded over all of them together."""
        self.suspicion, self.gains, self.costs = max(self.suspicion, _AFTER_A_CHANGE), [0, 0], []

    def has_shown(self, gain: float) -> bool:
        """Whether the present policy has done as well as that since it was taken."""
        total, count = self.gains
        return count >= _ENOUGH and total / count >= gain

    @property
    def has_fallen(self) -> bool:
        return sum(self.winnings) / len(_BETS) >= 1 / FALSE_ALARMS

    @property
    def cost_share(self) -> float:
        """0 until there are enough conversations to tell."""
        if len(self.costs) < _COST_WINDOW:
            return 0.0
        served, baseline = map(sum, zip(*self.costs, strict=True))
        return served / baseline if baseline else 0.0

    def share(self, thrift: float = 1.0) -> float:
        """It rests only on earlier comparisons, which keeps the test valid. `thrift` scales the usual share."""
        return min(USUAL_SHARE * (thrift - 1 + math.exp(1.5 * min(self.suspicion, 3.0))), 1.0)
