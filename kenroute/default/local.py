"""The default policy on another local model. The model is calibrated on first use, and the result is kept."""

import json
import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from kenroute.default.calibrating import Thresholds, fit, observe, tabled
from kenroute.default.observing import ROUTE, SIGNALS
from kenroute.default.requests import built_in
from kenroute.errors import InputError
from kenroute.measures.workbench import Stock, Workbench
from kenroute.policies.loading import parse_policy
from kenroute.records import Json
from kenroute.storage import PathLike, cache_folder, digest, write_text
from kenroute.telling import Note, OnProgress

MINUTES = 11


def local_entry(given: PathLike) -> Json:
    """From NAME or hf/NAME on Hugging Face, a folder, FILE.gguf, or NAME/FILE.gguf."""
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise InputError(
            "the local model's weights are read in this process, so give a Hugging Face name, a folder or a GGUF file. "
            "A server or a LangChain model can be the one to escalate to"
        )
    path, name = Path(given).expanduser(), str(given).removeprefix("hf/")
    if not name.endswith(".gguf"):
        return {"hf": str(path.resolve()) if path.is_dir() else name, "quantize": "auto"}
    *repository, file = name.split("/", 2)
    if path.exists() or path.is_absolute() or len(repository) < 2 or name.startswith("."):
        return {"gguf": os.path.abspath(path)}
    return {"hf": "/".join(repository), "gguf": file}


def calibrated(plain: Json, on_note: Note, on_progress: OnProgress) -> None:
    """Give the default policy, in its plain form, the profile and the thresholds of the model that it names."""
    policy, requests = parse_policy(plain, Path.cwd(), "the local model"), built_in()
    model = policy.gate_model
    with closing(Stock()) as stock:
        bench = Workbench(policy, stock)
        identity, place = bench.identity(model), policy.models[model].fetch()
        stamps = [(path.name, path.stat().st_mtime_ns) for path in sorted(Path(place or "").glob("*.safetensors"))]
        setting = [identity, stamps, plain["generation"], policy.options("internal_confidence").prompt, SIGNALS]
        folder = cache_folder() / "profiles" / digest([setting, requests])
        if not (folder / "thresholds.json").exists():
            on_note(
                f"calibrating {identity.name}, which is needed only once and takes up to about {MINUTES + 1} minutes. "
                "If you stop it, it goes on from there next time"
            )
            observations = observe(bench, requests, folder / "observed", on_progress, 60 * MINUTES)
            profile, thresholds, _ = fit(bench, tabled(bench, requests, observations))
            profile.save(folder / "local.profile")
            write_text(folder / "thresholds.json", json.dumps(asdict(thresholds)))
            if thresholds.verified is None:
                on_note(f"{identity.name} is too often wrong for any fact from its memory to be verified")
    plain["gate"]["profile"] = str(folder / "local.profile")
    set_thresholds(plain, Thresholds(**json.loads((folder / "thresholds.json").read_bytes())))


def set_thresholds(plain: Json, thresholds: Thresholds) -> None:
    route = next(route for route in plain["routes"] if route["name"] == ROUTE)
    if thresholds.verified is None:
        route["never_verified"] = True
    else:
        route["verified_if"]["answer_confidence"] = {"at_least": thresholds.verified}
    position, layer = thresholds.centre
    plain["signals"]["internal_confidence"]["centre"] = {"position": position, "layer": layer}
