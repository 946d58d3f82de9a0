"""Ties a policy to its profile: refuses what the profile was not fitted for, and says when to trust it less."""

from functools import cache, cached_property

from kenroute.cascades.plan import Plan
from kenroute.errors import PolicyError
from kenroute.messages.queries import Query
from kenroute.policies.fingerprints import (
    Identify,
    differences,
    in_policy,
    is_decisive,
    query_traits,
    route_fingerprint,
    signal_fingerprint,
)
from kenroute.policies.schema import Policy, Route
from kenroute.records import Json
from kenroute.signals.profile import Profile
from kenroute.signals.registry import KINDS, REGISTRY, is_calibrated, needs_of
from kenroute.signals.signal import Key, Keys, routes_of


def bind_profile(policy: Policy, identity: Identify) -> "BoundProfile | None":
    """With no `identity`, only what the policy file itself says is compared."""
    return None if policy.gate.profile is None else BoundProfile(policy, Profile.load(policy.gate.profile), identity)


class BoundProfile:
    """The route loop's `Fitted`."""

    def __init__(self, policy: Policy, profile: Profile, identity: Identify) -> None:
        self._policy, self._profile = policy, profile
        self.predict, self.caveats, self.quantiles = profile.predict, profile.caveats, profile.quantiles
        self.prompt_cost = profile.prompt_cost
        self._identity = cache(identity) if identity else None
        self._checked: dict[Key, tuple[str, ...]] = {}  # the lesser changes behind each signal that is read

    def inputs(self, key: Key) -> Keys:
        inputs = self._profile.inputs(key)
        if key not in self._checked:
            self._checked[key] = self._check(key, inputs)
        return inputs

    @property
    def certificate(self) -> Json | None:
        return self._policy.certificate.claims() if self._policy.certificate and not self._void else None

    def query_caveats(self, query: Query, *, was_read: bool = True) -> tuple[str, ...]:
        """How this request differs from the fitted ones. With any of these, the certificate does not cover it.

        `was_read` says whether a chance of being right was predicted for it.
        """
        if not ((self._reads and was_read) or self._policy.certificate):
            return self._standing
        new = [trait for trait in query_traits(query) if trait not in self._profile.traits]
        if not new:
            return self._standing
        return (*self._standing, f"the profile was fitted without the caller's {', '.join(new)}")

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self._policy, self)

    @cached_property
    def _reads(self) -> bool:
        return any(is_calibrated(key.name) for key in self._plan.named)

    @cached_property
    def _standing(self) -> tuple[str, ...]:
        changes = dict.fromkeys(c for found in list(self._checked.values()) for c in found) if self._reads else {}
        lines = [f"the profile was fitted with {', '.join(changes)}; calibrate again to trust it"] if changes else []
        if self._void:
            lines.append(f"the certificate is void: {self._void}. Run `kenroute sweep` again")
        return tuple(lines)

    @cached_property
    def _void(self) -> str | None:
        certificate = self._policy.certificate
        if certificate is None:
            return None
        if certificate.seal != certificate.seal_for(self._policy.hash, self._profile.fingerprint):
            return "the policy or its profile was edited"
        found = [self._route_changes(route, self._identity) for route in self._policy.answering]
        found += [self._signal_changes(key) for key in self._plan.keys]
        phrases = dict.fromkeys(phrase for changes in found for phrase in changes.values())
        return f"it was made with {', '.join(phrases)}" if phrases else None

    def _check(self, key: Key, inputs: Keys) -> tuple[str, ...]:
        policy, found = self._policy, []
        for one in inputs:
            if not in_policy(policy, one):
                raise self._refusal(key, f"{one}, which this policy cannot give")
            if not is_calibrated(one.name):
                needed = needs_of(one).needs_gate
                if needed and not policy.gives(policy.gate_model, needed):
                    raise self._refusal(key, f"the gate's {needed.value}, which '{policy.gate_model}' cannot give")
                found.append(self._signal_changes(one))
        if key.scope is not None:
            route = policy.route(routes_of(key)[-1])
            # A local model whose answers are only predicted need not be fetched to be compared.
            is_predicted = REGISTRY[key.name].stage == "when" or key.name == "rival_confidence"
            unread = policy.in_process(route.model) and is_predicted
            found.append(
                self._route_changes(route, None if unread and route.model != policy.gate_model else self._identity)
            )
        elif key not in KINDS and (direct := [r for r in policy.routes if policy.action(r) == "answer"]):
            target = self._profile.targets[key]
            route = next((route for route in direct if route.name == target), direct[0])
            found.append(self._route_changes(route, self._identity, target))
        if decisive := [phrase for changes in found for part, phrase in changes.items() if is_decisive(part)]:
            raise self._refusal(key, decisive[0])
        return tuple(phrase for changes in found for phrase in changes.values())

    def _route_changes(self, route: Route, identity: Identify, fitted_as: str | None = None) -> dict[str, str]:
        then = self._profile.routes.get(fitted_as or route.name, {})
        changes = differences(then, route_fingerprint(self._policy, route, identity))
        return {
            part: phrase if part == "index" else f"{phrase} on route {route.name}" for part, phrase in changes.items()
        }

    def _signal_changes(self, key: Key) -> dict[str, str]:
        return differences(self._profile.signals.get(key, {}), signal_fingerprint(self._policy, key, self._identity))

    def _refusal(self, key: Key, why: str) -> PolicyError:
        return PolicyError(
            f"{self._policy.gate.profile}: {key} was fitted with {why}. Undo the change, run `kenroute record` and "
            "`kenroute calibrate` on this policy, or use training-free signals"
        )
