"""Reading and writing policy files, with errors that give the file, the line and the nearest valid name."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from kenroute.errors import PolicyError, suggest, unknown
from kenroute.models.registry import SPECS
from kenroute.models.specs import ModelSpec
from kenroute.policies.checks import Problem, problems
from kenroute.policies.conditions import Bound, Condition
from kenroute.policies.schema import Policy, paths_in
from kenroute.policies.upgrading import upgraded
from kenroute.policies.yaml_text import KeyPath, parse_yaml
from kenroute.signals.registry import REGISTRY
from kenroute.storage import PathLike, write_text

MAX_BYTES = 256_000
_SPECS: dict[str | int, type[BaseModel]] = {f"<{kind.key}>": kind for kind in SPECS}  # by the schema's tags
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the ready policies inside the package; a checkout keeps them beside it.
_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_CONFIGS.glob("*.yaml"))}


def locate(policy: PathLike | None) -> Path:
    """The file meant by a path, a ready policy's name, or None for the default."""
    if policy is None:
        return presets()["default"]
    path = Path(policy).expanduser()
    if path.is_file():
        return path
    if str(policy) in presets():
        return presets()[str(policy)]
    raise PolicyError(
        f"no policy file at {path}. Write one with `kenroute init`, or name a ready one: {', '.join(presets())}"
    )


def load_policy(
    policy: PathLike | None, *, supplied: Collection[str] = (), needs_profile: bool = True, shares_cap: bool = False
) -> Policy:
    """`supplied` names the models that the caller replaces. Recording passes needs_profile=False.

    With `shares_cap`, a server keeps the spend, so the file need name no ledger.
    """
    path = locate(policy)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise PolicyError(f"{path} is larger than a policy may be ({MAX_BYTES:,} bytes); is it the right file?")
        raw = path.read_bytes()
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error.strerror}") from error
    data, lines = parse_yaml(raw, str(path))
    if shares_cap and isinstance(data, dict) and isinstance(data.get("limits"), dict):
        data["limits"].setdefault("ledger", "ledger.json")
    return parse_policy(data, path.parent, str(path), lines, supplied=supplied, needs_profile=needs_profile)


def parse_policy(
    data: Any,
    folder: Path,
    source: str = "policy",
    lines: Mapping[KeyPath, int] | None = None,
    *,
    supplied: Collection[str] = (),
    needs_profile: bool = True,
) -> Policy:
    """Check plain values as a policy. Its relative paths start at `folder`."""
    if not isinstance(data, dict):
        raise PolicyError(f"{source}: a policy is a mapping with `models` and `routes`; `kenroute init` writes one")
    try:
        policy = Policy.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        found = list(_translate(error, Policy))
    else:
        policy, found = _with_signal_options(_with_supplied(policy, supplied), folder)
        found += problems(policy, needs_profile=needs_profile)
    if found:
        raise PolicyError("\n".join(_located(source, lines or {}, *problem) for problem in found[:8]))
    return upgraded(policy, is_served=needs_profile) if policy.version == 1 else policy


def save_policy(policy: Policy, path: Path, header: str = "") -> None:
    """Write a policy whose paths are relative to its file, so that the folder can move."""
    plain = policy.to_dict()
    for block, name in paths_in(plain):
        block[name] = os.path.relpath(block[name], path.resolve().parent)
    comment = "".join(f"# {line}\n" for line in header.splitlines())
    write_text(path, comment + yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, default_flow_style=None))


def _with_supplied(policy: Policy, supplied: Collection[str]) -> Policy:
    models = dict(policy.models)
    for name in supplied:
        if name not in models:
            raise PolicyError(f"the policy has no model '{name}' to replace; {suggest(name, models)}")
        models[name] = ModelSpec(**models[name].model_dump(include={"price", "parameters"}, exclude_none=True))
    return policy.changed(models=models) if supplied else policy


def _with_signal_options(policy: Policy, folder: Path) -> tuple[Policy, list[Problem]]:
    """Each signal's options checked by its own class, with their paths made absolute."""
    checked = {}
    found: list[Problem] = []
    for name, given in policy.signals.items():
        if name not in REGISTRY:
            found.append((("signals", name), unknown("signal", name, REGISTRY)))
            continue
        kind = REGISTRY[name].options
        try:
            options = kind.model_validate(given, context={"folder": folder})
            checked[name] = options.model_dump(mode="json", exclude_unset=True)
        except ValidationError as error:
            found += [(("signals", name, *place), message) for place, message in _translate(error, kind)]
    return policy.changed(signals=checked) if policy.signals else policy, found


def _translate(error: ValidationError, root: type[BaseModel]) -> Iterator[Problem]:
    errors = error.errors(include_url=False)
    misspelt = {e["loc"][:-1] for e in errors if e["type"] == "extra_forbidden"}
    for e in errors:
        place = tuple(part for part in e["loc"] if not str(part).startswith(("<", "[key]")))
        follows_from_another = any(o is not e and o["loc"][: len(e["loc"])] == e["loc"] for o in errors)
        if e["type"] == "extra_forbidden":
            yield place, unknown("key", str(place[-1]), _keys_at(root, e["loc"][:-1]))
        elif e["type"] == "missing":
            if e["loc"][:-1] not in misspelt:
                yield place[:-1], f"the key '{place[-1]}' is missing; add it"
        elif e["type"] == "value_error":
            yield place, e["msg"].removeprefix("Value error, ")
        elif not follows_from_another:
            yield place, _expectation(e["type"], e["msg"]) + f", but it is {_shown(e['input'])}"


def _expectation(kind: str, message: str) -> str:
    plain = {
        "model_type": "should be a mapping",
        "dict_type": "should be a mapping",
        "tuple_type": "should be a list",
        "string_type": "should be text (put quotes around text that starts with { or [)",
        "float_parsing": "should be a finite number such as 0.5",
        "too_short": "should have at least one entry",
    }
    return plain.get(kind, message.removeprefix("Input "))


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return ("a mapping" if isinstance(value, dict) else "a list") if value else "empty"
    return "empty" if value is None else repr(str(value)[:60])


def _keys_at(model: type[BaseModel], place: KeyPath) -> set[str]:
    """The keys that the block at `place` accepts."""
    for part in place:
        if str(part).startswith("<"):
            kinds = [_SPECS[part]] if part in _SPECS else list(_SPECS.values())
            if part is place[-1]:
                return {name for kind in kinds for name in kind.model_fields}
            model = kinds[0]
        elif model is Condition and isinstance(part, str) and part != "any":
            model = Bound
        elif part in model.model_fields:
            model = next(_models_in(model.model_fields[str(part)].annotation), model)
    return set(model.model_fields)


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _located(source: str, lines: Mapping[KeyPath, int], place: KeyPath, message: str) -> str:
    line = next((lines[place[:n]] for n in range(len(place), -1, -1) if place[:n] in lines), None)
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
    return f"{source}{f':{line}' if line else ''}: {f'{path}: ' if path else ''}{message}"
