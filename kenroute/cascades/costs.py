"""Pricing work in the policy's unit."""

from dataclasses import replace

from kenroute.cascades.needs import Spent
from kenroute.measures.case import Spend
from kenroute.measures.workbench import Workbench
from kenroute.policies.schema import Policy


def price(policy: Policy, spend: Spend, bench: Workbench | None = None) -> float:
    """In the policy's unit. Work keeps the cost that it has, unless this policy can price its tokens.

    `bench` is asked only for the size of a model whose size the policy does not give.
    """
    spec, usage = policy.models.get(spend.model or ""), spend.usage
    if policy.cost_unit == "usd":
        if spec is None:
            return spend.cost
        if usage.reported_cost is not None:
            return usage.reported_cost
        rates = spec.rates
        return rates.of(usage) if rates else 0.0
    parameters = spec and spec.parameters
    if bench and spend.model and not parameters:
        parameters = bench.backend(spend.model).count_parameters()
    if not parameters:
        return spend.cost or spend.tflop
    return spend.tflop + 2 * parameters * (usage.input_tokens + usage.output_tokens) / 1e12


def priced(policy: Policy, spent: Spent, bench: Workbench | None = None) -> Spent:
    def with_cost(spend: Spend) -> Spend:
        cost = price(policy, spend, bench)
        return spend if cost == spend.cost else replace(spend, cost=cost)

    return {unit: tuple(map(with_cost, spends)) for unit, spends in spent.items()}


def unpriced(policy: Policy, model: str) -> tuple[str, ...]:
    """A warning, if the model's work is counted as free only because its price is unknown."""
    key = "price" if policy.cost_unit == "usd" else "parameters"
    spec = policy.models[model]
    if spec.in_process or (spec.rates if key == "price" else spec.parameters) is not None:
        return ()
    return (f"the cost leaves out model '{model}'; give it `{key}` in the policy",)
