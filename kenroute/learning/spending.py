"""The day's budget for learning, which the watch and the tuning process share, within the policy's own cap."""

from collections.abc import Callable
from pathlib import Path

from kenroute.cascades.spending.budget import Budget
from kenroute.cascades.spending.ledger import Ledger, SharedLedger
from kenroute.policies.schema import Policy
from kenroute.sharing import SharedState

FOR_ROWS = 0.5  # of the day's budget; past this, rows come only from the watch
FOR_TUNING = 0.7  # the rest is kept for the watch


def learning_budget(
    dollars: float, policy: Policy, folder: Path, state: SharedState | None, on_spent: Callable[[float], None]
) -> Budget:
    file = folder / "learning-ledger.json"
    ledger = SharedLedger(state, "learning", file, "usd") if state else Ledger(file, "usd")
    return Budget(per_period=dollars, ledger=ledger, within=Budget.of(policy, state), on_spent=on_spent)
