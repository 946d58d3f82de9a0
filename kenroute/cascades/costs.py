"""Pricing work in the policy's unit."""

from collections.abc import Callable

from kenroute.cascades.needs import Spent
from kenroute.measures.case import Spend
from kenroute.policies.schema import Policy


def price(policy: Policy, spend: Spend, count_parameters: Callable[[str], float]) -> float:
    """In the policy's unit. `count_parameters` is asked only about a model whose size the policy does not give."""
    if spend.model is None:
        return spend.tflop if policy.cost_unit == "tflop" else 0.0
    spec, usage = policy.models[spend.model], spend.usage
    if policy.cost_unit == "usd":
        if usage.reported_cost is not None:
            return usage.reported_cost
        return rates.of(usage) if (rates := spec.rates) else 0.0
    parameters = spec.parameters or count_parameters(spend.model)
    return spend.tflop + 2 * parameters * (usage.input_tokens + usage.output_tokens) / 1e12


def priced(policy: Policy, spent: Spent, count_parameters: Callable[[str], float]) -> dict[str, float]:
    return {unit: sum(price(policy, one, count_parameters) for one in spends) for unit, spends in spent.items()}


def unpriced(policy: Policy, model: str) -> tuple[str, ...]:
    """A warning, if the model's work is counted as free only because its price is unknown."""
    key = "price" if policy.cost_unit == "usd" else "parameters"
    spec = policy.models[model]
    if spec.in_process or (spec.rates if key == "price" else spec.parameters) is not None:
        return ()
    return (f"the cost leaves out model '{model}'; give it `{key}` in the policy",)
