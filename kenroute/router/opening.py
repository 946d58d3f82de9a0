"""The policy that a caller's arguments mean."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kenroute.default.building import default_policy
from kenroute.default.escalating import LARGE
from kenroute.errors import InputError, PolicyError, suggest
from kenroute.measures.workbench import Supplied
from kenroute.policies.documents_first import documents_first, with_index
from kenroute.policies.loading import load_policy, locate, parse_policy, presets
from kenroute.policies.schema import Policy
from kenroute.policies.thresholds import borrowed_thresholds
from kenroute.storage import PathLike

ONLY_DEFAULT = (
    "a local model and one to escalate to are choices for the default policy; in your own, put them under `models`"
)


def is_default(given: Policy | PathLike | None) -> bool:
    return not isinstance(given, Policy) and locate(given) == locate(None)


def with_models(
    given: Policy | PathLike | None, models: Supplied, local: PathLike | None, escalate_to: Any
) -> tuple[Policy | PathLike | None, Supplied]:
    """The policy and the caller's models, with `local` and `escalate_to` in their places."""
    if escalate_to is None and models and is_default(given):
        escalate_to = models.get(LARGE)
    if local is None and escalate_to is None:
        return given, models
    if not is_default(given):
        raise InputError(ONLY_DEFAULT)
    if escalate_to is not None and not isinstance(escalate_to, str):
        models = {**(models or {}), LARGE: escalate_to}
    return default_policy(local, [] if escalate_to is None else [escalate_to]), models


def with_retriever(policy: Policy, retriever: Any) -> tuple[Policy, Supplied]:
    policy = documents_first(policy)
    return policy, dict.fromkeys(policy.retrievers, retriever)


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
    elif models and locate(given) in presets().values():
        policy, notices = _ready_with(given, models)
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


def _ready_with(name: PathLike | None, models: Mapping[str, Any]) -> tuple[Policy, list[str]]:
    """A ready policy's checks were fitted for its own models, and not for the caller's."""
    plain, unchecked = load_policy(name).to_dict(), set()
    for route in plain["routes"]:
        if route.get("model") in models and route.get("verify", {}).keys() & {"glu", "answer_confidence"}:
            unchecked.add(route["model"])
            for key in ("verify", "verified_if", "never_verified"):
                route.pop(key, None)
    notices = [f"answers of your model '{one}' are not verified; give a policy that does" for one in sorted(unchecked)]
    return parse_policy(plain, locate(name).parent, str(name or "the default policy"), supplied=models), notices


def _with_listed_prices(policy: Policy, models: Mapping[str, Any]) -> Policy:
    from kenroute.models.remote.langchain import sold_as

    specs = {name: policy.models[name].sold_as(*sold_as(model)) for name, model in models.items()}
    return policy.changed(models=policy.models | specs)


def _with_docs(policy: Policy, paths: Sequence[PathLike]) -> Policy:
    from kenroute.retrievers.store.building import cached_index

    index, report = cached_index([Path(path) for path in paths])
    for line in report.news():
        logging.getLogger("kenroute").warning(line)
    return with_index(policy, index)
