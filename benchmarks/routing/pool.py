"""Cost against accuracy on a pool of logged models, cross-fitted, beside two published kinds of router.

python -m benchmarks.routing.pool POOL.jsonl.gz PRICES.json --out FOLDER [--states STATES.npy]

The run is kept in FOLDER, so the prompts are embedded once. All methods share the sweep's five folds, pick a setting
for each budget on the fitting rows, and never abstain.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

from kenroute.evaluation import record, sweep
from kenroute.evaluation.fitting.selection import fit_profile
from kenroute.evaluation.fitting.statistics import auroc, first_reach
from kenroute.evaluation.reports.headline import shown
from kenroute.evaluation.reports.scorecard import Scorecard
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.evaluation.search.picking import _BUDGETS
from kenroute.evaluation.search.simulation import Outcomes
from kenroute.fitting.heads import predict
from kenroute.fitting.readings import FOLDS, SignalColumns
from kenroute.signals.signal import Key

EMBEDDING, STATE = Key("query_embedding"), Key("query_state")
WEIGHTS = np.r_[0, np.geomspace(0.001, 30, 80)]  # of the cost, as a share of the best model's
CLUSTERS, NEIGHBOURS = (4, 16, 64), (20, 80, 320)


def pool_policy(prices: Path, url: str = "http://127.0.0.1:9/v1") -> dict:
    """A complete log calls no model, so the address is never used."""
    models = {
        name: {"url": url, "name": name, "price": price} for name, price in json.loads(prices.read_text()).items()
    }
    return {"version": 2, "models": models, "routes": [{"name": name, "model": name} for name in models]}


def by_cluster(train: Table, test: Table, clusters: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each model's accuracy and cost in the prompt's cluster, as in Avengers-Pro. No row counts in its own."""
    means = KMeans(clusters, n_init=2, random_state=0).fit(train.signals[EMBEDDING].values)
    own, other = means.labels_, means.predict(test.signals[EMBEDDING].values)
    known, sizes = _known(train), np.bincount(own)[:, None, None]
    sums = np.array([known[own == cluster].sum(axis=0) for cluster in range(clusters)])
    left_out = (sums[own] - known + known.mean(axis=0)) / sizes[own]
    return [(part[:, 0], part[:, 1]) for part in (left_out, ((sums + known.mean(axis=0)) / (sizes + 1))[other])]


def by_neighbours(train: Table, test: Table, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each model's accuracy and cost on the nearest fitting prompts, as in CARROT."""
    vectors, known, found = train.signals[EMBEDDING].values, _known(train), []
    for table in (train, test):
        closeness = table.signals[EMBEDDING].values @ vectors.T
        closeness[table.groups[:, None] == train.groups] = -np.inf
        means = np.array([known[row].mean(axis=0) for row in np.argpartition(-closeness, count)[:, :count]])
        found.append((means[:, 0], means[:, 1]))
    return found


def by_heads(train: Table, test: Table, keys: tuple[Key, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    """kenroute's heads on these features and the prompt's size, with no look at any draft."""
    train = replace(train, signals={key: train.signals[key] for key in (*keys, Key("prompt_bytes"))})
    fit = fit_profile(train)
    found = []
    for values in (fit.left_out, {key: predict(head, test) for key, head in fit.profile.heads.items()}):
        chance, cost = (
            np.column_stack([values[Key(name, route)] for route in train.routes])
            for name in ("route_confidence", "expected_cost")
        )
        found.append((chance, cost * train.cost_scale))
    return found


def cross_fitted(table: Table, method, settings) -> tuple[list[Outcomes], np.ndarray]:
    """A held-out policy for each budget, and the held-out chances under the setting that routes best."""
    folds, known = table.folds(), _known(table)
    routes, chances = np.zeros((len(_BUDGETS), len(table)), int), np.zeros((len(table), len(table.routes)))
    for fold in range(FOLDS):
        train, test = table.take(folds != fold), table.take(folds == fold)
        truth, unit = _known(train), train.baseline_cost
        tried = [method(train, test, setting) for setting in settings]
        picked = [_picked(truth, unit, *one) for one in tried]
        best = int(np.argmax([accuracy for accuracy, _ in picked]))
        routes[:, folds == fold], held = picked[best][1], tried[best][1]
        chances[folds == fold] = held[0]
    rows = np.arange(len(table))
    curve = [Outcomes(one, known[rows, 0, one] > 0, known[rows, 1, one], np.zeros(len(rows), bool)) for one in routes]
    return curve, chances


def _picked(truth: np.ndarray, unit: float, fitted: tuple, held: tuple) -> tuple[float, np.ndarray]:
    """The mean fitting accuracy over the budgets, and for each budget the held-out rows' routes."""
    picks = [np.array([(chance - w * cost / unit).argmax(1) for w in WEIGHTS]) for chance, cost in (fitted, held)]
    accuracy, cost = truth[np.arange(len(truth)), :, picks[0]].mean(axis=1).T
    best = [np.argmax(np.where(cost <= max(budget * unit, cost.min()), accuracy, -1)) for budget in _BUDGETS]
    return float(accuracy[best].mean()), picks[1][best]


def _known(table: Table) -> np.ndarray:
    """[rows, grade and cost, routes]"""
    return np.array([[route.correct, route.cost] for route in table.routes.values()]).T


def _line(name: str, figures: dict, points: list[dict], area: str = "") -> str:
    match, lift = shown(figures["cost_to_match"], ".2f"), shown(figures["gain_over_mixing"], "+.1f", 100)
    costs, gains = (np.array([point[key]["value"] for point in points]) for key in ("cost_share", "gain"))
    return f"| {name} | {match} | {first_reach(np.maximum.accumulate(costs), gains, -0.01):.2f} | {lift} | {area} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("prices", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=["sweep", "baselines", "states"])
    parser.add_argument("--states", type=Path, help="from benchmarks/routing/pool_states.py")
    options = parser.parse_args()
    run = options.out / "run"
    if not run.exists():
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "pool.yaml").write_text(json.dumps(pool_policy(options.prices)))
        record(options.pool, out=run, policy=options.out / "pool.yaml", budget=0)
    print("| Router | Cost to match | To come within a point | Points over the best random mix | Mean AUROC |")
    if "sweep" in options.only:
        found = sweep(run, out=options.out / "report", match=True)
        print(_line("kenroute", found, found["frontier"]["routed"]), f"\n\n{found['verdict']}\n", flush=True)
    table = tabulate(Run.open(run))
    table = table.against(max(table.routes, key=lambda name: table.routes[name].correct.mean()))
    methods = {}
    if "baselines" in options.only:
        methods["best model per cluster"] = by_cluster, CLUSTERS
        methods["nearest neighbours"] = by_neighbours, NEIGHBOURS
        methods["heads on the embedder"] = by_heads, [(EMBEDDING,)]
    if "states" in options.only and options.states:
        states = np.load(options.states)
        assert len(states) == len(table) and states.any(axis=1).all(), "the states are not those of the whole pool"
        signal = SignalColumns(np.ones(len(table), bool), states, states.shape[1:], {})
        table = replace(table, signals={**table.signals, STATE: signal})
        table.run.signals[STATE] = {}
        methods["heads on the local model's state"] = by_heads, [(STATE,)]
        methods["heads on both"] = by_heads, [(EMBEDDING, STATE)]
    card = Scorecard(table)
    for name, (method, settings) in methods.items():
        curve, chances = cross_fitted(table, method, settings)
        areas = [
            auroc(c, r.correct, table.groups)["value"] for c, r in zip(chances.T, table.routes.values(), strict=True)
        ]
        points = [vars(card.of(one)) for one in curve]
        print(_line(name, vars(card.frontier(curve)), points, f"{np.mean(areas):.3f}"), flush=True)


if __name__ == "__main__":
    main()
