"""Faster linear layers for a CPU. Decoding is bound by memory, so both store the weights smaller."""

import ctypes
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from kenroute.errors import ModelError

# Half of float16's smallest step: a bfloat16 or float16 checkpoint survives the round trip within this.
_LOSSLESS = 2.0**-25
_ROTATION = 64


class HalfStoredLinear(nn.Module):
    """float32 arithmetic on weights stored as float16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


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


def has_kernels(model: nn.Module) -> bool:
    in_reach = all(p.device.type == "cpu" and p.dtype == torch.float32 for p in model.parameters())
    present = hasattr(torch.ops.quantized, "linear_dynamic_fp16")  # torch means to retire these operators
    return in_reach and present and torch.backends.quantized.engine in ("x86", "fbgemm")


def replace_linears(model: nn.Module, head: nn.Module, *, int8: bool) -> None:
    """Swap each linear layer in place. The head is never quantised, since verification reads its raw logits."""
    if not has_kernels(model):
        if int8:
            raise ModelError("quantize: int8 on a CPU needs an x86 processor and dtype float32; remove `quantize`")
        return

    def replace(place: tuple[nn.Module, str]) -> None:
        linear = getattr(*place)
        if int8 and linear is not head:
            setattr(*place, Int8Linear(linear))
        elif _survives_half(linear.weight):
            setattr(*place, HalfStoredLinear(linear))

    places = [
        (parent, name) for parent in model.modules() for name, m in parent.named_children() if type(m) is nn.Linear
    ]
    if int8 and len(places) < 2:
        raise ModelError("quantize: int8 finds no linear layers in this model; remove `quantize`")
    with warnings.catch_warnings(), ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # the only way in to FBGEMM's int8 kernel
        list(pool.map(replace, places))
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc would keep the replaced weights' pages


def _survives_half(weight: Tensor) -> bool:
    return all(float((part.half().float() - part).abs_().max()) <= _LOSSLESS for part in weight.split(256))
