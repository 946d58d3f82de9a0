"""The plain runner: transformers' own attention and cache, one sequence at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kenroute.models.engine.runner import Chunk, KVCache, Runner, Span
from kenroute.models.torch.lens import TorchLens, first_of, to_numpy

_ROWS_AT_ONCE = 128  # of full-vocabulary logits


class PlainCache(KVCache):
    """transformers' caches cannot all be cropped, so it has no forks."""

    arguments: dict[str, Any] = {}  # what transformers gave back, for the next call


class PlainRunner(Runner):
    """Correct for any model that passes the lens check, whatever its cache holds."""

    lens: TorchLens

    def __init__(self, model: Any, lens: TorchLens, lane: str) -> None:
        self.model, self.lens, self.lane, self.device = model, lens, lane, model.device
        heads = first_of(lens.config, "num_attention_heads") or 1
        width = first_of(lens.config, "head_dim") or lens.hidden // heads
        shared_heads = first_of(lens.config, "num_key_value_heads") or heads
        self.cache_bytes = 2 * lens.depth * shared_heads * width * model.dtype.itemsize
        # transformers picks these models' position encoding by the length of each call.
        rope = str(first_of(lens.config, "rope_parameters"))
        self.reads_whole = "longrope" in rope or "dynamic" in rope

    def new_cache(self) -> KVCache:
        return PlainCache()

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
        # By set of layers, so that a batch is gathered at once: each span, with what turns its positions into rows.
        wanted: dict[tuple[int, ...], list[tuple[Span, int]]] = {}
        last, offset = [], 0
        for chunk in chunks:
            for span in chunk.spans:
                if span.reads != "attention":
                    layers = (depth,) if span.reads == "logits" else span.layers or tuple(range(depth + 2))
                    wanted.setdefault(layers, []).append((span, offset - chunk.start))
            offset += len(chunk.tokens)
            if chunk.wants_logits:
                last.append(offset - 1)

        inner = sorted({layer for layers in wanted for layer in layers if layer < depth})
        raw: list[Tensor] = []
        ids = torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=self.device)
        with self.lens.final_norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
            output = self.model.base_model(input_ids=ids, output_hidden_states=inner or False, **arguments)
        final = output.last_hidden_state
        states = {layer: output.hidden_states[layer] for layer in inner}  # each [1, tokens, hidden]
        states |= {depth: final, depth + 1: raw[-1]}

        for layers, spans in wanted.items():
            picked = [shift + position for span, shift in spans for position in range(span.start, span.stop)]
            chosen = [states[layer].to(final.device) for layer in layers]
            if picked != list(range(offset)):  # a decoding step wants every row
                index = torch.tensor(picked, device=final.device)
                chosen = [state.index_select(1, index) for state in chosen]
            block = to_numpy(torch.stack(chosen, dim=2)[0])
            for span, _ in spans:
                count = span.stop - span.start
                self._hand_over(span, block[:count])
                block = block[count:]
        if last:
            logits = to_numpy(self.lens.head(final[0, last]))
            for chunk, row in zip((c for c in chunks if c.wants_logits), logits, strict=True):
                chunk.logits = row
        return output

    def _hand_over(self, span: Span, states: np.ndarray) -> None:
        if span.reads == "states":
            span.take(states.copy(), span.start)  # a view would pin the whole batch
            return
        for row in range(0, len(states), _ROWS_AT_ONCE):
            span.take(self.lens.logits(states[row : row + _ROWS_AT_ONCE, 0]), span.start + row)
