"""Faster linear layers for a CPU. Decoding is bound by memory, so all of them keep the weights small."""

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
_WIDEST_MLP = 8  # times the model's width; a wider layer is the head


class HalfStoredLinear(nn.Module):
    """float32 arithmetic on weights stored as float16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


class Bfloat16Linear(nn.Module):
    """bfloat16 weights as they were loaded, steered around torch's two slow cases."""

    def __init__(self, linear: nn.Linear, *, native: bool) -> None:
        super().__init__()
        self.weight, self.bias, self._native = linear.weight, linear.bias, native
        self._widens = 2 <= linear.out_features / linear.in_features <= _WIDEST_MLP

    def forward(self, x: Tensor) -> Tensor:
        rows = x.numel() // x.shape[-1]
        if self._native:
            y = self._by_columns(x.reshape(rows, -1)).view(*x.shape[:-1], -1)
            return y if self.bias is None else y + self.bias
        if rows <= 4:
            return nn.functional.linear(x, self.weight, self.bias)
        # With no bfloat16 instructions, it pays to widen the weights, a block that stays in the cache at a time.
        wide = x.float()
        y = torch.cat([nn.functional.linear(wide, block.float()) for block in self.weight.split(256)], dim=-1)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _by_columns(self, x: Tensor) -> Tensor:
        """oneDNN rearranges its right operand on every call, so the weights go on the left."""
        # It takes longer for one column than for two, and compiles a kernel for each new width.
        rows = len(x)
        spare = -rows % 16 if rows > 2 else 2 - rows
        columns = nn.functional.pad(x.T, (0, spare)) if x.stride(0) == 1 else nn.functional.pad(x, (0, 0, 0, spare)).T
        y = (self.weight @ columns).T[:rows]
        # Transposing costs half as much as the product. An MLP's wide middle can stay in columns for its next layer.
        return y if self._widens and rows > 2 else y.contiguous()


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


def has_kernels(model: nn.Module, *, int8: bool = False) -> bool:
    # torch means to retire these operators.
    operators = ["linear_prepack_fp16", "linear_dynamic_fp16"]
    if int8:
        operators += ["linear_prepack", "linear_with_input_q_dq_qweight_dq_output_fp32"]
    present = all(hasattr(torch.ops.quantized, name) for name in operators)
    if int8 and not hasattr(torch, "quantize_per_channel"):
        return False
    return present and _is_on_cpu(model, torch.float32) and torch.backends.quantized.engine in ("x86", "fbgemm")


def _is_on_cpu(model: nn.Module, dtype: torch.dtype) -> bool:
    return all(weight.device.type == "cpu" and weight.dtype == dtype for weight in model.parameters())


def _linears(model: nn.Module) -> list[tuple[nn.Module, str]]:
    return [(parent, name) for parent in model.modules() for name, m in parent.named_children() if type(m) is nn.Linear]


def steer_bfloat16(model: nn.Module) -> None:
    if _is_on_cpu(model, torch.bfloat16):
        native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        for place in _linears(model):
            setattr(*place, Bfloat16Linear(getattr(*place), native=native))


def replace_linears(model: nn.Module, head: nn.Module, *, int8: bool) -> None:
    """Swap each linear layer in place. The head is never quantised, since verification reads its raw logits."""
    if not has_kernels(model, int8=int8):
        if int8:
            raise ModelError(
                "quantize: int8 on a CPU needs an x86 processor, dtype float32 and a torch that still has its "
                "quantized operators; remove `quantize`"
            )
        return

    def replace(place: tuple[nn.Module, str]) -> None:
        linear = getattr(*place)
        if int8 and linear is not head:
            setattr(*place, Int8Linear(linear))
        elif _survives_half(linear.weight):
            setattr(*place, HalfStoredLinear(linear))

    places = _linears(model)
    if int8 and len(places) < 2:
        raise ModelError("quantize: int8 finds no linear layers in this model; remove `quantize`")
    with warnings.catch_warnings(), ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # the only way in to FBGEMM's int8 kernel
        list(pool.map(replace, places))
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc would keep the replaced weights' pages


def _survives_half(weight: Tensor) -> bool:
    return all(float((part.half().float() - part).abs_().max()) <= _LOSSLESS for part in weight.split(256))
