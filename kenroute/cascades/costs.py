"""Pricing work in the policy's unit, and paying for it from a request's budget."""

from collections.abc import Mapping

from kenroute.cascades.budget import Tab
from kenroute.cascades.needs import Work
from kenroute.measures.case import Spend
from kenroute.measures.workbench import Workbench


def price(bench: Workbench, spend: Spend) -> float:
    policy, usage = bench.policy, spend.usage
    side = spend.tflop if policy.cost_unit == "tflop" else 0.0
    if spend.model is None:
        return side
    spec = policy.models[spend.model]
    if policy.cost_unit == "usd":
        if spec.price is None:
            return 0.0
        per_million = spec.price.input_per_million, spec.price.output_per_million
        return (usage.input_tokens * per_million[0] + usage.output_tokens * per_million[1]) / 1e6
    local = spec.parameters is None and policy.is_local(spend.model)
    parameters = bench.local(spend.model).engine.parameters if local else spec.parameters or 0
    return side + 2 * parameters * (usage.input_tokens + usage.output_tokens) / 1e12


def priced(bench: Workbench, work: Mapping[str, Spend]) -> dict[str, float]:
    return {unit: price(bench, spend) for unit, spend in work.items()}


def unpriced(bench: Workbench, model: str) -> tuple[str, ...]:
    """A warning, if the model's work is counted as free only because its price is unknown."""
    key = "price" if bench.policy.cost_unit == "usd" else "parameters"
    if bench.policy.is_local(model) or getattr(bench.policy.models[model], key) is not None:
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
