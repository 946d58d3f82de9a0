"""`kenroute init`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kenroute.cli import answering
from kenroute.cli.terminal.console import note, progress
from kenroute.errors import InputError, suggest
from kenroute.storage import PUBLIC, adopt, claim, is_unchanged, output

if TYPE_CHECKING:
    from kenroute.policies.schema import Policy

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
            metavar="M", help="A model, such as gpt-5.6-luna, groq/NAME or NAME@URL. Repeat it, cheapest first."
        ),
    ] = None,
    docs: answering.DocsOption = None,
    local: answering.LocalOption = None,
    escalate_to: answering.EscalateOption = None,
    prices: answering.PricesOption = None,
    out: Annotated[Path, typer.Option(help="Where to write it.")] = Path("policy.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there, keeping a copy.")] = False,
) -> None:
    """Write a commented policy to start from: a ready one, or one for the models that you name."""
    if preset and model:
        raise InputError("give a ready policy's name or --model, and not both")
    from kenroute.models.providers import is_local

    larger = [escalate_to]
    if model and (local or escalate_to or docs or prices):
        raise InputError("give --model, or --local, --escalate-to and --docs, and not both")
    if model and len(model) > 1 and is_local(model[0]):  # its signals can tell when to go on
        local, larger, model = model[0], [*model[1:]], None
    if model:
        written = _for_models(model, out, force)
    elif local or any(larger) or docs or prices:
        claim([out], spared=[out])
        written = _shaped(answering.chosen_policy(preset, local, larger, prices), docs, out, force)
    else:
        written = _ready(preset or "default", out, force)
    note(f'wrote {" and ".join(map(str, written))}; try: kenroute ask --policy {out} "Who wrote Dracula?"')


def _shaped(chosen: "Policy | str | None", docs: list[Path] | None, out: Path, force: bool) -> list[Path]:
    """With its profile and its index beside it, so that it does not rest on the cache."""
    from kenroute.policies.documents_first import with_index
    from kenroute.policies.loading import save_policy
    from kenroute.retrievers.store.building import build_index
    from kenroute.router.opening import open_policy

    policy, _ = open_policy(chosen)
    profile, index = out.with_suffix(".profile"), out.with_suffix(".index")
    if out in (profile, index):
        raise InputError(f"{out} is the name of this policy's profile or index; choose another --out")
    written = [out, profile] if policy.gate.profile else [out]
    _make_room(written, force)
    if docs:
        with progress("indexing") as advance:
            for line in build_index(docs, index, on_progress=advance).notes():
                note(line)
        policy, written = with_index(policy, index.resolve()), [*written, index]
    if policy.gate.profile:
        with output(profile, "init", PUBLIC) as draft:
            draft.write_bytes(policy.gate.profile.read_bytes())
        policy = policy.changed(gate=policy.gate.changed(profile=profile.resolve()))
    with output(out, "init") as draft:
        save_policy(
            policy, draft, "Written by `kenroute init`. Its profile was fitted for its local model and prompts."
        )
    return written


def _ready(preset: str, out: Path, force: bool) -> list[Path]:
    from kenroute.policies.loading import load_policy, presets

    if preset not in presets():
        raise InputError(f"no ready policy is named '{preset}'; {suggest(preset, presets())}")
    profile = load_policy(presets()[preset]).gate.profile
    sources = {out.parent / profile.name: profile} if profile else {}
    if out in sources:
        raise InputError(f"{out} is the name of this policy's profile; choose another --out")
    sources[out] = presets()[preset]  # last, so that a policy is never without its profile
    missing = [path for path in sources if path == out or not _is_copy(path, sources[path])]
    _make_room(missing, force, reads=list(sources.values()))
    for path in missing:
        with output(path, "init", PUBLIC) as draft:
            draft.write_bytes(sources[path].read_bytes())
    return list(reversed(sources))


def _is_copy(path: Path, source: Path) -> bool:
    return path.is_file() and path.read_bytes() == source.read_bytes()


def _for_models(names: list[str], out: Path, force: bool) -> list[Path]:
    from kenroute.models.providers import FORMS, label_of, model_entry, price_of
    from kenroute.policies.loading import parse_policy, save_policy

    models = {}
    for name in names:
        label, entry = label_of(name), model_entry(name)
        if "name" in entry and "url" not in entry:
            raise InputError(f"the provider of '{name}' is not known. {FORMS}")
        if label in models:
            raise InputError(f"'{label}' is named twice; give each model once")
        models[label] = entry
    routes = [{"name": name, "model": name} for name in models]
    policy = parse_policy({"version": 2, "models": models, "routes": routes}, Path.cwd(), "--model")
    _make_room([out], force)
    with output(out, "init") as draft:
        save_policy(policy, draft, _HEADER.format(out=out.name))
    for name, entry in models.items():
        if "url" in entry and not price_of(entry):
            note(f"no price is known for {name}; add price: {{input_per_million: ..., output_per_million: ...}}")
    keys = dict.fromkeys(entry.get("api_key_env") for entry in models.values())
    if unset := [key for key in keys if key and not os.environ.get(key)]:
        note(f"set {' and '.join(unset)} before you use it")
    return [out]


def _make_room(targets: list[Path], force: bool, reads: Sequence[Path] = ()) -> None:
    claim(targets, reads, spared=targets)
    taken = [target for target in targets if target.exists()]
    if taken and not force:
        raise InputError(f"{taken[-1]} exists; choose another place with --out, or pass --force")
    for target in taken:
        if not is_unchanged(target, "init"):
            note(f"{target} is kept as {adopt(target, 'init')}")
