"""The policy that a caller's arguments mean."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kenroute.errors import PolicyError, suggest
from kenroute.measures.workbench import Supplied
from kenroute.policies.documents_first import documents_first
from kenroute.policies.loading import load_policy, locate, parse_policy
from kenroute.policies.schema import Policy
from kenroute.policies.thresholds import borrowed_thresholds
from kenroute.storage import PathLike


def open_policy(
    given: Policy | PathLike | None,
    models: Supplied = None,
    retrievers: Supplied = None,
    docs: PathLike | Sequence[PathLike] | None = None,
    *,
    needs_profile: bool = True,
) -> tuple[Policy, list[str]]:
    """Also gives the warnings that go with each of its results. Loads no weights."""
    notices: list[str] = []
    if isinstance(given, Policy):
        policy = parse_policy(given.to_dict(), Path.cwd(), supplied=models or (), needs_profile=needs_profile)
    elif given is None and models:
        policy, notices = _default_with(models)
    else:
        policy = load_policy(given, supplied=models or (), needs_profile=needs_profile)
    if models:
        policy = _with_listed_prices(policy, models)
    notices += borrowed_thresholds(policy)
    if docs is not None:
        policy = _with_docs(policy, [docs] if isinstance(docs, str | os.PathLike) else docs)
    for name in retrievers or ():
        if name not in policy.retrievers:
            raise PolicyError(f"the policy has no retriever '{name}' to replace; {suggest(name, policy.retrievers)}")
    return policy, notices


def _default_with(models: Mapping[str, Any]) -> tuple[Policy, list[str]]:
    """The default policy's prompts, limits and fitted checks are for its own models, not the caller's."""
    plain, unchecked = load_policy(None).to_dict(), set()
    for route in plain["routes"]:
        if route.get("model") in models:
            route["generation"] = {"system": None, "examples": [], "max_tokens": None, "temperature": None}
            if "retriever" not in route and route.pop("verify", None):
                unchecked.add(route["model"])
                for key in ("verify_after", "verified_if"):
                    route.pop(key, None)
    notices = [
        f"answers of your model '{name}' are not verified; give a policy that does" for name in sorted(unchecked)
    ]
    return parse_policy(plain, locate(None).parent, "the default policy", supplied=models), notices


def _with_listed_prices(policy: Policy, models: Mapping[str, Any]) -> Policy:
    from kenroute.models.remote.langchain import sold_as

    specs = {name: policy.models[name].sold_as(*sold_as(model)) for name, model in models.items()}
    return policy.changed(models=policy.models | specs)


def _with_docs(policy: Policy, paths: Sequence[PathLike]) -> Policy:
    from kenroute.retrievers.store.building import cached_index

    index, report = cached_index([Path(path) for path in paths])
    for line in report.news():
        logging.getLogger("kenroute").warning(line)
    policy = documents_first(policy)
    retrievers = {name: spec.changed(index=index) for name, spec in policy.retrievers.items()}
    return policy.changed(retrievers=retrievers)
