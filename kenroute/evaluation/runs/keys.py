"""Which signals a recording keeps."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kenroute.errors import InputError, known
from kenroute.evaluation.runs.run import RunRow
from kenroute.measures.pool import context_of
from kenroute.policies.checks import why_unsuited
from kenroute.policies.schema import Policy, Route
from kenroute.signals.evidence import AnswerGeometry
from kenroute.signals.methods import context
from kenroute.signals.profile import Profile
from kenroute.signals.registry import REGISTRY, STUDIED
from kenroute.signals.signal import Key, Signal

EMBEDDING = Key("query_embedding")
_OTHER_ROWS = 10
_EMBEDDED_ROWS = 100  # on fewer, a probe learns nothing from an embedding


def recorded_keys(policy: Policy, routes: Sequence[Route], asked: Sequence[str], rows: int = 0) -> list[Key]:
    """The everyday signals that come at little cost, those that the policy reads, and those asked for."""
    signals = {name: signal for name, signal in REGISTRY.items() if isinstance(signal, Signal)}
    for name in asked:
        known(name, "signal to record", [*signals, "all"])
    has_gate, takes_all = policy.gate_gives_states, "all" in asked
    hosted = {route.model for route in policy.all_routes if not policy.in_process(route.model)}
    has_choice = len(hosted) > 1 or (len(routes) > 1 and not has_gate)
    is_useful = {
        "top_k_entropy": takes_all,  # a local model gives the whole entropy, and a URL model sends a bill
        "p_yes": has_gate,
        **dict.fromkeys(("structured", "pasted_passages", "tool_results"), False),  # the same on all rows of most runs
        # What only the default's heads read.
        **dict.fromkeys(("prompt_state", "assessment_state", "new_word_shape", "answer_end_state"), takes_all),
        **dict.fromkeys((signal.name for signal in context.SIGNALS), False),  # see `varying_context`
        "prompt_bytes": bool(hosted),
        EMBEDDING.name: takes_all or (has_choice and rows >= _EMBEDDED_ROWS),
    }
    wanted = set(asked)
    for name, signal in signals.items():
        is_cheap = signal.needs.source != "extra" and name not in STUDIED and signal.needs is not AnswerGeometry
        if is_useful.get(name, takes_all or is_cheap):
            wanted.add(name)
    # GLU holds every layer's state for every token, so it is kept only where the policy verifies by it or may.
    if any({"glu", "answer_confidence"} & set(route.verify.names()) for route in routes):
        wanted.add("glu")
    keys, read = [], read_by(policy)
    for route in routes:
        for name, signal in signals.items():
            if not why_unsuited(policy, route, signal) and (name in wanted or policy.key(name, route) in read):
                keys.append(policy.key(name, route))
    for route in policy.routes:
        if route.abstain:
            keys += [policy.key(name, route) for name in route.signal_names if name in signals]
    for name in asked:
        if name != "all" and all(key.name != name for key in keys):
            raise InputError(f"{name} suits none of these routes (it may need a local model or passages); leave it out")
    return [key for key in dict.fromkeys(keys) if key.name != "agreement"]  # a sweep reads that from the answers


def varying_context(rows: Sequence[RunRow]) -> list[Key]:
    """The signals of a request's context that tell some of these rows from others."""
    contexts = [context_of(row.parsed()) for row in rows[:: 1 + len(rows) // 500]]
    keys = []
    for signal in context.SIGNALS:
        values = Counter(np.asarray(signal.compute(one, None)).tobytes() for one in contexts)
        if len(contexts) - max(values.values()) >= _OTHER_ROWS:
            keys.append(Key(signal.name))
    return keys


def read_by(policy: Policy) -> set[Key]:
    """What the policy's conditions name, and what its profile, if it has one yet, computes them from."""
    keys = {policy.key(name, route) for route in policy.routes for name in route.signal_names}
    keys |= {Key("kl_map", key.scope) for key in keys if key.name == "kl_signature"}
    keys |= {Key("answer_confidence", key.scope) for key in keys if key.name == "answer_advantage"}
    if policy.gate.profile and policy.gate.profile.is_file():
        heads = Profile.load(policy.gate.profile).heads
        keys |= {one for key in keys if key in heads for one in heads[key].inputs}
    return keys
