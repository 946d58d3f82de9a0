"""Fits what a route will cost on a query: a line in the prompt's size, and a head for the length of the output."""

from collections.abc import Collection, Sequence

import numpy as np
from sklearn.linear_model import LinearRegression

from kenroute.evaluation.runs.columns import Table
from kenroute.fitting.heads import FittedHead, Fitter, predict
from kenroute.signals.profile import QUERY_TOKENS, CostHead
from kenroute.signals.signal import Key

PROMPT_BYTES = Key("prompt_bytes")
_UNEXPLAINED = 0.1  # the share of a cost's variance that the prompt's size and the output may leave


def cost_line(table: Table, route: str, paid: Collection[str]) -> FittedHead:
    """The cost of taking the route once the gate has been read, as a line in the query's length."""
    columns, tokens = table.routes[route], table.signals.get(QUERY_TOKENS)
    rows = columns.graded & tokens.present if tokens else columns.graded
    head = CostHead(columns.mean_cost / table.cost_scale, 0.0)
    if rows.any():
        cost = _unpaid(table, route, paid)[rows]
        x = tokens.values[rows, 0] if tokens else np.zeros(len(cost))
        slope = max(float(((x - x.mean()) * cost).mean() / x.var()), 0.0) if x.var() > 0 else 0.0
        head = CostHead(float(cost.mean() - slope * x.mean()), slope)
    return FittedHead(route, head, predict(head, table))


def cost_head(
    table: Table, fitter: Fitter, route: str, inputs: Sequence[Key], paid: Collection[str]
) -> FittedHead | None:
    """For a model that bills by the token. None where the run lacks the prompts' sizes, or the route is free."""
    columns, sizes = table.routes[route], table.signals.get(PROMPT_BYTES)
    rows, cost = columns.graded, _unpaid(table, route, paid)
    if sizes is None or not sizes.present[rows].all() or not cost[rows].any():
        return None
    if columns.cache and table.chains and table.chains.parents.max() >= 0:
        cost = cost + columns.cache.read * columns.cache.per_token / table.cost_scale  # a warm cache is taken off later
    size, length = sizes.values[:, 0], columns.output_tokens
    x = np.column_stack([size, length])[rows]
    line = LinearRegression(positive=True).fit(x, cost[rows])
    if length[rows].any() and np.var(cost[rows] - line.predict(x)) <= _UNEXPLAINED * np.var(cost[rows]):
        fixed, (per_byte, per_token) = float(line.intercept_), line.coef_.tolist()
    else:  # a log of costs alone, or of prompts that were longer than it shows: the head predicts the cost
        fixed, per_byte, per_token, length = 0.0, 0.0, 1.0, cost
    head, lengths = fitter.length(length, list(dict.fromkeys([PROMPT_BYTES, *inputs])))
    left_out = np.maximum(fixed + per_byte * size, 0.0) + per_token * lengths
    return FittedHead(route, CostHead(fixed, per_byte, per_token, head), left_out)


def _unpaid(table: Table, route: str, paid: Collection[str]) -> np.ndarray:
    costs = (cost for unit, cost in table.routes[route].work.items() if unit not in paid)
    return sum(costs, np.zeros(len(table))) / table.cost_scale
