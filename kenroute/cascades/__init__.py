"""The route loop, its drivers, budgets and cost accounting."""

from typing import TYPE_CHECKING

from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.cascades.loop import Walk
    from kenroute.cascades.plan import Plan

__all__ = ["Plan", "Walk"]
__getattr__ = exports(__name__, {"Walk": "cascades.loop", "Plan": "cascades.plan"})
