"""A user's edits to a written policy, carried into the one that takes its place.

Where the models are and how the policy is operated are the user's to say. The routing is the sweep's, so an edit to
that cannot be carried, and the file is then left alone.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kenroute.errors import InputError
from kenroute.evaluation.folders import CANDIDATES, POLICY, PROFILE
from kenroute.policies.loading import load_policy, parse_policy
from kenroute.policies.schema import Policy, paths_in
from kenroute.records import Json, without
from kenroute.storage import checksum, write_text

_BLOCKS = ("limits", "operations", "abstain")
# These say how a model is reached and billed, and nothing about what it answers.
_MODEL_KEYS = (
    *("url", "api_key_env", "api", "headers", "price", "parameters", "timeout_seconds", "retries", "cooldown_seconds"),
    *("concurrency", "context_tokens", "max_tokens_field", "omit", "device", "threads"),
)
_MEMORY = f".{POLICY}.fitted"  # the policy as it would be with no edits
_VERSION = 1


@dataclass
class Edits:
    """The keys that the user set. None stands for one that they removed."""

    blocks: dict[str, Json] = field(default_factory=dict)
    models: dict[str, Json] = field(default_factory=dict)
    before: dict[str, list[Json]] = field(default_factory=dict)  # those models, in each form that was edited

    def applied_to(self, policy: Json) -> Json:
        blocks = {name: _updated(policy.get(name, {}), keys) for name, keys in self.blocks.items()}
        return policy | blocks | {"models": self.applied_to_models(policy["models"])}

    def applied_to_models(self, models: Json) -> Json:
        """What a command has since been told, such as another --url, is newer than the edit and stays."""
        edited = dict(models)
        for name in models.keys() & self.models.keys():
            model, keys = models[name], self.models[name]
            known = [*self.before[name], _updated(self.before[name][-1], keys)]
            newer = {key for key in ("url", *keys) if all(model.get(key) != one.get(key) for one in known)}
            if "url" not in newer:  # a key that was meant for one server goes to no other
                edited[name] = _updated(model, {key: keys[key] for key in keys if key not in newer})
        return edited


def read_edits(folder: Path, recorded: Policy | None = None) -> Edits:
    """`recorded` is the run's policy, which stands for the unedited one where an earlier kenroute wrote the folder."""
    path = folder / POLICY
    if not path.is_file():
        return Edits()
    now = _plain(path)
    if not (folder / _MEMORY).is_file():
        before = recorded.to_dict() if recorded else {"models": {}}
        if (folder / CANDIDATES).is_file():
            before = _plain(folder / CANDIDATES)
        edits = _between(before, now, Edits())
        remember(folder, now, edits)  # the candidates are about to be replaced
        return edits
    fitted, carried, replaced = _recall(folder)
    if replaced == checksum(path):  # it has not been replaced yet
        return carried
    if changed := _differing(_routing(fitted), _routing(now)):
        raise InputError(
            f"{path} has edits under {', '.join(changed)} that a new policy cannot take over, and would be replaced; "
            f"name another folder, or move the file away, with the {PROFILE} beside it if there is one"
        )
    return _between(fitted, now, carried)


def remember(folder: Path, fitted: Json, edits: Edits) -> None:
    """Call it just before the policy is replaced."""
    path = folder / POLICY
    replaced = checksum(path) if path.is_file() else None
    memory = {"version": _VERSION, "folder": str(folder.resolve()), "fitted": fitted, "replaced": replaced}
    write_text(folder / _MEMORY, json.dumps(memory | {"edits": asdict(edits)}))


def _recall(folder: Path) -> tuple[Json, Edits, str | None]:
    try:
        memory = json.loads((folder / _MEMORY).read_bytes())
        if memory["version"] != _VERSION:
            raise ValueError
        fitted, edits = memory["fitted"], Edits(**memory["edits"])
        # A policy's paths are relative to its file, and the folder may have moved.
        for block, key in paths_in(fitted):
            block[key] = str((folder / os.path.relpath(block[key], memory["folder"])).resolve())
        return parse_policy(fitted, folder, needs_profile=False).to_dict(), edits, memory["replaced"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / _MEMORY} is damaged, or from a newer kenroute; delete it") from None


def _plain(path: Path) -> Json:
    return load_policy(path, needs_profile=False).to_dict()


def _between(fitted: Json, now: Json, carried: Edits) -> Edits:
    """The `carried` edits last until the user undoes them, also for a model that is not in use at present."""
    edits = Edits({}, dict(carried.models), dict(carried.before))
    for name in _BLOCKS:
        edits.blocks[name] = _set_keys(fitted.get(name, {}), now.get(name, {}), carried.blocks.get(name, {}))
    for name in now["models"].keys() & fitted["models"].keys():
        written, earlier = fitted["models"][name], carried.models.get(name, {})
        keys = _set_keys(written, now["models"][name], earlier)
        edits.models[name] = {key: value for key, value in keys.items() if key in _MODEL_KEYS}
        # `tune` records with the edits, so what it fits may hold them already. The first form holds none.
        still_holds = any(earlier[key] == written.get(key) for key in earlier)
        edits.before[name] = [*carried.before[name][:1], written] if still_holds else [written]
    return edits


def _set_keys(fitted: Json, now: Json, carried: Json) -> Json:
    lasting = {key: value for key, value in carried.items() if now.get(key) == value}
    return lasting | {key: now.get(key) for key in _differing(fitted, now)}


def _routing(policy: Json) -> Json:
    """All that cannot be carried. A certificate is void after any edit, so it may be removed."""
    plain = without(policy, (*_BLOCKS, "certificate"))
    plain["models"] = {name: without(model, _MODEL_KEYS) for name, model in policy["models"].items()}
    return plain


def _differing(one: Json, other: Json) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _updated(block: Json, keys: Json) -> Json:
    return {key: value for key, value in (block | keys).items() if key not in keys or value is not None}
