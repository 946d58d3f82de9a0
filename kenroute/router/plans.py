"""A policy's plan, and those that follow from it: for the caller's documents, and for one route alone."""

import asyncio
from collections.abc import Hashable

from kenroute.cascades.plan import Plan
from kenroute.concurrency import in_thread
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import Query
from kenroute.policies.conditions import Condition
from kenroute.policies.documents_first import documents_first
from kenroute.policies.schema import Policy
from kenroute.router.binding import BoundProfile, bind_profile

UNCHECKED = {"verify": Condition(), "verified_if": Condition()}


class Plans:
    """A profile that does not suit the policy is refused here, not at the first query."""

    def __init__(self, bench: Workbench) -> None:
        self.policy, self._identity = bench.policy, bench.identity
        self.own = self._plan(self.policy)
        self._made: dict[Hashable, asyncio.Task[Plan]] = {}

    async def for_query(self, query: Query, only: str | None = None, is_pinned: bool = False) -> Plan:
        """With `only`, that route alone, without its conditions and so without the certificate."""
        key = bool(query.documents), only, is_pinned
        if key not in self._made:
            # On a thread, since the first comparison of a profile with the models may fetch their files.
            self._made[key] = asyncio.create_task(in_thread(self._make, query, only, is_pinned))
        try:
            return await asyncio.shield(self._made[key])
        except Exception:
            self._made.pop(key, None)  # the next query tries again
            raise

    def _make(self, query: Query, only: str | None, is_pinned: bool) -> Plan:
        policy = _alone(self.policy, only, is_pinned) if only else self.policy
        # A pinned route that retrieves reads the caller's documents as it is.
        if query.documents and not (is_pinned and policy.route(only).retriever):
            policy = documents_first(policy)
        plan = self.own if policy is self.policy else self._plan(policy)
        if isinstance(plan.profile, BoundProfile):
            plan.profile.query_caveats(query)
        return plan

    def _plan(self, policy: Policy) -> Plan:
        return Plan(policy, bind_profile(policy, self._identity))


def _alone(policy: Policy, name: str, is_pinned: bool) -> Policy:
    """Unless it is pinned, a route keeps its twin that reads documents, if it has one."""
    bare = {name: {**UNCHECKED, "when": Condition()}}
    if not is_pinned:
        bare[f"{name}+docs"] = UNCHECKED
    routes = tuple(route.changed(**bare[route.name]) for route in policy.routes if route.name in bare)
    gate = policy.gate.changed(model=policy.gate_model, profile=None)
    return policy.changed(routes=routes, gate=gate, caveat=None, certificate=None)
