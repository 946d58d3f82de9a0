"""Loading a checkpoint: choosing precision and device, and refusing what would not fit or is not whole."""

import math
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from kenroute.errors import ModelError
from kenroute.models.runtime.hub import load_pretrained, weight_files
from kenroute.models.specs import LocalSpec


def device_of(spec: LocalSpec) -> str:
    if spec.device != "auto":
        return spec.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def dtype_of(spec: LocalSpec) -> str:
    """float32 on a CPU, where bfloat16 is mostly emulated and several times slower."""
    if spec.dtype != "auto":
        return spec.dtype
    if device_of(spec).startswith("cuda") and torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported() else "float16"
    return "float32"


def count_parameters(name: str, folder: Path) -> int:
    total = 0
    for path in weight_files(folder):
        try:
            with safe_open(path, "pt") as file:
                total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        except Exception as error:
            raise ModelError(
                f"the weights of '{name}' are damaged or cut short ({error}); delete {path.resolve()} and fetch again"
            ) from error
    return total


def free_memory(device: str) -> int:
    """Bytes. On a CPU, within the container's limit if there is one."""
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(None if device == "cuda" else device)[0]
    free = psutil.virtual_memory().available
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        held = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())["anon"]
    except (OSError, ValueError, KeyError):
        return free
    return min(free, limit - int(held))


def load_weights(spec: LocalSpec, folder: Path) -> Any:
    device, dtype = device_of(spec), getattr(torch, dtype_of(spec))
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ModelError(f"model '{spec.hf}' asks for {device}, but torch finds no GPU; set device: cpu or auto")
    # With `auto`, accelerate spreads a model over the GPUs and then the CPU.
    spread = spec.device == "auto" and device == "cuda"
    free = free_memory(device)
    if spread:
        free = free_memory("cpu") + sum(free_memory(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    quantization = _bitsandbytes(spec, device, dtype)
    needed = count_parameters(spec.hf, folder) * (1 if quantization else dtype.itemsize)
    if needed > free:
        raise ModelError(
            f"model '{spec.hf}' needs {needed / 1e9:.1f} GB to load and {free / 1e9:.1f} GB is free; "
            "free memory, set `dtype: bfloat16`, or use a smaller or a remote model"
        )
    placed = "auto" if spread else device
    return load_pretrained(
        AutoModelForCausalLM, spec.hf, folder, dtype=dtype, device_map=placed, quantization_config=quantization
    )


def _bitsandbytes(spec: LocalSpec, device: str, dtype: torch.dtype) -> Any:
    """The quantisation that happens while loading. int8 on a CPU is our own, and happens after."""
    if spec.quantize is None or (spec.quantize == "int8" and device == "cpu"):
        return None
    from transformers.utils import is_bitsandbytes_available

    if not is_bitsandbytes_available():
        raise ModelError(f"quantize: {spec.quantize} on {device} needs bitsandbytes: pip install bitsandbytes")
    if spec.quantize == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
