"""The lens of a transformers model, found and checked when it loads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kenroute.errors import ModelError
from kenroute.models.engine.runner import Lens, fitted_finish

_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "embedding_norm", "norm_f")
_SCALES = ("logits_scaling", "logit_scale", "lm_head_multiplier")


def first_of(owner: object, *names: str) -> Any:
    """Families of models name one thing in many ways. None if it has none of these."""
    return next(filter(None, (getattr(owner, name, None) for name in names)), None)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def is_close(ours: Tensor, theirs: Tensor, *, is_quantised: bool = False) -> bool:
    """Equal, but for the rounding of the model's precision."""
    tolerance = 1e-3 if theirs.dtype == torch.float32 and not is_quantised else 6e-2
    return ours.shape == theirs.shape and bool((ours.float() - theirs).norm() <= tolerance * theirs.float().norm())


class TorchLens(Lens):
    def __init__(self, name: str, model: Any, check_ids: Sequence[int]) -> None:
        """Refuses the model unless this lens reproduces its logits on `check_ids`."""
        self._model = model
        self.config = config = model.config.get_text_config(decoder=True)
        self.depth = config.num_hidden_layers
        refusal = (
            f"model '{name}' ({config.model_type}) is not supported: reading its hidden states through its final norm "
            "and head does not reproduce its logits. Use another model, or serve it behind a `url`"
        )
        self.final_norm: nn.Module = first_of(model.get_decoder(), *_NORMS)
        # Kept apart, since a packed head no longer has rows to pick.
        self._plain_head = model.get_output_embeddings()
        if not (self.final_norm and self._plain_head):
            raise ModelError(refusal)
        self.vocabulary, self.hidden = self._plain_head.weight.shape
        raw: list[Tensor] = []
        with self.final_norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
            output = model(torch.tensor([check_ids], device=model.device), output_hidden_states=True, use_cache=False)
        states: Sequence[Tensor] = output.hidden_states or ()
        shape = (1, len(check_ids), self.hidden)
        if not raw or len(states) != self.depth + 1 or any(state.shape != shape for state in states):
            raise ModelError(refusal)
        bare = self._plain_head(self.final_norm(raw[-1])).float().cpu()  # a model may lie on several cards
        cap, expected = first_of(config, "final_logit_softcapping"), output.logits.to("cpu", states[-1].dtype)
        self._finish = fitted_finish(bare, expected, cap, first_of(config, *_SCALES), torch.tanh)
        self.checked_logits = expected[0, -1]  # after `check_ids`, as transformers gives them
        if not is_close(self._finish(bare), expected) or not is_close(self.head(states[-1]).cpu(), expected):
            raise ModelError(refusal)

    def head(self, states: Tensor) -> Tensor:
        return self._finish(self._model.get_output_embeddings()(states).float())

    def norm(self, states: np.ndarray) -> np.ndarray:
        return to_numpy(self.final_norm(self._tensor(states)))

    def logits(self, states: np.ndarray) -> np.ndarray:
        return to_numpy(self.head(self._tensor(states)))

    def logits_of(self, states: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """From those rows of the head alone."""
        head, rows = self._plain_head, list(tokens)
        if head.weight.is_meta:  # offloaded by accelerate
            return self.logits(states)[..., rows]
        bias = None if head.bias is None else head.bias[rows].float()
        inputs = torch.from_numpy(states).to(head.weight.device)
        return to_numpy(self._finish(nn.functional.linear(inputs, head.weight[rows].float(), bias)))

    def _tensor(self, states: np.ndarray) -> Tensor:
        return torch.from_numpy(states).to(self._model.device, self._model.dtype)
