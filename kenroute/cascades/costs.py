"""Pricing work in the policy's unit, and paying for it from a request's budget."""

from collections.abc import Callable

from kenroute.cascades.budget import Tab
from kenroute.cascades.needs import Spent, Work
from kenroute.measures.case import Spend
from kenroute.policies.schema import Policy


def price(policy: Policy, spend: Spend, count_parameters: Callable[[str], float]) -> float:
    """In the policy's unit. `count_parameters` is asked only about a model whose size the policy does not give."""
    if spend.model is None:
        return spend.tflop if policy.cost_unit == "tflop" else 0.0
    spec, usage = policy.models[spend.model], spend.usage
    if policy.cost_unit == "usd":
        return spec.price.of(usage) if spec.price else 0.0
    parameters = spec.parameters or count_parameters(spend.model)
    return spend.tflop + 2 * parameters * (usage.input_tokens + usage.output_tokens) / 1e12


def priced(policy: Policy, spent: Spent, count_parameters: Callable[[str], float]) -> dict[str, float]:
    return {unit: sum(price(policy, one, count_parameters) for one in spends) for unit, spends in spent.items()}


def unpriced(policy: Policy, model: str) -> tuple[str, ...]:
    """A warning, if the model's work is counted as free only because its price is unknown."""
    key = "price" if policy.cost_unit == "usd" else "parameters"
    if not policy.models[model].billed or getattr(policy.models[model], key) is not None:
        return ()
    return (f"the cost leaves out model '{model}'; give it `{key}` in the policy",)


class Account:
    """Holds the most that work can cost before it starts, and pays each unit of work once when it is done."""

    def __init__(self, tab: Tab) -> None:
        self._tab = tab
        self._held: list[float] = []
        self._paid: set[str] = set()

    def hold(self, amount: float) -> None:
        if amount > 0:
            self._tab.reserve(amount)
            self._held.append(amount)

    def settle(self, spent: float) -> None:
        held, self._held = self._held, []
        for amount in held:
            self._tab.settle(amount, spent)
            spent = 0.0
        if spent:
            self._tab.charge(spent)

    def pay(self, work: Work) -> None:
        self.settle(sum(cost for unit, cost in work.items() if unit not in self._paid))
        self._paid.update(work)
