"""The tuned runner: the chunks of many sequences go through the model as one unpadded row.

The model's own layers do everything but attention. Ours writes each token's key and value to the pool, and lets each
chunk see only its own sequence's slots. That one mechanism gives cached prefixes, branches that are blind to each
other, and batches that rows join and leave at any step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kenroute.models.engine.runner import Chunk, KVCache, Span
from kenroute.models.engine.scheduler import MAX_FREE_ROWS
from kenroute.models.torch.cache_pool import CachePool, PooledCache
from kenroute.models.torch.lens import TorchLens, first_of, to_numpy
from kenroute.models.torch.plain import PlainRunner

ATTENTION = "kenroute_packed"
_GATHERED_KEYS = 4096  # per group, so that they stay near the processor
_IN_PLACE_KEYS = 256  # from here on, copying a sequence's keys costs more than a call of its own


class _Member(NamedTuple):
    """A chunk in the packed row."""

    chunk: Chunk
    offset: int  # of its first token in the row
    slots: list[int]  # of its sequence, up to its last token


class _Group:
    """Chunks of like shape, which attend in one padded call."""

    def __init__(self, members: Sequence[_Member], device: torch.device, *, in_place: bool = False) -> None:
        self.size = len(members)
        table = np.array([(len(chunk.tokens), chunk.start, offset) for chunk, offset, _ in members])
        counts, starts, offsets = table.T[..., None]  # each [chunks, 1]
        # Padding repeats a real query or key, so it is never NaN; it is masked, or dropped afterwards.
        within = np.minimum(np.arange(counts.max()), counts - 1)
        slots = np.empty((self.size, (starts + counts).max()), dtype=np.int64)
        for row, (_, _, own) in zip(slots, members, strict=True):
            row[: len(own)], row[len(own) :] = own, own[0]
        rows = (offsets + within).ravel()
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
            hidden = keys > positions
            if window is not None:
                hidden |= keys <= positions - window
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        return self._masks[window]


def _lies_together(member: _Member, *, is_alone: bool) -> bool:
    chunk, _, slots = member
    spread = (
        2 if len(chunk.tokens) <= MAX_FREE_ROWS else 1.1
    )  # a prompt's time goes on arithmetic, which hidden keys add to
    return (is_alone or len(slots) >= _IN_PLACE_KEYS) and max(slots) - min(slots) < spread * len(slots)


def _grouped(members: list[_Member]) -> list[list[_Member]]:
    groups: list[list[_Member]] = []
    queries = keys = work = 0
    for member in sorted(members, key=lambda m: (len(m.chunk.tokens) > 1, m.chunk.stop)):
        q, k = len(member.chunk.tokens), member.chunk.stop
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
        self.members = []
        self.watched: list[tuple[_Member, Span, list[np.ndarray]]] = []  # for attention, with the results by layer
        offset = 0
        for chunk in chunks:
            member = _Member(chunk, offset, cast(PooledCache, chunk.cache).slots[: chunk.stop])
            self.members.append(member)
            self.watched += [(member, span, []) for span in chunk.spans if span.reads == "attention"]
            offset += len(chunk.tokens)
        self._placed: dict[torch.device, tuple[Tensor, list[_Group]]] = {}

    def on(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, list[_Group]]:
        if device not in self._placed:
            new = [slot for chunk, _, slots in self.members for slot in slots[chunk.start :]]
            groups, gathered = [], []
            for member in self.members:
                # float16 can overflow, and no mask hides another sequence's infinity.
                if dtype != torch.float16 and _lies_together(member, is_alone=len(self.members) == 1):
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
    module: Any, query: Tensor, key: Tensor, value: Tensor, _: object, step: _Step, **options: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, width] in, [1, tokens, heads, width] out."""
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks or a position bias")
    scale, softcap = options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap")
    window = step.windows[module.layer_idx]
    new_slots, groups = step.on(query.device, query.dtype)
    keys, values = step.pool.store(module.layer_idx, new_slots, key[0].transpose(0, 1), value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1)
    is_alone = len(step.members) == 1  # its rows need no picking and putting back
    output = queries if is_alone else queries.new_empty(*queries.shape[:2], values.shape[-1])

    def gather(source: Tensor, index: Tensor, size: int) -> Tensor:
        return source.index_select(0, index).unflatten(0, (size, -1)).transpose(1, 2)

    for group in groups:
        q = query if is_alone else gather(queries, group.rows, group.size)
        if group.stretch:
            k, v = (pool[None, group.stretch].transpose(1, 2) for pool in (keys, values))
        else:
            k, v = (gather(pool, group.slots, group.size) for pool in (keys, values))
        mask = group.mask(window, q.dtype)
        if softcap:
            mixed = _weights(q, k, mask, scale, softcap).to(v.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        elif q.shape[2] <= MAX_FREE_ROWS:  # heads that share a key become its queries, so that the key is read once
            folded = q.reshape(group.size, k.shape[1], -1, q.shape[-1])
            if q.shape[2] > 1:
                mask = mask.repeat(1, 1, q.shape[1] // k.shape[1], 1)
            mixed = scaled_dot_product_attention(folded, k, v, mask, scale=scale).reshape(*q.shape[:3], -1)
        else:
            if q.is_cuda:  # there, shared keys with a mask would get the kernel that holds all scores in memory
                k, v = (one.repeat_interleave(q.shape[1] // one.shape[1], 1) for one in (k, v))
            mixed = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=not q.is_cuda)
        mixed = mixed.transpose(1, 2).flatten(0, 1)
        output = mixed if is_alone else output.index_copy_(0, group.real_rows, mixed.index_select(0, group.real))

    for member, span, found in step.watched:
        alone = _Group([member], query.device)
        rows = slice(span.start - member.chunk.start, span.stop - member.chunk.start)
        q, mask = gather(queries, alone.rows[rows], 1), alone.mask(window, query.dtype)[:, :, rows]
        weights = _weights(q, gather(keys, alone.slots, 1), mask, scale, softcap)[0]
        found.append(span.reduce(to_numpy(weights), span.start))
    return output[None].contiguous(), None


AttentionInterface.register(ATTENTION, _attention)


class PackedRunner(PlainRunner):
    can_branch = gives_attention = True

    def __init__(self, model: Any, lens: TorchLens, lane: str) -> None:
        """Raises NotImplementedError if the config tells that this model cannot be packed."""
        super().__init__(model, lens, lane)
        config = lens.config
        window = first_of(config, "sliding_window")
        kinds = first_of(config, "layer_types") or ["sliding_attention"] * lens.depth
        is_standard = set(kinds) <= {"full_attention", "sliding_attention"} and model._supports_attention_backend
        if not is_standard or first_of(config, "num_kv_shared_layers"):
            raise NotImplementedError("not all of its layers are standard attention")
        if self.reads_whole:
            raise NotImplementedError("its position encoding depends on the longest row of a batch")
        self._windows = [window if kind == "sliding_attention" else None for kind in kinds]
        self._pool = CachePool()

    def new_cache(self) -> KVCache:
        return PooledCache(self._pool, [])

    @torch.inference_mode()
    def rest(self) -> None:
        self._pool.shrink()

    def _run(self, chunks: Sequence[Chunk]) -> None:
        step = _Step(chunks, self._pool, self._windows)
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.stop)]
        config = self.lens.config
        native, config._attn_implementation = config._attn_implementation, ATTENTION
        try:  # transformers hands `step` down to the attention
            self._forward(
                chunks, position_ids=torch.tensor([positions], device=self.device), use_cache=False, step=step
            )
        finally:
            config._attn_implementation = native
        for _, span, found in step.watched:
            span.parts.append(np.stack(found, axis=1))
