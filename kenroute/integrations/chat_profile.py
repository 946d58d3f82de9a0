"""What LangChain's middleware may assume about a router."""

from collections.abc import Mapping
from typing import Any

from langchain_core.language_models import ModelProfile

from kenroute.capabilities import Capability
from kenroute.models.prices import listing_of
from kenroute.models.remote.spec import RemoteSpec
from kenroute.policies.schema import Policy


def profile_of(policy: Policy, supplied: Mapping[str, Any]) -> ModelProfile:
    """A route that cannot take a query is skipped, so the router can do what any one of its models can."""
    used = {route.model: policy.models[route.model] for route in policy.answering}
    profile = ModelProfile(
        tool_calling=any(Capability.TOOLS in spec.gives for spec in used.values()),
        image_inputs=any(Capability.IMAGES in spec.gives for spec in used.values()),
    )
    contexts = [(getattr(supplied.get(name), "profile", None) or {}).get("max_input_tokens") for name in used]
    for spec in used.values():
        if isinstance(spec, RemoteSpec):
            contexts.append(spec.context_tokens or listing_of(spec.name, spec.url).context)
    if known := [size for size in contexts if size]:
        profile["max_input_tokens"] = max(known)
    return profile
