"""The tuned runner: the chunks of many sequences go through the model as one unpadded row.

The model's own layers do everything but attention. Ours writes each token's key and value to the pool, and lets each
chunk see only its own sequence's slots. That one mechanism gives cached prefixes, branches that are blind to each
other, and batches that rows join and leave at any step.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kenroute.models.engine.runner import Chunk, KVCache
from kenroute.models.torch.cache_pool import CachePool, PooledCache
from kenroute.models.torch.lens import TorchLens, to_numpy
from kenroute.models.torch.plain import PlainRunner, has_length_dependent_rope

ATTENTION = "kenroute_packed"
_GATHERED_KEYS = 4096  # per group, so that they stay near the processor
_IN_PLACE_KEYS = 256  # from here on, copying a sequence's keys costs more than a call of its own
_step: ContextVar["_Step"] = ContextVar("step")


def obstacle(model: Any) -> str | None:
    """Why this model cannot be packed, as far as its config tells."""
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    shares_keys = getattr(config, "num_kv_shared_layers", 0)
    if kinds or not model._supports_attention_backend or shares_keys:
        return "not all of its layers are standard attention"
    if has_length_dependent_rope(config):
        return "its position encoding depends on the longest row of a batch"
    return None


def _slots(chunk: Chunk) -> list[int]:
    return cast(PooledCache, chunk.cache).slots[: chunk.start + len(chunk.tokens)]


class _Group:
    """Chunks of like shape, which attend in one padded call."""

    def __init__(self, members: Sequence[tuple[Chunk, int]], device: torch.device, *, in_place: bool = False) -> None:
        self.size = len(members)
        counts = np.array([len(chunk.tokens) for chunk, _ in members])[:, None]
        starts = np.array([chunk.start for chunk, _ in members])[:, None]
        # Padding repeats a real query or key, so it is never NaN; it is masked, or dropped afterwards.
        within = np.minimum(np.arange(counts.max()), counts - 1)
        slots = np.empty((self.size, (starts + counts).max()), dtype=np.int64)
        for row, (chunk, _) in zip(slots, members, strict=True):
            own = _slots(chunk)
            row[: len(own)], row[len(own) :] = own, own[0]
        rows = (np.array([offset for _, offset in members])[:, None] + within).ravel()
        real = np.flatnonzero(np.arange(counts.max()) < counts)
        self.rows, self.slots, self.real, self.real_rows, self.positions = (
            torch.from_numpy(a).to(device) for a in (rows, slots.ravel(), real, rows[real], starts + within)
        )
        # The position of each key. In place, the keys are a stretch of the pool, where other sequences' are hidden.
        self.stretch = slice(slots.min(), slots.max() + 1) if in_place else None
        keys = np.arange(slots.shape[1])
        if self.stretch:
            keys = np.full(self.stretch.stop - self.stretch.start, slots.shape[1])
            keys[slots[0] - self.stretch.start] = np.arange(slots.shape[1])
        self._keys = torch.from_numpy(keys).to(device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, [chunks, 1, queries, keys]."""
        if window not in self._masks:
            keys, positions = self._keys, self.positions[:, None, :, None]
            hidden = keys > positions if window is None else (keys > positions) | (keys <= positions - window)
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        return self._masks[window]


def _lies_together(chunk: Chunk) -> bool:
    slots = _slots(chunk)
    spread = 2 if len(chunk.tokens) == 1 else 1.1  # a prompt's time goes on arithmetic, which hidden keys add to
    return len(slots) >= _IN_PLACE_KEYS and max(slots) - min(slots) < spread * len(slots)


def _grouped(members: list[tuple[Chunk, int]]) -> list[list[tuple[Chunk, int]]]:
    groups: list[list[tuple[Chunk, int]]] = []
    queries = keys = work = 0
    for member in sorted(members, key=lambda m: (len(m[0].tokens) > 1, m[0].start + len(m[0].tokens))):
        q, k = len(member[0].tokens), member[0].start + len(member[0].tokens)
        size = len(groups[-1]) + 1 if groups else 0
        queries, keys, work = max(queries, q), max(keys, k), work + q * k
        if not groups or size * queries * keys > 1.5 * work + 256 or size * keys > _GATHERED_KEYS:
            groups.append([])
            queries, keys, work = q, k, q * k
        groups[-1].append(member)
    return groups


class _Step:
    """What every layer of one forward call shares."""

    def __init__(self, chunks: Sequence[Chunk], pool: CachePool, windows: Sequence[int | None]) -> None:
        self.pool, self.windows = pool, windows
        offsets = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)])[:-1].tolist()
        self.members = list(zip(chunks, offsets, strict=True))
        # The spans that ask for attention weights, each with its results by layer.
        self.watched: list[tuple[Chunk, int, int, list[np.ndarray]]] = [
            (chunk, offset, number, [])
            for chunk, offset in self.members
            for number, span in enumerate(chunk.spans)
            if span.attention
        ]
        self._placed: dict[torch.device, tuple[Tensor, list[_Group]]] = {}

    def on(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[_Group]]:
        if device not in self._placed:
            new = [slot for chunk, _ in self.members for slot in _slots(chunk)[chunk.start :]]
            groups, gathered = [], []
            for member in self.members:
                # float16 can overflow, and no mask hides another sequence's infinity.
                if dtype != torch.float16 and _lies_together(member[0]):
                    groups.append(_Group([member], device, in_place=True))
                else:
                    gathered.append(member)
            groups += [_Group(members, device) for members in _grouped(gathered)]
            self._placed[device] = (torch.tensor(new, device=device), groups)
        return self._placed[device]


def _weights(q: Tensor, k: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    """[chunks, heads, queries, keys]"""
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).transpose(2, 3) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    return (scores + mask).softmax(-1, dtype=torch.float32)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: object, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    step = _step.get()
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    scale, softcap = options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap")
    window = step.windows[module.layer_idx]
    new_slots, groups = step.on(query.device, query.dtype)
    keys, values = step.pool.store(module.layer_idx, new_slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1)
    output = queries.new_empty(*queries.shape[:2], values.shape[-1])

    def gather(source: Tensor, index: Tensor, size: int) -> Tensor:
        return source.index_select(0, index).unflatten(0, (size, -1)).transpose(1, 2)

    for group in groups:
        q = gather(queries, group.rows, group.size)
        if group.stretch:
            k, v = (pool[None, group.stretch].transpose(1, 2) for pool in (keys, values))
        else:
            k, v = (gather(pool, group.slots, group.size) for pool in (keys, values))
        mask = group.mask(window, q.dtype)
        if softcap:
            mixed = _weights(q, k, mask, scale, softcap).to(v.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        elif q.shape[2] == 1:  # heads that share a key become its queries, so that the key is read once
            folded = q.reshape(group.size, k.shape[1], -1, q.shape[-1])
            mixed = scaled_dot_product_attention(folded, k, v, mask, scale=scale).reshape(*q.shape[:3], -1)
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output.index_copy_(0, group.real_rows, mixed.transpose(1, 2).flatten(0, 1).index_select(0, group.real))

    for chunk, offset, number, found in step.watched:
        span, alone = chunk.spans[number], _Group([(chunk, offset)], query.device)
        rows = slice(span.start - chunk.start, span.stop - chunk.start)
        q, mask = gather(queries, alone.rows[rows], 1), alone.mask(window, query.dtype)[:, :, rows]
        assert span.attention
        weights = _weights(q, gather(keys, alone.slots, 1), mask, scale, softcap)[0]
        found.append(span.attention(to_numpy(weights), span.start))
    return output[None], None


AttentionInterface.register(ATTENTION, _attention)


class PackedRunner(PlainRunner):
    can_branch = gives_attention = True

    def __init__(self, model: Any, lens: TorchLens, lane: str) -> None:
        super().__init__(model, lens, lane)
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * lens.depth
        self._windows = [window if kind == "sliding_attention" else None for kind in kinds]
        self._pool = CachePool()

    def new_cache(self) -> KVCache:
        return PooledCache(self._pool)

    @torch.inference_mode()
    def rest(self) -> None:
        self._pool.shrink()

    def _run(self, chunks: Sequence[Chunk]) -> None:
        step = _Step(chunks, self._pool, self._windows)
        positions = [chunk.start + i for chunk in chunks for i in range(len(chunk.tokens))]
        native, self.config._attn_implementation = self.config._attn_implementation, ATTENTION
        token = _step.set(step)
        try:
            self._forward(chunks, position_ids=torch.tensor([positions], device=self.device), use_cache=False)
        finally:
            _step.reset(token)
            self.config._attn_implementation = native
        for chunk, _, number, found in step.watched:
            chunk.kept[number] = np.stack(found)
