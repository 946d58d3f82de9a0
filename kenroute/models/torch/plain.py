"""The plain runner: transformers' own attention and cache, one sequence at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenroute.models.engine.lens import Lens
from kenroute.models.engine.runner import Chunk, KVCache, Span
from kenroute.models.torch.lens import TorchLens, to_numpy

_ROWS_AT_ONCE = 128  # of full-vocabulary logits


def has_length_dependent_rope(config: Any) -> bool:
    rope = str(getattr(config, "rope_parameters", ""))
    return "longrope" in rope or "dynamic" in rope


class PlainCache:
    def __init__(self) -> None:
        self.length = 0
        self.arguments: dict[str, Any] = {}  # what transformers gave back, for the next call

    def grow(self, count: int) -> None:
        self.length += count

    def fork(self, length: int) -> "PlainCache":
        raise NotImplementedError("transformers' caches cannot all be cropped, so the plain runner reads each anew")


class PlainRunner:
    """Correct for any model that passes the lens check, whatever its cache holds."""

    can_branch = gives_attention = False

    def __init__(self, model: Any, lens: TorchLens, lane: str) -> None:
        self.model, self.device, self.lane = model, model.device, lane
        self.lens: Lens = lens
        self._norm, self._head = lens.final_norm, lens.head
        self.config = model.config.get_text_config(decoder=True)
        heads = getattr(self.config, "num_attention_heads", 1)
        width = getattr(self.config, "head_dim", None) or lens.hidden // heads
        shared_heads = getattr(self.config, "num_key_value_heads", None) or heads
        self.cache_bytes = 2 * lens.depth * shared_heads * width * model.dtype.itemsize
        # transformers picks these models' position encoding by the length of each call.
        self.reads_whole = has_length_dependent_rope(self.config)
        self.memory = 0  # known once the weights are packed

    def new_cache(self) -> KVCache:
        return PlainCache()

    def rest(self) -> None:
        pass

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> None:
        try:
            self._run(chunks)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def _run(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            assert isinstance(chunk.cache, PlainCache)
            output = self._forward([chunk], use_cache=True, **chunk.cache.arguments)
            chunk.cache.arguments = {name: output[name] for name in ("cache", "cache_params") if name in output}

    def _forward(self, chunks: Sequence[Chunk], **arguments: Any) -> Any:
        """Run the chunks as one row, and keep only the states and logits that they ask for."""
        depth = self.lens.depth
        rows: dict[tuple[int, ...], list[int]] = {}  # by set of layers, so that a batch is gathered at once
        homes: dict[tuple[int, ...], list[tuple[Chunk, int]]] = {}  # with the number of the span
        last, offset = [], 0
        for chunk in chunks:
            chunk.kept = [np.empty(0)] * len(chunk.spans)
            for number, span in enumerate(chunk.spans):
                if span.attention is None:
                    layers = (depth,) if span.logits else span.layers or tuple(range(depth + 2))
                    rows.setdefault(layers, []).extend(offset - chunk.start + p for p in range(span.start, span.stop))
                    homes.setdefault(layers, []).append((chunk, number))
            offset += len(chunk.tokens)
            if chunk.wants_logits:
                last.append(offset - 1)

        inner = sorted({layer for layers in rows for layer in layers if layer < depth})
        raw: list[Tensor] = []
        ids = torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=self.device)
        with self._norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
            output = self.model.base_model(input_ids=ids, output_hidden_states=inner or False, **arguments)
        final = output.last_hidden_state
        states = {layer: output.hidden_states[layer] for layer in inner}  # each [1, tokens, hidden]
        states |= {depth: final, depth + 1: raw[-1]}

        for layers, picked in rows.items():
            chosen = [states[layer].to(final.device) for layer in layers]
            if picked != list(range(offset)):  # a decoding step wants every row
                index = torch.tensor(picked, device=final.device)
                chosen = [state.index_select(1, index) for state in chosen]
            block = to_numpy(torch.stack(chosen, dim=2)[0])
            for chunk, number in homes[layers]:
                span = chunk.spans[number]
                own, block = block[: span.stop - span.start], block[span.stop - span.start :]
                chunk.kept[number] = self._kept(span, own)
        if last:
            logits = to_numpy(self._head(final[0, last]))
            for chunk, row in zip((c for c in chunks if c.wants_logits), logits, strict=True):
                chunk.logits = row
        return output

    def _kept(self, span: Span, states: np.ndarray) -> np.ndarray:
        if span.logits is None:
            return states.copy()  # a view would pin the whole batch
        parts = [
            span.logits(self.lens.logits(states[row : row + _ROWS_AT_ONCE, 0]), span.start + row)
            for row in range(0, len(states), _ROWS_AT_ONCE)
        ]
        return np.concatenate(parts)
