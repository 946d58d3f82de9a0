"""What a picked policy needs in service, and no recording can show to be worth having."""

from collections.abc import Sequence

from kenroute.cascades.plan import ADVANTAGES, Plan
from kenroute.errors import PolicyError
from kenroute.evaluation.fitting.checks import Checks
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.candidates import gated
from kenroute.evaluation.search.simulation import Simulation
from kenroute.fitting.verifying import is_nine_in_ten, verified_threshold
from kenroute.policies.conditions import Condition
from kenroute.policies.schema import Policy, Route
from kenroute.signals.signal import Key

_FALLBACK_COST = 2.0  # at most, times the last route's


def finished(policy: Policy, checks: Checks) -> Policy:
    fallback = _fallback(policy, checks.table)
    if fallback is None:
        return policy
    longer = policy.changed(routes=(*policy.routes, gated(fallback)))
    try:
        return Plan(longer, checks.fit_for(longer).profile).policy
    except PolicyError:  # too few rows to fit the fallback's heads
        return policy


def marking_verified(policy: Policy, checks: Checks) -> Policy:
    """A sweep sets `verify` for cost. So each route that has one gets a `verified_if` that holds nine times in ten."""
    fit, table = checks.fit_for(policy), checks.table
    taken = Simulation(Plan(policy, fit.profile), table, fit.left_out, {}).taken

    def marked(route: Route) -> Route:
        if not route.verify or route.verified_if or route.never_verified:  # the last two are the user's own
            return route
        key, served = Key("answer_confidence", route.name), taken[route.name][0]
        correct = table.routes[route.name].correct[served]
        if route.verify_after:  # the rest of the answer is not checked
            return route.changed(never_verified=True)
        if key in fit.left_out and {"answer_confidence", "answer_advantage"} & set(route.verify.names()):
            if level := verified_threshold(fit.left_out[key][served], correct):
                return route.changed(verified_if=Condition.model_validate({key.name: {"at_least": level}}))
        elif is_nine_in_ten(correct):
            return route
        return route.changed(never_verified=True)

    return policy.changed(routes=tuple(map(marked, policy.routes)))


def with_routes(plan: Plan, added: Sequence[Route], table: Table) -> Plan:
    """Puts back routes that are not swept, each before the first that followed it in the run's policy."""
    routes, order = list(plan.policy.routes), [route.name for route in table.run.policy.routes]
    for route in added:
        followers = order[order.index(route.name) :]
        later = [number for number, one in enumerate(routes) if one.name in followers]
        if later or not route.abstain:  # past the end, a policy abstains anyway
            routes.insert(min(later, default=len(routes)), route)
    try:
        return Plan(plan.policy.changed(routes=tuple(routes)), plan.fitted)
    except PolicyError:  # they read calibrated signals that the profile lacks
        return plan


def _fallback(policy: Policy, table: Table) -> Route | None:
    """A hosted route for when the last one is down, and no route that was passed over could step in."""
    *earlier, last = policy.answering
    if not earlier or last.when or last.verify or not earlier[-1].verify:
        return None
    is_scored = any(name in ADVANTAGES for route in policy.routes for name in route.signal_names)
    if (is_scored and policy.gate.may_abstain) or policy.operations.audit:  # it would be a rival, or the auditor
        return None
    taken, limit = {route.model for route in policy.routes}, _FALLBACK_COST * table.routes[last.name].mean_cost
    others = [route for route in table.policy.routes if route.model not in taken and not policy.in_process(route.model)]
    others = [route for route in others if table.routes[route.name].mean_cost <= limit and not route.retriever]
    return max(others, key=lambda route: table.routes[route.name].correct.mean(), default=None)
