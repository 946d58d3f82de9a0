"""A model with int8 layers on a CPU. Its checkpoint is quantised once, a layer at a time, and kept in the cache."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import GenerationConfig

from kenroute.errors import ModelError
from kenroute.models.loading.hub import load_pretrained, weight_files
from kenroute.models.torch.half import use_narrow_rows
from kenroute.models.torch.int8 import Int8Linear, Joined, Kernel, best_kernel, quantised
from kenroute.models.torch.lens import is_close
from kenroute.storage import cache_folder, digest, draft_of

log = logging.getLogger(__name__)
_VERSION = 2  # of the kept files
_SAME_INPUT = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_REST = "rest"  # the file of all that is not quantised. It is written last


def skeleton(kind: Any, config: Any) -> Any:
    """The model, with no values in its weights."""
    with init_empty_weights():
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def int8_bytes(model: Any) -> int:
    """In memory. The embeddings stay on disk, since a prompt reads few of their rows."""
    widths = {nn.Linear: 1, nn.Embedding: 0}
    return sum(w.numel() * widths.get(type(m), 4) for m in model.modules() for w in m.parameters(recurse=False))


def load_int8(model: Any, name: str, folder: Path) -> Any:
    """Fills a `skeleton`."""
    groups = _groups(model)
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(folder)]
    place = cache_folder() / "int8" / digest(folder.resolve())
    kept = place / digest([stamps, groups, best_kernel().layout(), _VERSION])
    if not (kept / _REST).exists():
        log.info("quantising %s into %s, which is needed only once", name, place)
        for outdated in set(place.glob("*")) - {kept}:
            shutil.rmtree(outdated, ignore_errors=True)
        _quantise(model, groups, _checkpoint(model, name, folder), kept)
    log.info("loading %s", name)
    try:
        _fill(model, groups, kept)
    except (OSError, SafetensorError, ValueError) as error:
        raise ModelError(f"the quantised copy of '{name}' is damaged ({error}); delete {kept}") from error
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _groups(model: Any) -> dict[str, list[str]]:
    """The paths of the linear layers, with those that read one input together."""
    layers = {path: layer for path, layer in model.named_modules() if type(layer) is nn.Linear}
    groups: dict[str, list[str]] = {}
    for path, layer in layers.items():
        parent, _, own = path.rpartition(".")
        first = f"{parent}.{_SAME_INPUT.get(own)}"
        is_joined = first in layers and layers[first].in_features == layer.in_features
        groups.setdefault(first if is_joined else path, []).append(path)
    return groups


def _checkpoint(model: Any, name: str, folder: Path) -> Callable[[str], Tensor]:
    """Reads a weight by its name in the model."""
    files: dict[str, Path] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    weights = model.state_dict(keep_vars=True)
    stored = {id(weight): key for key, weight in weights.items() if key in files}  # a tied weight is stored once
    if any(id(weight) not in stored for weight in weights.values()):  # only transformers knows how to rename them
        return load_pretrained(type(model), name, folder, dtype="auto").state_dict().__getitem__

    def read(key: str) -> Tensor:
        key = key if key in files else stored[id(weights[key])]
        with safe_open(files[key], "pt") as file:
            return file.get_tensor(key)

    return read


def _quantise(model: Any, groups: dict[str, list[str]], read: Callable[[str], Tensor], kept: Path) -> None:
    def keep(file: str, tensors: dict[str, Tensor]) -> None:
        with draft_of(kept / file) as draft:
            save_file(tensors, draft)

    for first, paths in groups.items():
        if not (kept / first).exists():
            weight, scales = map(torch.cat, zip(*(quantised(read(f"{path}.weight")) for path in paths), strict=True))
            expected = Kernel().product(weight, scales, weight.shape[1])(_probe(weight.shape[1]))
            keep(first, {"weight": best_kernel().stored(weight), "scales": scales, "expected": expected})
    head = model.get_output_embeddings()
    linear = {id(layer.weight) for layer in model.modules() if type(layer) is nn.Linear and layer is not head}
    rest = {id(weight): key for key, weight in model.state_dict(keep_vars=True).items() if id(weight) not in linear}
    keep(_REST, {key: read(key).contiguous() for key in rest.values()})


def _probe(width: int) -> Tensor:
    """An input that no kernel rounds. The kept bytes are in a kernel's own order, which nothing else vouches for."""
    return torch.where(torch.arange(width) % 3 == 0, -1.0, 1.0)[None]


def _fill(model: Any, groups: dict[str, list[str]], kept: Path) -> None:
    weights, rest = model.state_dict(keep_vars=True), load_file(kept / _REST)  # mapped, and not read
    by_weight = {id(weights[key]): values for key, values in rest.items()}
    found = {key: by_weight[id(weight)] for key, weight in weights.items() if id(weight) in by_weight}
    for first, paths in groups.items():
        layers = [model.get_submodule(path) for path in paths]
        stored = load_file(kept / first)
        product = best_kernel().product(stored["weight"], stored["scales"].clone(), layers[0].in_features)
        if not is_close(product(_probe(layers[0].in_features)), stored["expected"]):
            raise ValueError(f"{first} gives another product than it did")
        joined = Joined(product, [layer.out_features for layer in layers])
        for number, (path, layer) in enumerate(zip(paths, layers, strict=True)):
            weight, bias = found.pop(f"{path}.weight", layer.weight.data), found.pop(f"{path}.bias", None)
            model.set_submodule(path, Int8Linear(joined, number, weight, bias if bias is None else bias.float()))
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Embedding):
            use_narrow_rows(layer, found.pop(f"{path}.weight"))
    model.load_state_dict({k: v.float() if v.is_floating_point() else v for k, v in found.items()}, False, assign=True)
