"""`kenroute init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from kenroute.cli.console import note
from kenroute.errors import InputError, suggest
from kenroute.storage import write_text


def init(
    preset: Annotated[
        str, typer.Argument(help="default, adaptive-rag, cascade, four-actions, remote, ...")
    ] = "default",
    out: Annotated[Path, typer.Option(help="Where to write it.")] = Path("policy.yaml"),
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is there.")] = False,
) -> None:
    """Write a commented policy to start from."""
    from kenroute.policies.loading import load_policy, presets

    if preset not in presets():
        raise InputError(f"no ready policy is named '{preset}'; {suggest(preset, presets())}")
    profile = load_policy(presets()[preset]).gate.profile
    targets = [out, out.parent / profile.name] if profile else [out]
    for target in targets:
        if target.exists() and not force:
            raise InputError(f"{target} exists; choose another place with --out, or pass --force")
    write_text(out, presets()[preset].read_text(encoding="utf-8"))
    if profile:
        shutil.copyfile(profile, targets[1])
    note(f'wrote {" and ".join(map(str, targets))}; try: kenroute ask --policy {out} "Who wrote Dracula?"')
