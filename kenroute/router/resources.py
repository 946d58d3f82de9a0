"""What every plan of a router shares: its models, its retrievers and its budget."""

import logging
from dataclasses import dataclass, replace

from kenroute.calls import Call
from kenroute.cascades.plan import Plan
from kenroute.cascades.spending.account import Account
from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.ticket import Batch, Ticket
from kenroute.errors import NoMemory
from kenroute.measures.side_models import load_side_models
from kenroute.measures.workbench import Stock, Workbench
from kenroute.messages.queries import Query
from kenroute.policies.prompts import without_caveats
from kenroute.router.warmth import Warmth
from kenroute.signals.registry import needs_of


@dataclass(frozen=True)
class Resources:
    stock: Stock
    budget: Budget
    timeout: float  # seconds for a request
    warmth: Warmth

    def ticket(
        self, plan: Plan, query: Query, call: Call, batch: Batch, will_answer: bool, spent: float = 0.0
    ) -> Ticket:
        """`spent` is what has already gone from this request's cap."""
        call = replace(call, deadline=call.clock.now() + self.timeout)
        bench, account = Workbench(plan.policy, self.stock), Account(self.budget, spent)
        return Ticket(
            without_caveats(query, plan.policy.caveat), call, will_answer, bench=bench, account=account, batch=batch
        )

    def load(self, plan: Plan) -> None:
        """Load every model and index that a query may need."""
        policy, bench = plan.policy, Workbench(plan.policy, self.stock)
        models = [route.model for route in policy.all_routes]
        if any(needs_of(key).needs_gate for key in plan.keys):
            models.append(policy.gate_model)
        left = set(models)
        for model in dict.fromkeys(models):
            try:
                bench.backend(model).load()
            except NoMemory as error:  # its routes are skipped, and the others are the service
                left.remove(model)
                if not left:
                    raise
                logging.getLogger("kenroute").warning(str(error))
        for retriever in filter(bench.has_retriever, policy.retrievers):
            bench.retriever(retriever).load()
        load_side_models(policy, [key.name for key in plan.keys])
