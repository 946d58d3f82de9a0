"""Keys and values of all sequences in one pool, a slot per token, so that sequences share their common start."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from kenroute.models.engine.runner import KVCache

_RESTING_SLOTS = 4096


class CachePool:
    def __init__(self) -> None:
        self._used = np.zeros(_RESTING_SLOTS, dtype=np.int32)  # how many sequences hold each slot
        self._released: deque[list[int]] = deque()  # any thread may drop a cache
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}  # each [slots, heads, width]
        self._top = 0  # no slot from here on has been claimed
        self._cleared: dict[int, int] = {}  # by layer: the slots below this hold numbers, and not stray bytes

    def claim(self, count: int) -> list[int]:
        self._collect()
        if np.count_nonzero(self._used == 0) < count:
            self._used = np.pad(self._used, (0, max(count, len(self._used) // 2)))
        slots = np.flatnonzero(self._used == 0)[:count].tolist()
        self._used[slots] = 1
        self._top = max(self._top, slots[-1] + 1)
        return slots

    def share(self, slots: list[int]) -> list[int]:
        self._used[slots] += 1
        return slots

    def release(self, slots: list[int]) -> None:
        self._released.append(slots)

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write [tokens, heads, width] and return the layer's whole pool."""
        pools = self._layers.get(layer) or (keys[:0], values[:0])
        if len(pools[0]) != len(self._used):
            pools = self._layers[layer] = (self._resized(pools[0]), self._resized(pools[1]))
        if (cleared := self._cleared.get(layer, 0)) < self._top:
            pools[0][cleared : self._top] = pools[1][cleared : self._top] = 0
            self._cleared[layer] = self._top
        return pools[0].index_copy_(0, slots, keys), pools[1].index_copy_(0, slots, values)

    def shrink(self) -> None:
        """Give back what a long query or a large batch made the pool grow to."""
        self._collect()
        size = max(_RESTING_SLOTS, int(np.flatnonzero(self._used).max(initial=0)) + 1)
        if len(self._used) > 2 * size:
            self._used = self._used[:size].copy()
            self._top = min(self._top, size)
            for layer, (keys, values) in self._layers.items():
                self._cleared[layer] = min(self._cleared[layer], size)
                self._layers[layer] = (self._resized(keys), self._resized(values))

    def _resized(self, old: Tensor) -> Tensor:
        new = torch.empty(len(self._used), *old.shape[1:], dtype=old.dtype, device=old.device)
        kept = min(len(old), self._top)
        new[:kept] = old[:kept]
        return new

    def _collect(self) -> None:
        while self._released:
            self._used[self._released.popleft()] -= 1


class PooledCache(KVCache):
    """A sequence's slots."""

    def __init__(self, pool: CachePool, slots: list[int]) -> None:
        self._pool, self.slots, self.length = pool, slots, len(slots)

    def grow(self, count: int) -> None:
        self.slots += self._pool.claim(count)
        self.length += count

    def fork(self, length: int) -> "PooledCache":
        return PooledCache(self._pool, self._pool.share(self.slots[:length]))

    def cut(self, length: int) -> None:
        self._pool.release(self.slots[length:])
        del self.slots[length:]
        self.length = length

    def __del__(self) -> None:
        self._pool.release(self.slots)
