"""DeBERTa projects all 512 relative positions in every layer and copies them for every row, which is most of the
time that a short pair takes. A row of n tokens can meet only 2n of them.
"""

from typing import Any

import torch
from torch import Tensor

from kenroute.models.runtime.lens import is_close


def _narrow(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    table = named["rel_embeddings"]
    centre = len(table) // 2
    span = module.pos_ebd_size = min(centre, arguments[0].shape[1])
    return arguments, named | {"rel_embeddings": table[centre - span : centre + span]}


@torch.no_grad()
def narrow_positions(model: Any, probe: Tensor) -> bool:
    """Make a DeBERTa model skip the unused positions, if its logits on the ids `probe` stay the same."""
    spans = {module: module.pos_ebd_size for module in model.modules() if hasattr(module, "pos_ebd_size")}
    if not spans:
        return False
    expected = model(probe).logits
    hooks = [module.register_forward_pre_hook(_narrow, with_kwargs=True) for module in spans]
    try:
        if is_close(model(probe).logits, expected):
            return True
    except (LookupError, TypeError, RuntimeError):  # a release of transformers that calls its layers another way
        pass
    for hook, (module, span) in zip(hooks, spans.items(), strict=True):
        hook.remove()
        module.pos_ebd_size = span
    return False
