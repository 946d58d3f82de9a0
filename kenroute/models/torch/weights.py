"""Loading a checkpoint: choosing precision and device, and refusing what would not fit or is not whole."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)

from kenroute.errors import ModelError
from kenroute.models.loading.hub import load_pretrained, weight_files
from kenroute.models.loading.memory import free_ram, require
from kenroute.models.torch.lens import first_of
from kenroute.models.torch.spec import LocalSpec

_HEADROOM = 1.1  # for the cache and the activations


def device_of(spec: LocalSpec) -> str:
    if spec.device != "auto":
        return spec.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def dtype_of(spec: LocalSpec) -> str:
    """float32 on a CPU, where bfloat16 is mostly emulated and several times slower."""
    if spec.dtype != "auto":
        return spec.dtype
    if device_of(spec).startswith("cuda") and torch.cuda.is_available():
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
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
    """Bytes."""
    if not device.startswith("cuda"):
        return free_ram()
    if not torch.cuda.is_available():
        raise ModelError(f"a model asks for {device}, but torch finds no GPU; set device: cpu")
    return torch.cuda.mem_get_info(None if device == "cuda" else device)[0]


def active_parameters(model: Any) -> int:
    """Those that a token of text goes through: no vision tower, and only its share of the experts."""
    config = model.config.get_text_config(decoder=True)
    experts = first_of(config, "num_local_experts", "num_experts", "n_routed_experts")
    share = getattr(config, "num_experts_per_tok", experts) / experts if experts else 1
    idle = 0.0
    for name, weight in model.named_parameters():
        if re.search(r"vision|visual|audio|multi_modal_projector", name):
            idle += weight.numel()
        elif ".experts." in name:
            idle += weight.numel() * (1 - share)
    return model.num_parameters() - round(idle)


def check_memory(spec: LocalSpec, parameters: float) -> None:
    free = free_memory(device_of(spec))
    if _spreads(spec):
        free = free_memory("cpu") + sum(free_memory(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    width = 1 if _quantizes_on_load(spec) else getattr(torch, dtype_of(spec)).itemsize
    needed = parameters * width * _HEADROOM
    advice = "set `dtype: bfloat16`, or" if width == 4 else "or"
    require(f"model '{spec.hf}'", needed, free, f"{advice} use a smaller or a remote model")


def load_weights(spec: LocalSpec, folder: Path) -> Any:
    check_memory(spec, count_parameters(spec.hf, folder))
    config = type(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    kind: Any = AutoModelForCausalLM
    if config not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if config not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ModelError(f"model '{spec.hf}' ({config.model_type}) is not a causal language model; use another")
        kind = AutoModelForImageTextToText  # such as Ministral 3, whose text model comes only with its vision tower
    dtype, placed = getattr(torch, dtype_of(spec)), "auto" if _spreads(spec) else device_of(spec)
    quantization = _bitsandbytes(spec, dtype) if _quantizes_on_load(spec) else None
    return load_pretrained(kind, spec.hf, folder, dtype=dtype, device_map=placed, quantization_config=quantization)


def _spreads(spec: LocalSpec) -> bool:
    """With `auto`, accelerate spreads a model over the GPUs and then the CPU."""
    return spec.device == "auto" and device_of(spec) == "cuda"


def _quantizes_on_load(spec: LocalSpec) -> bool:
    """int8 on a CPU is our own, and happens after."""
    return spec.quantize == "int4" or (spec.quantize == "int8" and device_of(spec) != "cpu")


def _bitsandbytes(spec: LocalSpec, dtype: torch.dtype) -> Any:
    from transformers.utils import is_bitsandbytes_available

    if not is_bitsandbytes_available():
        raise ModelError(f"quantize: {spec.quantize} on {device_of(spec)} needs bitsandbytes: pip install bitsandbytes")
    if spec.quantize == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
