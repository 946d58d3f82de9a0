"""Linear layers with int8 weights, on whichever of torch's kernels suits this processor.

A few huge coordinates of an input would take its whole 8-bit range. So inputs and weights are both turned by a block
Hadamard matrix, which spreads those and leaves the product unchanged. Each weight row and each token has its own scale,
so no token depends on its batch.
"""

import ctypes
import math
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from weakref import WeakValueDictionary

import numpy as np
import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from kenroute.models.engine.scheduler import MAX_FREE_ROWS

Product = Callable[[Tensor], Tensor]  # [tokens, inputs], turned -> [tokens, outputs]
_BLOCK = 64
_CLEARLY = 3  # times slower. Where oneDNN has no kernel for a processor, it runs a plain loop that is far past this
_FEW_TOKENS = 16  # past this, widening the weights costs less than it saves
_ROWS_AT_ONCE = 512  # of the weights, which then stay in the processor's cache


@cache
def _rotation(width: int) -> Tensor:
    size = math.gcd(width, _BLOCK)
    return torch.from_numpy(hadamard(size, np.float32) / np.float32(size**0.5))


def _turned(x: Tensor) -> Tensor:
    """[..., width] -> [rows, width]"""
    rotation = _rotation(x.shape[-1])
    return x.reshape(-1, len(rotation)).mm(rotation).view(-1, x.shape[-1])


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] -> the same in int8, turned, and each row's scale."""
    rows, scales = [], []
    for block in weight.split(_ROWS_AT_ONCE):
        block = _turned(block.float())
        scales.append(block.abs().amax(1).clamp_min(1e-12) / 127)
        rows.append(block.div_(scales[-1][:, None]).round_().to(torch.int8))
    return torch.cat(rows), torch.cat(scales)


class Kernel:
    """Every build of torch has this one. It is vectorised for Arm, and reads prompts with the system's BLAS."""

    free_rows = 1  # as in `Runner`

    def stored(self, weight: Tensor) -> Tensor:
        """What `product` needs of int8 weights [outputs, inputs], to keep in a file."""
        return weight

    def product(self, stored: Tensor, scales: Tensor, inputs: int) -> Product:
        def product(x: Tensor) -> Tensor:
            if len(x) <= _FEW_TOKENS:
                return torch._weight_int8pack_mm(x, stored, scales)
            return torch.cat([x @ block.float().T for block in stored.split(_ROWS_AT_ONCE)], dim=1).mul_(scales)

        return product

    def layout(self) -> str:
        """Kernels that give the same here can read each other's files."""
        weight = (torch.arange(192 * 320) % 251 - 125).to(torch.int8).view(192, 320)
        return f"{torch.__version__} {zlib.crc32(self.stored(weight).numpy().data)}"


class IntegerKernel(Kernel):
    """oneDNN's. It rounds the inputs to `levels` steps each way, and multiplies integers."""

    free_rows = MAX_FREE_ROWS

    def __init__(self, levels: int) -> None:
        self._levels = levels
        self._by_shape: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    def stored(self, weight: Tensor) -> Tensor:
        packed = torch.ops.onednn.qlinear_prepack(weight, None)
        return _bytes_of(packed).clone()

    def product(self, stored: Tensor, scales: Tensor, inputs: int) -> Product:
        # Packing takes ten times as long as copying. So it is done once for each shape, to get a tensor to copy into.
        shape, levels = (len(scales), inputs), self._levels
        if (alike := self._by_shape.get(shape)) is not None:
            packed = alike.clone()
        else:
            packed = self._by_shape[shape] = torch.ops.onednn.qlinear_prepack(
                torch.empty(shape, dtype=torch.int8), None
            )
        _bytes_of(packed).copy_(stored)
        multiply, zeros = torch.ops.onednn.qlinear_pointwise.default, torch.zeros(len(scales), dtype=torch.long)

        def product(x: Tensor) -> Tensor:
            # In numpy, whose calls cost a fraction of torch's: a step of decoding makes a thousand of these.
            values = x.numpy()
            step = np.abs(values).max(1, keepdims=True, initial=1e-12) / levels
            values /= step
            values += levels + 1.5  # so that cutting off the fraction rounds
            rounded = torch.from_numpy(values.astype(np.uint8))
            y = multiply(rounded, 1.0, levels + 1, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
            return y.mul_(torch.from_numpy(step))

        return product


def _bytes_of(packed: Tensor) -> Tensor:
    """A view, which does not keep `packed` alive."""
    memory = ctypes.c_uint8 * torch.ops.mkldnn._nbytes(packed)
    return torch.frombuffer(memory.from_address(torch.ops.mkldnn.data_ptr(packed)), dtype=torch.uint8)


@cache
def best_kernel() -> Kernel:
    """By trial, since a processor's name says little of what a build of torch has for it."""
    # Without VNNI, x86 adds pairs of products in 16 bits. Inputs of 8 bits overflow there, and 7 bits do not.
    for kernel in (IntegerKernel(127), IntegerKernel(63)):
        with suppress(AttributeError, RuntimeError):  # a build without oneDNN, such as Apple's
            if _seconds(kernel) < _CLEARLY * _seconds(Kernel()):
                return kernel
    return Kernel()


def _seconds(kernel: Kernel) -> float:
    """For a step of decoding and a short prompt. Infinite if the largest values give a wrong product."""
    outputs, inputs, times = 256, 1024, []
    stored = kernel.stored(torch.full((outputs, inputs), 127, dtype=torch.int8))
    products = [kernel.product(stored, torch.ones(outputs), inputs) for _ in range(2)]
    for _ in range(8):
        start = time.perf_counter()
        found = [product(torch.ones(tokens, inputs)) for product, tokens in zip(products, (1, 32), strict=True)]
        times.append(time.perf_counter() - start)
    return min(times) if torch.allclose(torch.cat(found), torch.tensor(127.0 * inputs), 1e-3) else math.inf


class Joined:
    """Layers that read the same input, such as a block's queries, keys and values, as one product."""

    def __init__(self, product: Product, sizes: Sequence[int]) -> None:
        self._product, self._sizes = product, list(sizes)
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # by layer, until it has taken its own

    def output(self, layer: int, x: Tensor) -> Tensor:
        if x is not self._input or layer not in self._outputs:
            y = self._product(_turned(x)).view(*x.shape[:-1], -1)
            if len(self._sizes) == 1:
                return y
            self._input, self._outputs = x, dict(enumerate(y.split_with_sizes(self._sizes, -1)))
        y = self._outputs.pop(layer)
        if not self._outputs:
            self._input = None
        return y


class Int8Linear(nn.Module):
    """`weight` has no values, unless it is the head, whose rows the lens reads."""

    def __init__(self, joined: Joined, layer: int, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._output, self.weight, self.bias = partial(joined.output, layer), weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return self._output(x) if self.bias is None else self._output(x) + self.bias
