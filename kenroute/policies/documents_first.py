"""The form that a policy takes when the caller brings documents."""

from itertools import takewhile
from pathlib import Path

from kenroute.policies.conditions import Bound, Condition
from kenroute.policies.schema import Policy, RetrieverSpec, Route
from kenroute.signals.registry import is_calibrated

_RELEVANCE = {"coverage", "retrieval_score"}


def documents_first(policy: Policy) -> Policy:
    """Put the routes that read a relevant passage before those that answer from memory.

    Routes that retrieve and test `coverage` or `retrieval_score` move to the front. A policy with none gets, in front,
    a copy of each model's first route that reads the documents when they cover the question.
    Routes that abstain at the head of the policy stay there.
    """
    guards = list(takewhile(lambda route: route.abstain, policy.routes))
    routes = policy.routes[len(guards) :]
    first = [route for route in routes if route.retriever and _RELEVANCE.intersection(route.when.names())]
    rest = [route for route in routes if route not in first]
    retrievers = policy.retrievers or {"docs": RetrieverSpec(read_tokens=512)}
    if all(route.abstain for route in first):
        by_model: dict[str, Route] = {}
        for route in policy.answering:
            by_model.setdefault(route.model, route)
        first += [_reading(route, next(iter(retrievers))) for route in by_model.values()]
    elif routes == (*first, *rest):
        return policy
    gate = policy.gate.changed(model=policy.gate_model)
    return policy.changed(routes=(*guards, *first, *rest), retrievers=retrievers, gate=gate, certificate=None)


def with_index(policy: Policy, index: Path) -> Policy:
    policy = documents_first(policy)
    return policy.changed(retrievers={name: spec.changed(index=index) for name, spec in policy.retrievers.items()})


def _reading(route: Route, retriever: str) -> Route:
    # A profile knows nothing of a route that it was not fitted on.
    if any(map(is_calibrated, route.verify.names() + route.verified_if.names())):
        route = route.changed(verify=Condition(), **({"verified_if": Condition()} if route.verified_if else {}))
    form = {name: bound for name, bound in route.when.bounds.items() if name == "structured"}
    when = Condition.model_validate({**form, "coverage": Bound(at_least=0)})
    return route.changed(name=f"{route.name}+docs", retriever=route.retriever or retriever, when=when)
