"""The default policy for a caller's choice of models."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from kenroute.default.escalating import LARGE, add_escalation, large_entry
from kenroute.models.prices import Price
from kenroute.policies.loading import load_policy, parse_policy
from kenroute.policies.schema import Policy
from kenroute.storage import PathLike
from kenroute.telling import Note, OnProgress

log = logging.getLogger("kenroute")


def _log_progress(done: int, total: int) -> None:
    log.warning("calibrating: %d of %d requests", done, total)


def default_policy(
    local: PathLike | None = None,
    escalate_to: Sequence[object] = (),
    prices: Mapping[str, Price] = {},
    on_note: Note = log.warning,
    on_progress: OnProgress = _log_progress,
) -> Policy:
    """`escalate_to` holds models' names, or a LangChain model, which the caller then supplies under the name LARGE."""
    plain = load_policy(None).to_dict()
    names = [LARGE, *(f"{LARGE}-{number}" for number in range(2, len(escalate_to) + 1))]
    # Before the calibration, so that a mistake here does not wait for it.
    larger = [large_entry(given, prices) if isinstance(given, str) else {} for given in escalate_to]
    if local is not None:
        from kenroute.default.local import calibrated, local_entry

        [(name, shipped)], entry = plain["models"].items(), local_entry(local)
        if entry.get("hf") != shipped["hf"] or "gguf" in entry:
            plain["models"][name] = entry
            calibrated(plain, on_note, on_progress)
    if larger:
        add_escalation(plain, dict(zip(names, larger, strict=True)))
    return parse_policy(plain, Path.cwd(), "the default policy")
