"""float32 layers in oneDNN's own layout. torch's default lays the weights out anew in each call."""

from contextlib import suppress

import torch
from torch import Tensor, nn

# oneDNN keeps a kernel of about half a megabyte for each shape, so there are few. Longer inputs gain little.
_STEP, _MOST_ROWS = 8, 64


class PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.plain = plain  # so that the model still counts its parameters
        self._packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach())

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        count = len(rows)
        if count > _MOST_ROWS:
            return self.plain(x)
        rows = nn.functional.pad(rows, (0, 0, 0, -count % _STEP))
        found = torch.ops.mkldnn._linear_pointwise(rows, self._packed, self.plain.bias, "none", [], "")
        return found[:count].view(*x.shape[:-1], -1)


@torch.no_grad()
def pack_layers(model: nn.Module) -> None:
    """In place, on x86. The operators are torch's private ones, so a layer is swapped only if it gives the same."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    for path, layer in list(model.named_modules()):
        if type(layer) is nn.Linear:
            trial = torch.linspace(-1, 1, 2 * layer.in_features).view(1, 2, -1)
            with suppress(AttributeError, RuntimeError):
                packed = PackedLinear(layer)
                if torch.allclose(packed(trial), layer(trial), atol=1e-4):
                    model.set_submodule(path, packed)
