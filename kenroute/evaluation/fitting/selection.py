"""Fits a whole profile: which heads there are, and which signals earn a place in them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Literal

import numpy as np

from kenroute.evaluation.fitting.costs import PROMPT_BYTES, cost_head, cost_line
from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import WIDE, FittedHead, Fitter, predict
from kenroute.policies.fingerprints import query_traits, signal_fingerprint
from kenroute.signals.evidence import Context
from kenroute.signals.profile import Profile
from kenroute.signals.registry import needs_of
from kenroute.signals.signal import Key, Keys

MIN_ROWS = 30  # distinct questions
MIN_EACH = 5  # right answers, and wrong ones
COVERAGE = 0.9  # a signal recorded on a smaller share of the rows is not fused
# The log-loss, in nats a query and summed over the heads, that a signal must save per unit of cost, the most expensive
# route's mean cost being 1.
PRICE = 0.5
TreeFit = Literal["no", "fit", "left out too"]


@dataclass
class Fit:
    profile: Profile = field(default_factory=Profile)
    left_out: dict[Key, np.ndarray] = field(default_factory=dict)  # each head's predictions for the fitted rows
    dropped: list[dict] = field(default_factory=list)  # signals that did not earn their cost
    notes: list[str] = field(default_factory=list)
    fitters: dict[str, Fitter] = field(default_factory=dict)  # by route

    def evidence(self, route: str | None) -> Keys:
        """What the route's best informed head reads."""
        heads = self.profile.heads
        head = heads.get(Key("answer_confidence", route)) or heads.get(Key("route_confidence", route))
        return head.inputs if head else ()

    def with_heads(self, fitted: Mapping[Key, FittedHead], signals: Mapping[Key, Mapping[str, str]]) -> "Fit":
        """`signals` holds the fingerprints of what they read."""
        heads, targets, left_out = dict(self.profile.heads), dict(self.profile.targets), {}
        for key, one in fitted.items():
            heads[key], targets[key], left_out[key] = one.head, one.route, one.left_out
        profile = replace(self.profile, heads=heads, targets=targets, signals={**self.profile.signals, **signals})
        return replace(self, profile=with_quantiles(profile, left_out), left_out=self.left_out | left_out)


def fit_profile(table: Table, *, like: Profile | None = None, trees: TreeFit = "no") -> Fit:
    """With `like`, its heads are fitted again on the same inputs, and nothing is selected."""
    fit = Fit(_without_heads(table))
    routes = [name for name in table.routes if name != table.reference]
    shared: dict[bytes, Fitter] = {}
    for name in table.routes:
        graded = table.routes[name].graded
        fit.fitters[name] = shared.setdefault(graded.tobytes(), Fitter(table, graded))
    learnable = [name for name in routes if is_learnable(table, name, fit.notes)]
    before = [key for key in table.signals if needs_of(key).stage == "when"]
    heads: dict[Key, FittedHead] = {}

    def add(key: Key, route: str, inputs: Iterable[Key]) -> None:
        if like is None or key in like.heads:
            chosen = covered(table, route, like.heads[key].inputs if like else inputs) if route in learnable else []
            if chosen or key.name == "route_confidence":
                heads[key] = fit.fitters[route].linear(route, chosen)

    sunk = set(table.routes[table.direct].work) if table.direct else set()
    read = before if like else _select(table, fit, learnable, before, sunk)
    paid = {unit for key in read for unit in table.signals[key].work}
    if table.direct in routes and table.policy.in_process(table.policy.gate_model):
        add(Key("confidence"), str(table.direct), [key for key in read if key.scope is None])
    for route in routes:
        if len(np.unique(table.groups[table.routes[route].graded])) >= MIN_ROWS:
            add(Key("route_confidence", route), route, read)
    for route, columns in table.routes.items():
        key, inputs = Key("expected_cost", route), read
        if like is None:
            heads[key] = cost_line(table, route, paid)
        elif like.has(key) and PROMPT_BYTES in like.inputs(key):
            inputs = list(like.inputs(key))
        else:  # a line has no left-out values to speak of
            continue
        if not table.policy.in_process(table.policy.model_of(route)) and columns.graded.sum() >= MIN_ROWS:
            costed = cost_head(table, fit.fitters[route], route, covered(table, route, inputs), paid)
            heads |= {key: costed} if costed else {}
    for route in learnable:
        own = set(table.routes[route].work)
        after = [key for key in table.signals if key.scope == route and needs_of(key).stage == "verify"]
        if after := covered(table, route, after):
            # A policy may verify without ever asking the gate, so here the gate's signals must earn their cost anew.
            offered = [key for key in before if key in read or key.scope] + after
            chosen = offered if like else _select(table, fit, [route], offered, own)
            add(Key("answer_confidence", route), route, chosen)
        maps, signature = Key("kl_map", route), Key("kl_signature", route)
        if trees != "no" and maps in table.signals and (like is None or signature in like.heads):
            rows = table.routes[route].graded & table.signals[maps].present
            if not find_spec("lightgbm"):
                fit.notes.append(f"{signature} is not fitted; it needs: pip install 'kenroute[lightgbm]'")
            elif is_learnable(table, route, rows=rows):
                heads[signature] = Fitter(table, rows).trees(route, maps, left_out=trees == "left out too")
    for fitted in heads.values():
        # A row that the route did not answer was not fitted on, so the head's own prediction will do for it.
        rest = ~table.routes[fitted.route].graded
        if rest.any():
            fitted.left_out[rest] = predict(fitted.head, table.take(rest))
    return fit.with_heads(heads, {key: _fingerprint(table, key) for key in table.signals})


def with_quantiles(profile: Profile, values: Mapping[Key, np.ndarray]) -> Profile:
    chances = profile.chances
    known = {key: column[~np.isnan(column)] for key, column in values.items() if key in chances}
    levels = np.linspace(0, 1, 101)
    quantiles = {key: np.quantile(column, levels).astype(np.float32) for key, column in known.items() if len(column)}
    return replace(profile, quantiles={**profile.quantiles, **quantiles})


def is_learnable(table: Table, route: str, notes: list[str] | None = None, rows: np.ndarray | None = None) -> bool:
    notes = [] if notes is None else notes
    rows = table.routes[route].graded if rows is None else rows
    correct, groups = table.routes[route].correct[rows], table.groups[rows]
    questions, right, wrong = (len(np.unique(some)) for some in (groups, groups[correct], groups[~correct]))
    if questions < MIN_ROWS:
        notes.append(
            f"route {route} cannot be calibrated on {questions} distinct questions; it takes {MIN_ROWS} at least"
        )
    elif min(right, wrong) < MIN_EACH:
        notes.append(
            f"route {route} has {right} right and {wrong} wrong answers, and fitting takes {MIN_EACH} of each. "
            "Its route_confidence is a constant, and it has no other calibrated signal"
        )
    return questions >= MIN_ROWS and min(right, wrong) >= MIN_EACH


def covered(table: Table, route: str, keys: Iterable[Key]) -> list[Key]:
    graded = table.routes[route].graded
    return [key for key in keys if key in table.signals and table.signals[key].present[graded].mean() >= COVERAGE]


def _select(table: Table, fit: Fit, routes: Sequence[str], keys: Sequence[Key], paid: Collection[str]) -> list[Key]:
    """Backward elimination, a unit of work at a time, by the left-out loss of these routes' heads together."""

    def loss(chosen: Sequence[Key]) -> float:
        heads = [fit.fitters[route].linear(route, covered(table, route, chosen)) for route in routes]
        return sum(float(np.mean(head.losses)) for head in heads)

    def units(chosen: Iterable[Key]) -> dict[str, np.ndarray]:
        return {u: cost for key in chosen for u, cost in table.signals[key].work.items() if u not in paid}

    chosen = [key for key in keys if any(covered(table, route, [key]) for route in routes)]
    before_answer = all(needs_of(key).stage == "when" for key in keys)
    head = "route_confidence" if before_answer else f"answer_confidence@{routes[0]}"
    while True:
        blocks = [tuple(key for key in chosen if unit in table.signals[key].work) for unit in units(chosen)]
        # A wide reading of an answer or a context costs no model call, but time and room: it must at least do no harm.
        wide = [key for key in chosen if key.scope or needs_of(key) is Context]
        wide = [key for key in wide if table.signals[key].values.shape[1] > WIDE]
        if not (blocks or wide):
            return chosen
        now, verdicts = loss(chosen), []
        for block in dict.fromkeys(blocks + [(key,) for key in wide]):
            rest = [key for key in chosen if key not in block]
            saved = sum(_mean_cost(cost) for unit, cost in units(block).items() if unit not in units(rest))
            gain = loss(rest) - now
            # Whether the gate as a whole pays is for the sweep to say, which tries policies without it.
            whole_gate = before_answer and _has_gate(block) and not _has_gate(rest)
            verdicts.append((gain - (0 if whole_gate else PRICE * saved / table.cost_scale), gain, saved, block))
        worth, gain, saved, block = min(verdicts, key=lambda verdict: verdict[0])
        if worth > 0:
            return chosen
        chosen = [key for key in chosen if key not in block]
        fit.dropped.append({"from": head, "signals": list(map(str, block)), "gain": float(gain), "cost": float(saved)})


def _has_gate(keys: Iterable[Key]) -> bool:
    return any(needs_of(key).source == "gate" for key in keys)


def _mean_cost(cost: np.ndarray) -> float:
    return float(cost[cost > 0].mean()) if cost.any() else 0.0


def _fingerprint(table: Table, key: Key) -> Mapping[str, str]:
    """Agreement is not recorded, but worked out from the answers."""
    return signal_fingerprint(table.policy, key, None) if key.name == "agreement" else table.run.signals[key]


def _without_heads(table: Table) -> Profile:
    run, sample = table.run, table.rows[:: 1 + len(table) // 200]
    traits = Counter(trait for row in sample for trait in query_traits(row.parsed()))
    return Profile(
        routes={route: run.routes[route] for route in table.routes},
        grader=str(run.grading),
        reference=run.grading.reference,
        traits=tuple(sorted(trait for trait, count in traits.items() if count >= len(sample) / 2)),
        questions=np.unique(table.groups),
    )
