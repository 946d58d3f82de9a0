"""A threshold on a model's own signal holds for one model and one prompt. This finds those that were carried over."""

from collections.abc import Iterator
from functools import cache

from kenroute.policies.conditions import Bound
from kenroute.policies.fingerprints import differences, route_fingerprint, signal_fingerprint
from kenroute.policies.loading import load_policy, presets
from kenroute.policies.schema import Policy
from kenroute.signals.registry import REGISTRY
from kenroute.signals.signal import Signal

Setting = dict[str, str]  # the model and the prompt behind a signal's values
_PARTS = ("model", "prompt", "gate model", "probe prompt", "layout")


def borrowed_thresholds(policy: Policy) -> list[str]:
    """A warning for each route that keeps a ready policy's threshold, but not its model or prompt.

    Thresholds that a sweep wrote rest on a profile, which makes the same comparison itself.
    """
    found: dict[str, tuple[list[str], list[str]]] = {}  # by route: the signals, and what differs
    for route, name, bound, setting in _thresholds(policy):
        changes = [list(differences(fitted, setting).values()) for fitted in _ready().get((name, bound), ())]
        if changes and all(changes):
            names, phrases = found.setdefault(route, ([], []))
            names.append(name)
            phrases += [phrase.replace("gate model", "model") for phrase in min(changes, key=len)]
    return [
        f"route '{route}' keeps the threshold on {' and '.join(dict.fromkeys(names))} that was fitted for "
        f"{' and '.join(dict.fromkeys(phrases))}, so it may pass everything or nothing. "
        "Fit your own with `kenroute record` and `kenroute sweep`"
        for route, (names, phrases) in found.items()
    ]


@cache
def _ready() -> dict[tuple[str, Bound], list[Setting]]:
    known: dict[tuple[str, Bound], list[Setting]] = {}
    for preset in presets():
        for _, name, bound, setting in _thresholds(load_policy(preset)):
            known.setdefault((name, bound), []).append(setting)
    return known


def _thresholds(policy: Policy) -> Iterator[tuple[str, str, Bound, Setting]]:
    """The bounds on signals that are read from inside a model, with their routes."""
    for route in policy.routes:
        for _, name, bound in (term for condition in route.conditions.values() for term in condition.terms()):
            signal = REGISTRY[name]
            if isinstance(signal, Signal) and (signal.needs.needs_gate or signal.needs.needs_answerer):
                parts = signal_fingerprint(policy, policy.key(name, route), None)
                if signal.stage == "verify":
                    parts |= route_fingerprint(policy, route, None)
                yield route.name, name, bound, {part: parts[part] for part in _PARTS if part in parts}
