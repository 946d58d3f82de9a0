"""Loading a checkpoint: choosing precision and device, and refusing what would not fit or is not whole."""

import logging
import math
import re
from functools import cache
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
from kenroute.models.torch.quantising import int8_bytes, load_int8, skeleton
from kenroute.models.torch.spec import LocalSpec

log = logging.getLogger("kenroute")
_HEADROOM = 1.1  # for the cache and the activations
_SMALLER = "use a smaller or a remote model"


def device_of(spec: LocalSpec) -> str:
    if spec.device != "auto":
        return spec.device
    return "cuda" if _has_gpu() else "cpu"


@cache
def _has_gpu() -> bool:
    """torch also reports a card that is too old for its kernels, so one is tried."""
    if not torch.cuda.is_available():
        return False
    try:
        return torch.ones(2, device="cuda").sum().item() == 2
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        log.warning("this torch cannot use the GPU (%s), so models run on the CPU; install a build for it", cause)
        return False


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
    if _may_spread(spec):
        free = free_memory("cpu") + sum(free_memory(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    fix = "set `quantize: int8`, or" if _width(spec) == 4 else "or"
    require(f"model '{spec.hf}'", parameters * _width(spec) * _HEADROOM, free, f"{fix} {_SMALLER}")


def load_weights(spec: LocalSpec, folder: Path) -> tuple[Any, int]:
    """The model, and its active parameters."""
    parameters = count_parameters(spec.hf, folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind: Any = AutoModelForCausalLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise ModelError(f"model '{spec.hf}' ({config.model_type}) is not a causal language model; use another")
        kind = AutoModelForImageTextToText  # such as Ministral 3, whose text model comes only with its vision tower
    if is_cpu_int8(spec):
        model = skeleton(kind, config)
        require(f"model '{spec.hf}'", int8_bytes(model) * _HEADROOM, free_ram(), f"or {_SMALLER}")
        parameters = active_parameters(model)
        return load_int8(model, spec.hf, folder), parameters
    check_memory(spec, parameters)
    dtype, placed = getattr(torch, dtype_of(spec)), device_of(spec)
    if _may_spread(spec) and parameters * _width(spec) * _HEADROOM > free_memory(placed):
        placed = "auto"  # accelerate spreads it over the GPUs and then the CPU
    quantization = _bitsandbytes(spec, dtype) if spec.quantize in ("int8", "int4") else None
    model = load_pretrained(kind, spec.hf, folder, dtype=dtype, device_map=placed, quantization_config=quantization)
    return model, active_parameters(model)


def _may_spread(spec: LocalSpec) -> bool:
    return spec.device == "auto" and device_of(spec) == "cuda"


def is_cpu_int8(spec: LocalSpec) -> bool:
    return spec.quantize in ("auto", "int8") and device_of(spec) == "cpu"


def _width(spec: LocalSpec) -> int:
    """Bytes a weight."""
    is_quantised = is_cpu_int8(spec) or spec.quantize in ("int8", "int4")
    return 1 if is_quantised else getattr(torch, dtype_of(spec)).itemsize


def _bitsandbytes(spec: LocalSpec, dtype: torch.dtype) -> Any:
    from transformers.utils import is_bitsandbytes_available

    if not is_bitsandbytes_available():
        raise ModelError(f"quantize: {spec.quantize} on {device_of(spec)} needs bitsandbytes: pip install bitsandbytes")
    if spec.quantize == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
