"""`kenroute init`."""

import os
import shutil
from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.terminal.console import note
from kenroute.errors import InputError, suggest
from kenroute.storage import write_text

_HEADER = """\
The first model answers. The next takes over when it is down, says nothing, or breaks the request's tools or format.
To learn which queries need which model: kenroute tune YOUR_LOG --policy {out} --out tuned
Prices are dollars a million tokens."""


def init(
    preset: Annotated[
        str | None, typer.Argument(help="default, adaptive-rag, cascade, four-actions, remote, ...")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="M", help="A model, such as gpt-5-mini, groq/NAME or NAME@URL. Repeat it, cheapest first."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where to write it.")] = Path("policy.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there.")] = False,
) -> None:
    """Write a commented policy to start from: a ready one, or one for the models that you name."""
    if preset and model:
        raise InputError("give a ready policy's name or --model, and not both")
    written = _for_models(model, out, force) if model else _ready(preset or "default", out, force)
    note(f'wrote {" and ".join(map(str, written))}; try: kenroute ask --policy {out} "Who wrote Dracula?"')


def _ready(preset: str, out: Path, force: bool) -> list[Path]:
    from kenroute.policies.loading import load_policy, presets

    if preset not in presets():
        raise InputError(f"no ready policy is named '{preset}'; {suggest(preset, presets())}")
    profile = load_policy(presets()[preset]).gate.profile
    targets = [out, out.parent / profile.name] if profile else [out]
    _check_free(targets, force)
    write_text(out, presets()[preset].read_text(encoding="utf-8"))
    if profile:
        shutil.copyfile(profile, targets[1])
    return targets


def _for_models(names: list[str], out: Path, force: bool) -> list[Path]:
    from kenroute.models.providers import FORMS, label_of, model_entry
    from kenroute.policies.loading import parse_policy, save_policy

    _check_free([out], force)
    models = {}
    for name in names:
        entry = model_entry(name)
        if "name" in entry and "url" not in entry:
            raise InputError(f"the provider of '{name}' is not known. {FORMS}")
        if label_of(name) in models:
            raise InputError(f"'{label_of(name)}' is named twice; give each model once")
        models[label_of(name)] = entry
    routes = [{"name": name, "model": name} for name in models]
    policy = parse_policy({"version": 2, "models": models, "routes": routes}, Path.cwd(), "--model")
    save_policy(policy, out, _HEADER.format(out=out.name))
    for name, entry in models.items():
        if "url" in entry and "price" not in entry:
            note(f"no price is known for {name}; add price: {{input_per_million: ..., output_per_million: ...}}")
    keys = dict.fromkeys(entry.get("api_key_env") for entry in models.values())
    if unset := [key for key in keys if key and not os.environ.get(key)]:
        note(f"set {' and '.join(unset)} before you use it")
    return [out]


def _check_free(targets: list[Path], force: bool) -> None:
    for target in targets:
        if target.exists() and not force:
            raise InputError(f"{target} exists; choose another place with --out, or pass --force")
