"""Measures every candidate policy on the fitting rows' out-of-fold predictions."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.candidates import Candidates
from kenroute.evaluation.search.losses import Losses
from kenroute.evaluation.search.simulation import Predictions, Simulation
from kenroute.policies.schema import Policy
from kenroute.signals.signal import Key, rival_key

_CELLS = 1_000_000  # settings x rows at a time, which bounds the memory
# Among thousands of candidates, the best by grades alone is partly the luckiest. Mixing in each answer's predicted
# chance of being right steadies the choice, and so does a small handicap for each threshold.
GRADE_SHARE = 0.5
HANDICAP = 0.002
_CHANCES = ("route_confidence", "answer_confidence")
_SCREENING_ROWS = 1200
_FINALISTS = 4  # of each kind


class Search:
    """Each array holds one mean per candidate."""

    def __init__(self, table: Table, predictions: Predictions, grids: Sequence[Candidates]) -> None:
        self.table, self._grids = table, grids
        self.losses = Losses(table)
        amounts = cache(lambda route: self.losses.amounts(route).astype(np.float32))
        step, totals, sums = max(1, _CELLS // len(table)), [], []
        for one in grids:
            chances = predictions if one.predictions is None else one.predictions
            for start in range(0, len(one), step):
                simulation = Simulation(one.plan, table, chances, one.some(start, start + step))
                count = min(step, len(one) - start)
                totals.append(_totals(simulation, table, chances, count))
                taken = (rows.astype(np.float32) @ amounts(route) for route, rows in simulation.taken.items())
                sums.append(sum(taken, np.zeros((count, 1))))
        self.sums = np.concatenate(sums)  # for `losses`
        self.baseline = float(table.routes[table.large].score.mean())
        self.gain = self.sums[:, 0] / len(table) - self.baseline
        means = np.concatenate(totals).T / len(table)
        self.answered, self.accuracy, self.expected = means[:3]
        self.checked, self.checked_right = means[3:5]  # answers that a grader saw, which a reference's are not
        self.escalated, self.cost = means[5:]
        sizes = [len(one) for one in grids]
        self.thresholds = np.repeat([len(one.settings) if one.freedom is None else one.freedom for one in grids], sizes)
        self._starts = np.cumsum([0, *sizes])

    def __len__(self) -> int:
        return len(self.cost)

    @property
    def merit(self) -> np.ndarray:
        """What candidates are ranked by where accuracy is wanted."""
        return self.expected - HANDICAP * self.thresholds

    def policy(self, candidate: int) -> Policy:
        owner = bisect(self._starts, candidate) - 1
        return self._grids[owner].policy(candidate - self._starts[owner])


def screened(table: Table, predictions: Predictions, grids: Sequence[Candidates]) -> Sequence[Candidates]:
    """On a large run, only the candidates that are among the best of their kind on a sample of its rows.

    Candidates are of a kind if they cost, abstain and escalate about as much, so every target keeps its contenders.
    """
    if len(table) < 2 * _SCREENING_ROWS or sum(map(len, grids)) < 2000:
        return grids
    sample = np.zeros(len(table), bool)
    sample[np.argsort(table.groups, kind="stable")[:_SCREENING_ROWS]] = True
    search = Search(table.take(sample), {key: values[sample] for key, values in predictions.items()}, grids)
    traits = np.ceil([search.cost / table.cost_scale * 30, (1 - search.answered) * 12, search.escalated * 12]).T
    kind = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    order = np.lexsort((-search.merit, kind))
    kept = search.thresholds == 0
    kept[order[np.arange(len(order)) - np.searchsorted(kind[order], kind[order]) < _FINALISTS]] = True
    parts = zip(grids, np.split(kept, np.cumsum([len(one) for one in grids])[:-1]), strict=True)
    return [replace(one, settings={s: v[keep] for s, v in one.settings.items()}) for one, keep in parts if keep.any()]


def _amounts(table: Table, route: str, chances: Iterable[np.ndarray | None]) -> np.ndarray:
    """[rows, 5]: what taking the route adds to each total. Later chances, where known, overrule earlier ones."""
    correct = table.routes[route].correct.astype(float)
    chance = correct
    for values in chances if route != table.reference else ():
        if values is not None:
            chance = np.where(np.isnan(values), chance, values)
    expected = GRADE_SHARE * correct + (1 - GRADE_SHARE) * chance + table.routes[route].better
    amounts = np.column_stack([np.ones(len(table)), correct, expected])
    return np.hstack([amounts, amounts[:, :2] * (route != table.reference)]).astype(np.float32)


def _by_evidence(
    simulation: Simulation, route: str, predictions: Predictions
) -> Iterator[tuple[np.ndarray, list[np.ndarray | None]]]:
    """The rows that a route takes, in parts, each with the chances that know all that was seen on the way.

    A row on which a draft was rejected is harder than a head that has not seen the draft can know.
    """
    rows, own = simulation.taken[route], [predictions.get(Key(name, route)) for name in _CHANCES]
    names = list(simulation.taken)
    earlier = [n for n in names[: names.index(route)] if simulation.opinions[n] or rival_key(n, route) in predictions]

    def unseen_by(check: str, among: Sequence[str]) -> np.ndarray:
        drafted = [simulation.drafted[name] for name in among if name not in simulation.opinions[check]]
        return reduce(np.logical_or, drafted, np.zeros((1, 1), bool))

    if route in simulation.checked:
        blind = rows & unseen_by(route, earlier)
        yield from ((rows & ~blind, own), (blind, [])) if earlier else [(rows, own)]
        return
    while earlier:
        check = earlier.pop()
        after = rows & simulation.drafted[check]
        blind, rows = after & unseen_by(check, earlier), rows & ~after
        yield after & ~blind, [predictions.get(rival_key(check, route))]
        if earlier:
            yield blind, []
    yield rows, own


def _totals(simulation: Simulation, table: Table, predictions: Predictions, settings: int) -> np.ndarray:
    totals = np.zeros((settings, 7))
    for route in simulation.taken:
        for rows, chances in _by_evidence(simulation, route, predictions):
            totals[:, :5] += rows.astype(np.float32) @ _amounts(table, route, chances)
    totals[:, 5] = simulation.escalated.sum(axis=1)
    totals[:, 6] = simulation.surcharge().sum(axis=1)
    for paid, cost in simulation.payments():
        totals[:, 6] += paid.astype(np.float32) @ cost.astype(np.float32)
    return totals
