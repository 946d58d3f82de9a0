"""A quicker pass through a DeBERTa classifier, on its own weights.

transformers projects all 512 relative positions in every layer of every call, and copies and gathers them for every
row, which is most of the time that a short pair takes. Here they are projected once and read through a view. The last
layer computes only the first token, which is all that the classifier reads.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kenroute.models.torch.lens import is_close


class QuickDeberta:
    def __init__(self, model: Any, window: int, dtype: torch.dtype) -> None:
        encoder = model.deberta.encoder
        self._model, self._dtype, self._heads = model, dtype, model.config.num_attention_heads
        self._scale = (3 * model.config.hidden_size / self._heads) ** -0.5  # 3: content, and two positional terms
        table = encoder.get_rel_embedding()
        buckets = encoder.get_rel_pos(table.new_empty(1, window, 0))[0]  # [query, key]
        # The table's row for each distance from key to query, from 1 - window to window - 1.
        self._rows = (torch.cat([buckets[0, 1:].flip(0), buckets[:, 0]]) + len(table) // 2).clamp(0, len(table) - 1)
        self._positions = [
            tuple(
                part.view(len(table), self._heads, -1).permute(1, 2, 0).to(dtype).contiguous()  # [heads, width, rows]
                for part in (own.key_proj(table), own.query_proj(table) * self._scale)
            )
            for own in (layer.attention.self for layer in encoder.layer)
        ]
        self._layers = encoder.layer if dtype == table.dtype else deepcopy(encoder.layer).to(dtype)

    def __call__(self, input_ids: Tensor, attention_mask: Tensor, **types: Tensor) -> Tensor:
        """[rows, classes] of logits."""
        states = self._model.deberta.embeddings(input_ids, mask=attention_mask, **types).to(self._dtype)
        length, centre = input_ids.shape[1], len(self._rows) // 2
        rows = self._rows[centre - length + 1 : centre + length]
        padding = torch.where(attention_mask.bool(), 0, -torch.inf).to(self._dtype)[None, :, None]
        for layer, (keys, queries) in zip(self._layers, self._positions, strict=True):
            asking = states[:, :1] if layer is self._layers[-1] else states
            positions = keys.index_select(2, rows.flip(0)), queries.index_select(2, rows)
            attended = layer.attention.output(
                self._attend(layer.attention.self, asking, states, positions, padding), asking
            )
            states = layer.output(layer.intermediate(attended), attended)
        return self._model.classifier(self._model.pooler(states.float()))

    def _attend(
        self, own: Any, asking: Tensor, states: Tensor, positions: tuple[Tensor, ...], padding: Tensor
    ) -> Tensor:
        def by_head(x: Tensor) -> Tensor:
            return x.unflatten(2, (self._heads, -1)).permute(2, 0, 1, 3)  # [heads, rows, tokens, width]

        query = by_head(own.query_proj(asking) * self._scale)
        key, value = by_head(own.key_proj(states)), by_head(own.value_proj(states))
        bias = _by_position(query, positions[0]) + _by_position(key, positions[1]).mT[:, :, : asking.shape[1]]
        found = scaled_dot_product_attention(query, key, value, bias.add_(padding), scale=1.0)
        return found.permute(1, 2, 0, 3).flatten(2)


def _by_position(vectors: Tensor, by_distance: Tensor) -> Tensor:
    """[heads, rows, i, j]: token i's vector times that of its distance to token j."""
    heads, rows, count, _ = vectors.shape
    distances = by_distance.shape[2]
    scores = (vectors.flatten(1, 2) @ by_distance).view(heads, rows, count, distances)
    # Each token starts one distance further back than the one before it.
    length = (distances + 1) // 2
    return scores.as_strided((heads, rows, count, length), (*scores.stride()[:2], distances - 1, 1), length - 1)


def quick_deberta(model: Any, window: int, probe: Tensor, dtype: torch.dtype = torch.float32) -> QuickDeberta | None:
    """None for another kind of model, or unless the logits on the ids `probe` are those of transformers."""
    config = model.config
    fits = config.model_type == "deberta-v2" and config.relative_attention and getattr(config, "share_att_key", False)
    if not fits or set(config.pos_att_type or ()) != {"c2p", "p2c"} or model.deberta.encoder.conv is not None:
        return None
    try:
        with torch.no_grad():
            quick = QuickDeberta(model, window, dtype)
            return quick if is_close(quick(probe, torch.ones_like(probe)), model(probe).logits.to(dtype)) else None
    except (AttributeError, LookupError, TypeError, RuntimeError):  # a release of transformers with other layers
        return None
