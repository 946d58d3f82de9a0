"""A route under `verify_after` is recorded a second time as if it were checked whole, so that a sweep can choose."""

from dataclasses import replace

from kenroute.cascades.checkpoint import rest_unit, twin_name
from kenroute.cascades.needs import Draft
from kenroute.policies.schema import Policy, Route
from kenroute.records import without


def with_twins(policy: Policy) -> Policy:
    names, routes = {route.name for route in policy.routes}, []
    for route in policy.routes:
        routes.append(route)
        if route.verify_after and twin_name(route.name) not in names:
            routes.append(_twin(route))
    return policy.changed(routes=tuple(routes)) if len(routes) > len(names) else policy


def shared_answers(policy: Policy) -> dict[str, str]:
    """The twins that need no call of their own, by the route whose answer they take."""
    return {
        route.name: twin_name(route.name)
        for route in policy.routes
        # A local model's sampling is seeded by the route's name, so its twin would say something else.
        if route.verify_after
        and _twin(route) in policy.routes
        and (not policy.in_process(route.model) or not policy.generation_of(route).temperature)
    }


def twin_draft(draft: Draft, route: str) -> Draft:
    """The same answer, with the work before and after the checkpoint as one unit of the twin's."""
    if draft.error:
        return Draft(error=draft.error)
    own, unit = (f"answer:{route}", rest_unit(route)), f"answer:{twin_name(route)}"
    spent = without(draft.spent, own)
    spent[unit] = tuple(spend for name in own for spend in draft.spent.get(name, ()))
    return replace(draft, spent=spent, checked=None)


def _twin(route: Route) -> Route:
    keys = {name: getattr(route, name) for name in route.model_fields_set - {"verify_after"}}
    return Route.model_validate(keys | {"name": twin_name(route.name)})
