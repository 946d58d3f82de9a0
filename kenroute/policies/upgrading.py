"""A policy of version 1, converted as it is read. What that version implied is written out."""

from pathlib import Path

from kenroute.errors import PolicyError
from kenroute.policies.conditions import Bound, Condition
from kenroute.policies.schema import FORMAT_VERSION, Policy, Route


def upgraded(old: Policy, *, is_served: bool) -> Policy:
    """`is_served` is false for a policy that is only recorded, where every route answers whatever its `when`."""
    new = old.changed(version=FORMAT_VERSION, cost_unit=old.cost_unit)
    paid = [old.models[route.model] for route in old.all_routes if not old.in_process(route.model)]

    # A LangChain model keeps its own settings, unless a profile was fitted under ours.
    if any(spec.key for spec in paid) or (paid and (old.gate.profile or not is_served)):
        implied = old.generation.model_dump(include={"max_tokens", "temperature"})
        new = new.changed(generation=old.generation.changed(**implied))
    if paid and is_served:
        local = {name for name in old.models if old.in_process(name)}
        routes = [_for_plain_text(route) if route.model in local else route for route in old.routes]
        new = new.changed(routes=tuple(routes))

    if old.certificate and old.gate.profile:
        fingerprint = _fingerprint(old.gate.profile)
        if old.certificate.seal == old.certificate.seal_for(old.hash, fingerprint):
            seal = old.certificate.seal_for(new.hash, fingerprint)
            new = new.changed(certificate=old.certificate.changed(seal=seal))
    return new


def _for_plain_text(route: Route) -> Route:
    """Version 1 left tools and JSON to the hosted models."""
    when = {"structured": Bound(below=1), **route.when.model_dump(exclude_unset=True)}
    return route.changed(when=Condition.model_validate(when))


def _fingerprint(path: Path) -> str:
    from kenroute.signals.profile import Profile

    try:
        return Profile.load(path).fingerprint
    except PolicyError:  # reported where the profile is needed
        return ""
