"""`kenroute check`."""

import os
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

import typer

from kenroute.cli.terminal.console import note

if TYPE_CHECKING:
    from kenroute.policies.schema import Policy

_READ_OPINIONS = {"agreement", "answer_confidence", "answer_advantage"}


def check(
    policy: Annotated[str, typer.Argument(help="A policy file, or the name of a ready policy.")],
    fetch: Annotated[bool, typer.Option("--fetch", help="Also download its models, for use offline.")] = False,
) -> None:
    """Validate a policy without loading a model."""
    from kenroute.cascades.plan import Plan
    from kenroute.policies.loading import load_policy
    from kenroute.retrievers.manifest import describe_index
    from kenroute.router.binding import bind_profile

    loaded = load_policy(policy)
    plan = Plan(loaded, bind_profile(loaded, None))
    embedders = []
    for spec in loaded.retrievers.values():
        if spec.index and spec.index.exists():
            info = describe_index(spec.index)
            embedders.append((info.embedder, info.revision))
        elif spec.index:
            note(f"warning: no index at {spec.index} yet; build it with `kenroute index`")
    for warning in _doubts(loaded):
        note(f"warning: {warning}")
    if fetch:
        _fetch(loaded, embedders, [key.name for key in plan.keys])
    print(f"{policy} is valid")
    for route in loaded.routes:
        tests = [f"{stage} {', '.join(c.names())}" for stage, c in route.conditions.items() if c]
        if route.second_opinions:
            tests.insert(0, f"second opinions from {', '.join(route.second_opinions)}")
        action = "abstain" if route.abstain else f"{loaded.action(route)} with {route.model}"
        print(f"  {route.name}: {'; '.join([action, *tests])}")
    for model in loaded.models:
        print(f"  {model} gives: {', '.join(_signals_from(loaded, model)) or 'no signals of its own'}")


def _signals_from(policy: "Policy", model: str) -> list[str]:
    """Those that are read from the model itself, as the gate or as the one that answers."""
    from kenroute.signals.registry import REGISTRY, STUDIED
    from kenroute.signals.signal import Signal

    names = []
    for name, signal in REGISTRY.items():
        if isinstance(signal, Signal) and not signal.vector and name not in STUDIED:
            needed = signal.needs.needs_answerer or signal.needs_gate
            if needed and policy.gives(model, needed):
                names.append(name)
    return names


def _doubts(policy: "Policy") -> list[str]:
    from kenroute.policies.thresholds import borrowed_thresholds

    doubts = borrowed_thresholds(policy)
    for name, spec in policy.models.items():
        variable = getattr(spec, "api_key_env", None)
        if variable and not os.environ.get(variable):
            doubts.append(f"model '{name}' reads its key from {variable}, which is not set")
        if not spec.key:
            doubts.append(f"model '{name}' has neither `hf` nor `url`, so Python code must supply it")
    for route, following in pairwise(policy.routes):
        # As a sweep writes it: a cascade, its last resort, and then a plain fallback.
        is_meant = route is not policy.routes[0] and following is policy.routes[-1] and not following.signal_names
        if not (route.when or route.verify or route.retriever or following.when or is_meant):
            doubts.append(f"route '{route.name}' has no conditions, so '{following.name}' is only a fallback")
    for route in policy.routes:
        if route.second_opinions and _READ_OPINIONS.isdisjoint(route.verify.names()):
            doubts.append(f"nothing reads the second opinions of route '{route.name}'; verify it by `agreement`")
    return doubts


def _fetch(policy: "Policy", embedders: list[tuple[str, str | None]], signals: list[str]) -> None:
    from kenroute.measures.pool import query_embedder
    from kenroute.measures.side_models import side_models
    from kenroute.models.encoders.embedder import load_embedder
    from kenroute.models.loading.hub import fetch

    for spec in policy.models.values():
        if place := spec.fetch():
            note(f"{spec.model_name}: {place}")
    for side in side_models(policy, signals):
        note(f"{side.hf}: {fetch(side.hf, side.pinned)}")
    if "query_embedding" in signals:
        query_embedder(policy).load()
    for embedder in embedders:
        load_embedder(*embedder).load()
    if len(embedders) < len(policy.retrievers):
        load_embedder().load()
