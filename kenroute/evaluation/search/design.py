"""Designs cascades over a pool of models: which to keep, in which order, and on which evidence.

A design is some checked routes, whose answer is kept if it is worth more than asking further, and then a tail, of which
the prompt picks one. A single number, the weight of cost against accuracy, sets every decision, which leaves little to
overfit. Designs grow from the best so far, among a fixed number of models, so a larger pool adds almost no work.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from kenroute.cascades.plan import score_keys
from kenroute.evaluation.fitting.checks import Checks
from kenroute.evaluation.search.candidates import Candidates, gated, recorded_plan, rounded
from kenroute.evaluation.search.contenders import Contenders
from kenroute.evaluation.search.search import Search
from kenroute.evaluation.search.simulation import COST_WEIGHT, Predictions, Slot, column
from kenroute.policies.conditions import Condition
from kenroute.policies.schema import Policy
from kenroute.signals.signal import Key

_WEIGHTS = 32  # tried for each design
_DOUBTS = (0.0, 0.04)  # by how much an answer must beat asking further; a later check is worth more than its score
_HOPES = (0.0, -0.06, -0.15)  # how far behind a later route a draft may start and still be asked for
_FLOORS = np.linspace(0.05, 0.9, 10)  # shares of the last route's answers to withhold
_ROUNDS = 2
_MAX_CHECKS = 3
_KEPT = 2  # designs for each weight


@dataclass(frozen=True)
class Attempt:
    """A route whose draft is checked."""

    route: str
    opinions: tuple[str, ...] = ()  # routes


@dataclass(frozen=True)
class Design:
    checks: tuple[Attempt, ...]
    tail: tuple[str, ...]  # cheapest first
    by_agreement: bool = False  # the opinions alone decide, so no profile is needed
    skips: bool = False  # a draft is not asked for where the prompt looks hopeless for it
    abstains: bool = False

    @property
    def routes(self) -> list[str]:
        return [*(check.route for check in self.checks), *self.tail]

    @property
    def asked(self) -> set[str]:
        return {*self.routes, *(name for check in self.checks for name in check.opinions)}


class Designer:
    def __init__(self, checks: Checks, contenders: Contenders) -> None:
        self._table, self._checks, self._pool = checks.table, checks, contenders
        self._grids: dict[Design, Candidates | None] = {}
        self._worth: dict[Design, np.ndarray] = {}  # by weight: the best merit less weighted cost of its settings

    @property
    def tried(self) -> int:
        return sum(len(grid) for grid in self._grids.values() if grid)

    def designs(self) -> list[Design]:
        singles = [Design((), (name,)) for name in self._pool.routes]
        by_prompt = [Design((), tail) for tail in self._pool.tails]
        self._measure([*singles, *by_prompt, *self._first_checks()])
        self._measure(self._checked_tails())
        for _ in range(_ROUNDS):
            self._measure(one for design in self._best(1, checked=True) for one in self._variations(design))
        best = [*self._best(_KEPT), *self._best(1, checked=True)]
        consulting = (design for design in best if len(design.checks) == 1 and design.checks[0].opinions)
        plain = [replace(design, by_agreement=True, tail=design.tail[-1:]) for design in consulting]
        careful = [replace(design, abstains=True) for design in self._best(1)]
        return list(dict.fromkeys([*singles, *by_prompt, *best, *plain, *careful]))

    def grids(self, designs: Iterable[Design]) -> list[Candidates]:
        return [grid for grid in map(self._grid, designs) if grid]

    def _first_checks(self) -> Iterator[Design]:
        pool = self._pool
        checks = [Attempt(name) for name in pool.drafters]
        checks += [Attempt(better, (worse,)) for worse, better in combinations(pool.by_accuracy(pool.speakers), 2)]
        for check in checks:
            for last in pool.above(check.route):
                if last not in check.opinions:
                    yield Design((check,), (last,))

    def _checked_tails(self) -> Iterator[Design]:
        """The prompt picks where to start, and the cheaper starts are checked."""
        for tail in self._pool.tails:
            for count in range(1, min(len(tail), _MAX_CHECKS + 1)):
                if tail[count - 1] in self._pool.drafters:
                    yield Design(tuple(map(Attempt, tail[:count])), tail[count:], skips=True)
        for design in self._best(1, checked=True):
            check = design.checks[0]
            for tail in self._pool.tails:
                if later := tuple(name for name in tail if self._pool.cost[name] > self._pool.cost[check.route]):
                    yield Design((check,), tuple(name for name in later if name not in check.opinions) or design.tail)

    def _variations(self, design: Design) -> Iterator[Design]:
        """One step from a design: another tail, one more opinion, one more check, or a draft that may be skipped."""
        pool, first, last = self._pool, design.checks[0], design.checks[-1]
        unused = [name for name in pool.routes if name not in design.asked]
        speakers = [name for name in pool.speakers if name in unused]
        yield replace(design, skips=not design.skips)
        for name in pool.above(last.route):
            if name in unused:
                yield replace(design, tail=pool.by_cost([*design.tail, name]))
        if len(first.opinions) == 1:
            for name in speakers:
                yield replace(design, checks=(Attempt(first.route, (*first.opinions, name)), *design.checks[1:]))
        if len(design.checks) == _MAX_CHECKS:
            return
        for name in [name for name in pool.drafters if name in unused and pool.cost[name] < pool.cost[first.route]]:
            yield replace(design, checks=(Attempt(name), *design.checks))
        # What has been asked is a free opinion for a later check.
        heard = tuple(name for name in (last.route, *last.opinions) if name in pool.speakers)
        for name in pool.above(last.route):
            tail = tuple(other for other in design.tail if other != name)
            if tail and (name in unused or name in design.tail):
                opinions = heard if self._table.routes[name].has_text else ()
                yield replace(design, checks=(*design.checks, Attempt(name, opinions)), tail=tail)
        if len(first.opinions) == 1:  # the opinion alone may do, and is then reused
            yield replace(design, checks=(Attempt(first.opinions[0]), *design.checks))

    def _measure(self, designs: Iterable[Design]) -> None:
        for design in designs:
            if design not in self._worth and (grid := self._grid(design)):
                search = Search(self._table, {}, [grid])  # a design's grid has predictions of its own
                self._worth[design] = (search.merit - self._pool.weights[:, None] * search.cost).max(axis=1)

    def _best(self, count: int, *, checked: bool = False) -> list[Design]:
        designs = [design for design in self._worth if design.checks or not checked]
        if not designs:
            return []
        ranks = np.argsort([-self._worth[design] for design in designs], axis=0, kind="stable")[:count]
        return [designs[number] for number in dict.fromkeys(ranks.ravel().tolist())]

    def _grid(self, design: Design) -> Candidates | None:
        if design not in self._grids:
            self._grids[design] = self._arranged(design)
        return self._grids[design]

    def _arranged(self, design: Design) -> Candidates | None:
        """None where the run cannot give the evidence that the design reads."""
        if len(set(design.routes)) < len(design.routes):
            return None
        policy = self._policy(design)
        fit = self._checks.fit_for(policy)
        plan = recorded_plan(self._table, policy, fit.profile)
        if plan is None:
            return None
        axes: dict[tuple[Slot, ...], Sequence[float] | np.ndarray] = {}  # the slots of one axis share their value
        if not design.by_agreement and len(design.routes) > 1:
            axes[COST_WEIGHT,] = self._weights(design, fit.left_out)
            if design.checks and not design.abstains:
                axes[tuple((c.route, "verify", "answer_advantage", "at_least") for c in design.checks)] = _DOUBTS
        if design.skips and not design.by_agreement:
            axes[tuple((c.route, "when", "advantage", "at_least") for c in design.checks)] = _HOPES
        if design.abstains:
            sureness = fit.left_out[Key("answer_confidence", design.tail[-1])]
            if np.isnan(sureness).all():
                return None
            slot = design.tail[-1], "verify", "answer_confidence", "at_least"
            axes[slot,] = rounded(np.nanquantile(sureness, _FLOORS))
            if (COST_WEIGHT,) in axes:
                axes[COST_WEIGHT,] = axes[COST_WEIGHT,][::4]
        values = np.array(list(product(*axes.values()))).T
        settings = {slot: row for slots, row in zip(axes, values, strict=True) for slot in slots}
        steps = len(design.asked) + len(design.checks[1:]) + design.skips + design.abstains + bool(axes) - 1
        return Candidates(plan, settings, fit.left_out, freedom=steps / 2)

    def _policy(self, design: Design) -> Policy:
        own, routes = self._table.policy, []
        for check in design.checks:
            when = "advantage" if design.skips and not design.by_agreement else None
            route = gated(own.route(check.route), when, "answer_advantage")
            update: dict[str, object] = {"second_opinions": tuple(own.route(name).model for name in check.opinions)}
            if design.by_agreement:
                update["verify"] = Condition.model_validate({"agreement": {"at_least": 1}})
            routes.append(route.changed(**update))
        routes += [gated(own.route(name), "advantage") for name in design.tail[:-1]]
        routes.append(gated(own.route(design.tail[-1]), verify="answer_confidence" if design.abstains else None))
        is_scored = len(routes) > 1 and not design.by_agreement
        gate = own.gate.changed(may_abstain=False) if is_scored else own.gate
        return own.changed(routes=tuple(routes), gate=gate)

    def _weights(self, design: Design, predictions: Predictions) -> np.ndarray:
        """The weights at which rows change hands between neighbouring routes, so that all shares are reached."""
        evens = []
        for number, (route, later) in enumerate(zip(design.routes, design.routes[1:], strict=False)):
            key = Key("answer_advantage" if number < len(design.checks) else "advantage", route)
            (own, own_cost), (rival, rival_cost) = (
                [column(self._table, predictions, one) if one else 0.0 for one in score_keys(key, name)]
                for name in (route, later)
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                even = np.asarray(rival - own) / (rival_cost - own_cost)
            evens.append(even[np.isfinite(even) & (even > 0)])
        pooled = np.concatenate(evens)
        levels = np.linspace(0.02, 0.98, _WEIGHTS - 1)
        weights = np.quantile(pooled, levels) if len(pooled) else np.zeros(0)
        if len(pooled) and self._table.chains:  # a warm cache shrinks the differences in cost
            weights = np.r_[weights[::2], np.geomspace(weights[0] / 3, weights[-1] * 20, _WEIGHTS // 2)]
        return np.unique([0.0, *rounded(weights)])
