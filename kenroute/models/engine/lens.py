"""Reading hidden states through the model's own final norm and output head."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kenroute.errors import ModelError

_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm", "embedding_norm", "norm_f")
_ROWS_AT_ONCE = 128  # of full-vocabulary logits


def agrees(ours: Tensor, theirs: Tensor) -> bool:
    """Equal, but for the rounding of the model's precision."""
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 6e-2
    return ours.shape == theirs.shape and bool((ours.float() - theirs).norm() <= tolerance * theirs.float().norm())


class Lens:
    """States are numbered as transformers returns them: 0 is the embedding and `depth` is the last, already normed.
    `depth + 1` is the last block's output before that norm.
    """

    def __init__(self, name: str, model: Any, probe: Tensor) -> None:
        """Refuses the model unless this lens reproduces its logits on the ids `probe`."""
        self._model = model
        config = model.config.get_text_config(decoder=True)
        self.depth: int = config.num_hidden_layers
        refusal = (
            f"model '{name}' ({config.model_type}) is not supported: reading its hidden states through its final norm "
            "and head does not reproduce its logits. Use another model, or serve it behind a `url`"
        )
        norms = [getattr(model.get_decoder(), attribute, None) for attribute in _NORMS]
        if not any(norms) or model.get_output_embeddings() is None:
            raise ModelError(refusal)
        self.norm: nn.Module = next(filter(None, norms))
        # Kept apart, since a packed head no longer has rows to pick.
        self._plain_head = model.get_output_embeddings()
        raw: list[Tensor] = []
        with self.norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
            output = model(probe, output_hidden_states=True, use_cache=False)
        states: Sequence[Tensor] = output.hidden_states or ()
        shape = (*probe.shape, self._plain_head.weight.shape[1])
        if not raw or len(states) != self.depth + 1 or any(state.shape != shape for state in states):
            raise ModelError(refusal)
        bare = self._plain_head(self.norm(raw[-1])).float()
        self._finish = min(_finishes(config), key=lambda finish: float((finish(bare) - output.logits).norm()))
        expected = output.logits.to(states[-1].dtype)
        if not agrees(self._finish(bare), expected) or not agrees(self.logits(states[-1]), expected):
            raise ModelError(refusal)

    def normed(self, states: Tensor) -> Tensor:
        """[..., depth + 1, hidden] as transformers returns them -> all of them normed once."""
        return torch.cat([self.norm(states[..., :-1, :]), states[..., -1:, :]], dim=-2)

    def logits(self, states: Tensor) -> Tensor:
        """[..., hidden] -> [..., vocabulary] in float32."""
        return self._finish(self._model.get_output_embeddings()(states).float())

    def logits_of(self, states: Tensor, tokens: Sequence[int]) -> Tensor:
        """[..., hidden] -> [..., len(tokens)], from those rows of the head alone."""
        head, rows = self._plain_head, list(tokens)
        if head.weight.is_meta:  # offloaded by accelerate
            return self.logits(states)[..., rows]
        bias = None if head.bias is None else head.bias[rows].float()
        return self._finish(
            nn.functional.linear(states.to(head.weight.device).float(), head.weight[rows].float(), bias)
        )

    def score(self, states: Tensor, tokens: Sequence[int], top_k: int = 0) -> tuple[Tensor, Tensor]:
        """The log-probability [n] of each token after its state, and the largest raw logits [n, top_k]."""
        logprobs, tops = [], []
        for part, targets in zip(states.split(_ROWS_AT_ONCE), torch.tensor(tokens).split(_ROWS_AT_ONCE), strict=True):
            logits = self.logits(part)
            logprobs.append(logits.gather(1, targets.to(logits.device)[:, None])[:, 0] - logits.logsumexp(1))
            tops.append(logits.topk(top_k).values)
        return torch.cat(logprobs), torch.cat(tops)


def _finishes(config: Any) -> list[Callable[[Tensor], Tensor]]:
    """What may follow the head, by the config. The load check finds which of them the model really does."""
    found: list[Callable[[Tensor], Tensor]] = []
    if cap := getattr(config, "final_logit_softcapping", None):
        found.append(lambda z: torch.tanh(z / cap) * cap)
    if divisor := getattr(config, "logits_scaling", None):
        found.append(lambda z: z / divisor)
    if factor := getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None):
        found.append(lambda z: z * factor)
    return [*found, lambda z: z]
