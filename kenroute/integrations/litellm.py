"""A routing plug-in for LiteLLM: kenroute chooses the model, and LiteLLM calls it. Nothing here imports LiteLLM."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kenroute.errors import KenrouteError, PolicyError, suggest
from kenroute.policies.schema import Policy, Route
from kenroute.router.router import Router
from kenroute.storage import PathLike

_OUTAGES = ("RateLimit", "Timeout", "Connection", "Unavailable", "InternalServer", "BadGateway", "Authentication")
_REST = 10  # seconds for which a deployment that failed is left alone
_log = logging.getLogger(__name__)


class RoutingPlugin:
    """For `litellm.Router(plugins=[...])`, or the proxy's `router_settings.plugins`.

    A model of the policy stands for the deployments whose `model` is its name, with or without a provider's prefix.
    `deployments` gives the `model` for those that go by another name there: {"cheap": "azure/my-mini"}.
    """

    def __init__(self, policy: Router | Policy | PathLike, *, deployments: Mapping[str, str] | None = None) -> None:
        self.router = policy if isinstance(policy, Router) else Router(policy)
        self._policy = self.router.policy
        for route in self._policy.answering:
            if route.verify or route.retriever:
                raise PolicyError(
                    f"route '{route.name}' has {'`verify`' if route.verify else 'a retriever'}, and a plug-in only "
                    "chooses a model before the call. Route by `when` alone, or list `kenroute serve` as a deployment"
                )
            if "structured" in route.signal_names:
                raise PolicyError(
                    f"route '{route.name}' tests `structured`, and LiteLLM shows a plug-in no tools; remove it"
                )
        self._failed: dict[str, float] = {}  # by deployment: when it last did
        self._names = {route.model: self._policy.models[route.model].model_name for route in self._policy.answering}
        for model, name in (deployments or {}).items():
            if model not in self._names:
                raise PolicyError(f"deployments: no route has the model '{model}'; {suggest(model, self._names)}")
            self._names[model] = name
        self._reported: set[tuple[str, ...]] = set()

    async def run(self, context: Any) -> Any:
        """Narrows `candidate_models`, and puts the decision in `signals["kenroute"]`."""
        candidates = context.candidate_models
        if len(set(candidates)) < 2 or not context.structured_messages:  # nothing to choose, or not a chat
            return context
        if missing := [model for model in self._names if not self._deployments(model, candidates)]:
            context.signals["kenroute"] = {"skipped": self._report_missing(missing, candidates)}
            return context
        route = self._policy.answering[-1]  # LiteLLM must call some model, even where the policy would abstain
        try:
            decision = await self.router.adecide(context.structured_messages)
        except KenrouteError as error:
            _log.warning("no decision, so route '%s' takes the request: %s", route.name, error)
            context.signals["kenroute"] = {"error": str(error)}
        else:
            route = self._policy.route(decision.route) if decision.route else route
            context.signals["kenroute"] = decision.to_dict()
        context.candidate_models = self._in_service(route, candidates, context.metadata.get("previous_models") or ())
        return context

    def _in_service(self, chosen: Route, candidates: Sequence[str], attempts: Sequence[Mapping[str, Any]]) -> list[str]:
        """LiteLLM asks again for each retry, and names the attempts that failed. The next route then steps in."""
        now, tried = time.monotonic(), {attempt.get("model") for attempt in attempts}
        if attempts and any(kind in str(attempts[-1].get("exception_type")) for kind in _OUTAGES):
            self._failed[str(attempts[-1].get("model"))] = now
        routes = self._policy.answering
        order = [*routes[routes.index(chosen) :], *reversed(routes[: routes.index(chosen)])]
        groups = [self._deployments(route.model, candidates) for route in order]
        if None in tried:  # LiteLLM had no deployment to call, since those that were chosen are cooling down
            groups = groups[min(len(attempts), len(groups) - 1) :]
        for group in groups:
            if left := [one for one in group if one not in tried and self._failed.get(one, -math.inf) < now - _REST]:
                return left
        return groups[len(attempts) % len(groups)]

    def _deployments(self, model: str, candidates: Sequence[str]) -> list[str]:
        name = self._names[model]
        return [candidate for candidate in candidates if candidate == name or candidate.endswith(f"/{name}")]

    def _report_missing(self, missing: Sequence[str], candidates: Sequence[str]) -> str:
        """LiteLLM runs its plug-ins for every model group, so this may be right. It is said once for each group."""
        names = ", ".join(f"'{self._names[model] or model}'" for model in missing)
        reason = f"the group of {', '.join(candidates)} has no deployment of {names}"
        if tuple(candidates) not in self._reported:
            self._reported.add(tuple(candidates))
            _log.warning("%s, so kenroute leaves it alone. If it should be routed, give `deployments`", reason)
        return reason
