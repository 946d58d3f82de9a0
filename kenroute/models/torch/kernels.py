"""Faster linear layers for a CPU. Decoding is bound by memory, so all of them keep the weights small."""

import ctypes
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from kenroute.errors import ModelError

# Half of float16's smallest step: a bfloat16 or float16 checkpoint survives the round trip within this.
_LOSSLESS = 2.0**-25
_ROTATION = 64
_FEW_ROWS = 16  # widening a layer's weights takes as long as this many rows of emulated bfloat16


class HalfStoredLinear(nn.Module):
    """float32 arithmetic on weights stored as float16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


class WideningLinear(nn.Module):
    """For a processor with no bfloat16 instructions, which reads a prompt faster in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() <= _FEW_ROWS:
            return nn.functional.linear(x, self.weight, self.bias)
        wide = x.float()
        # A block that stays in the cache at a time.
        y = torch.cat([wide @ block.float().T for block in self.weight.split(256)], dim=-1)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


class Int8Linear(nn.Module):
    """int8 weights, scaled per output; 7-bit inputs, scaled per token so that no row depends on its batch.

    A few huge coordinates would take the whole input range, so inputs and weights are both turned by a block
    Hadamard matrix, which spreads them and leaves the product unchanged.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.rotation = torch.ones(1, 1)
        while len(self.rotation) < _ROTATION and linear.in_features % (2 * len(self.rotation)) == 0:
            self.rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, self.rotation)
        weight = self._rotate(linear.weight)
        scales = weight.abs().amax(1).clamp_min(1e-12).double() / 127
        stored = torch.quantize_per_channel(weight, scales, torch.zeros(len(weight), dtype=torch.long), 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(stored, None)
        self.bias = linear.bias

    def _rotate(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self.rotation)) @ self.rotation).view(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        x = self._rotate(x)
        scale = x.abs().amax(-1, keepdim=True).clamp_min_(1e-12)
        # 7 bits, because AVX2 adds pairs of products in 16 bits, which 8 would overflow.
        y = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(x.div_(scale), 1 / 63, 64, self.packed)
        return y.mul_(scale) if self.bias is None else y.mul_(scale).add_(self.bias)


def has_kernels(*, int8: bool = False) -> bool:
    # torch means to retire these operators.
    operators = ["linear_prepack_fp16", "linear_dynamic_fp16"]
    if int8:
        operators += ["linear_prepack", "linear_with_input_q_dq_qweight_dq_output_fp32"]
        if not hasattr(torch, "quantize_per_channel"):
            return False
    present = all(hasattr(torch.ops.quantized, name) for name in operators)
    return present and torch.backends.quantized.engine in ("x86", "fbgemm")


def replace_linears(model: nn.Module, head: nn.Module, *, int8: bool = False, pack: bool = True) -> None:
    """Swap each linear layer in place. The head is never quantised, since verification reads its raw logits."""
    kinds = {(weight.device.type, weight.dtype) for weight in model.parameters()}
    can_pack = kinds == {("cpu", torch.float32)} and has_kernels(int8=int8)
    is_native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    emulates = kinds == {("cpu", torch.bfloat16)} and not is_native
    paths = [path for path, layer in model.named_modules() if type(layer) is nn.Linear]
    if int8 and not can_pack:
        raise ModelError(
            "quantize: int8 on a CPU needs an x86 processor, dtype float32 and a torch that still has its "
            "quantized operators; remove `quantize`"
        )
    if int8 and len(paths) < 2:
        raise ModelError("quantize: int8 finds no linear layers in this model; remove `quantize`")

    def replace(path: str) -> None:
        linear: Any = model.get_submodule(path)
        if emulates:
            model.set_submodule(path, WideningLinear(linear))
        elif int8 and linear is not head:
            model.set_submodule(path, Int8Linear(linear))
        elif can_pack and (pack or int8) and _survives_half(linear.weight):
            model.set_submodule(path, HalfStoredLinear(linear))

    with warnings.catch_warnings(), ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # the only way in to FBGEMM's int8 kernel
        list(pool.map(replace, paths))
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc would keep the replaced weights' pages


def _survives_half(weight: Tensor) -> bool:
    return all(float((part.half().float() - part).abs_().max()) <= _LOSSLESS for part in weight.split(256))
