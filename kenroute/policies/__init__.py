"""The policy schema and its conditions. Imports no torch."""

from typing import TYPE_CHECKING

from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.policies.loading import load_policy
    from kenroute.policies.schema import Policy

__all__ = ["Policy", "load_policy"]
__getattr__ = exports(__name__, {"Policy": "policies.schema", "load_policy": "policies.loading"})
