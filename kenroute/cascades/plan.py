"""A policy with its profile, and the signals that it can come to read. A plan never changes."""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

from kenroute.capabilities import Capability
from kenroute.cascades.needs import Fitted
from kenroute.cascades.staying import Rates
from kenroute.errors import PolicyError
from kenroute.policies.schema import Policy, Route
from kenroute.records import distinct
from kenroute.signals.evidence import Assessment
from kenroute.signals.registry import BUILT_IN, is_calibrated, needs_of
from kenroute.signals.signal import Key, Keys, rival_key

# Reported whenever the self-assessment is read, since they cost nothing more.
ASSESSMENT = (Key("internal_confidence"), Key("p_yes"), Key("p_yes_mean"))
ADVANTAGES = ("advantage", "answer_advantage")


def score_keys(advantage: Key, route: str) -> tuple[Key, Key | None]:
    """The chance and the cost that make a route's score in this advantage. An answer in hand costs nothing more."""
    if advantage.name == "advantage":
        return Key("route_confidence", route), Key("expected_cost", route)
    if route == advantage.scope:
        return Key("answer_confidence", route), None
    return rival_key(str(advantage.scope), route), Key("expected_cost", route)


class Plan:
    def __init__(self, policy: Policy, fitted: Fitted | None = None) -> None:
        self.policy = policy
        self.profile = fitted
        # The loop asks these for every query.
        self.captured, self.is_expensive = cache(self._captured), cache(self._is_expensive)
        named = [(policy.key(n, r), r) for r in policy.routes for n in r.signal_names]
        if policy.caveat:
            named += [(policy.key(n, r), r) for r in policy.answering for n in policy.caveat.when.names()]
        self.named = frozenset(key for key, _ in named)
        self.keys = distinct(raw for key, _ in named for raw in self.expand(key))
        gate = [key for key in self.keys if needs_of(key).source == "gate"]
        is_assessed = any(needs_of(key) is Assessment for key in gate)
        if is_assessed and policy.gate_gives_states:
            gate += ASSESSMENT
        self.gate = distinct(gate)  # all of it is one forward call

    @property
    def fitted(self) -> Fitted:
        if self.profile is None:
            raise PolicyError("the policy reads calibrated signals; run `kenroute calibrate` and set gate.profile")
        return self.profile

    @cached_property
    def rates(self) -> dict[str, Rates]:
        """Of the routes whose models are paid by the token. Empty where caches can change no choice."""
        policy = self.policy
        hosted = [route for route in policy.all_routes if not policy.in_process(route.model)]
        if len(hosted) < 2 or policy.cost_unit != "usd":
            return {}
        found = {route.name: Rates.of(price) for route in hosted if (price := policy.models[route.model].rates)}
        return found if any(rates.warm < rates.cold for rates in found.values()) else {}

    def saved(self, route: str, size: Any, warm_share: Any) -> Any:
        """What the route's cache takes off its `expected_cost`."""
        return self.fitted.prompt_cost(route, size) * self.rates[route].saved(warm_share)

    def holders(self, route: Route) -> list[Route]:
        """The later routes on which a conversation may stay, though this one would take it.

        A route that reads documents or a user's own signal is not there for its price. An `advantage` weighs the
        cache itself.
        """
        names = route.when.names()
        if route.name not in self.rates or route.retriever or "advantage" in names or not BUILT_IN.issuperset(names):
            return []
        later = takewhile(lambda one: not one.abstain, self.policy.routes[self.policy.routes.index(route) + 1 :])
        return [one for one in later if one.name in self.rates and not (one.when or one.verify)]

    def expand(self, key: Key) -> Iterator[Key]:
        """The training-free signals behind a signal."""
        inputs: Iterable[Key]
        if not is_calibrated(key.name):
            yield key
            return
        if key.name in ADVANTAGES:
            inputs = [one for route in self.rivals(key) for one in score_keys(key, route.name) if one]
        else:
            inputs = self.fitted.inputs(key)
        for one in inputs:
            yield from self.expand(one)

    def read_with(self, key: Key) -> Keys:
        """The gate's signals are read all at once."""
        return self.gate if key in self.gate else (key,)

    def rivals(self, advantage: Key) -> tuple[Route, ...]:
        """The route of this `advantage`, and those after it."""
        routes = self.policy.answering
        return routes[[route.name for route in routes].index(advantage.scope or "") :]

    def ends_walk(self, route: Route) -> bool:
        """Whether the routes after this one are only its fallbacks, and so no rivals to those before it."""
        return not (self.policy.gate.may_abstain or route.when or route.verify)

    def _captured(self, route: str) -> Keys:
        """The signals that come with this route's answer at no further cost."""
        return tuple(
            key
            for key in self.keys
            if key.scope == route and needs_of(key).stage == "verify" and not self.is_expensive(key)
        )

    def verifies_calls(self, route: Route) -> bool:
        """A server gives no log-probabilities for a tool call, so it takes logits or a second opinion to judge one."""
        return bool(route.verify and (route.second_opinions or self.policy.gives(route.model, Capability.LOGITS)))

    def _is_expensive(self, key: Key) -> bool:
        return any(needs_of(raw).source == "extra" for raw in self.expand(key))
