"""float32 layers on x86 whose weights are stored as float16, where that loses nothing. Decoding is bound by memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

# Half of float16's smallest step: a bfloat16 or float16 checkpoint survives the round trip within this.
_LOSSLESS = 2.0**-25


class HalfStoredLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


def has_kernel() -> bool:
    # torch means to retire this operator.
    return hasattr(torch.ops.quantized, "linear_dynamic_fp16") and torch.backends.quantized.engine in ("x86", "fbgemm")


def store_halves(model: nn.Module) -> None:
    """Swap each linear layer in place."""
    if {(w.device.type, w.dtype) for w in model.parameters()} != {("cpu", torch.float32)} or not has_kernel():
        return

    def replace(path: str) -> None:
        linear: Any = model.get_submodule(path)
        if _survives_half(linear.weight):
            model.set_submodule(path, HalfStoredLinear(linear))

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        list(pool.map(replace, [path for path, layer in model.named_modules() if type(layer) is nn.Linear]))


def store_half_table(table: nn.Module) -> None:
    """The table of embeddings is half of a small encoder."""
    if isinstance(table, nn.Embedding) and _survives_half(table.weight):
        use_narrow_rows(table, table.weight.data.half())


def use_narrow_rows(table: nn.Embedding, rows: Tensor) -> None:
    """Give the table these narrow rows, which it widens to float32 as they are looked up."""
    del table.weight  # as a parameter, it would decide the model's dtype
    table.weight = rows
    table.register_forward_hook(lambda _, __, found: found.float())


def _survives_half(weight: Tensor) -> bool:
    return all(float((part.half().float() - part).abs_().max()) <= _LOSSLESS for part in weight.split(256))
