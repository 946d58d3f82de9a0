"""Keys and values of all sequences in one pool, a slot per token, so that sequences share their common start."""

from collections import deque

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from kenroute.models.engine.runner import KVCache

_FIRST_SLOTS, _RESTING_SLOTS = 512, 4096


class CachePool:
    def __init__(self) -> None:
        self._used = np.zeros(_FIRST_SLOTS, dtype=bool)
        self._released: deque[list[int]] = deque()  # any thread may drop a cache
        self._layers: dict[int, list[Tensor]] = {}  # keys and values, each [slots, heads, width]

    def claim(self, count: int) -> list[int]:
        self._collect()
        if np.count_nonzero(~self._used) < count:
            self._used = np.pad(self._used, (0, max(count, len(self._used) // 4)))
        slots = np.flatnonzero(~self._used)[:count]
        self._used[slots] = True
        return slots.tolist()

    def release(self, slots: list[int]) -> None:
        self._released.append(slots)

    def store(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write [tokens, heads, width] and return the layer's whole pool."""
        old = self._layers.get(layer) or [keys[:0], values[:0]]
        pools = self._layers[layer] = self._resized(old)
        return pools[0].index_copy_(0, slots, keys), pools[1].index_copy_(0, slots, values)

    def shrink(self) -> None:
        """Give back what a long query or a large batch made the pool grow to."""
        self._collect()
        size = max(_RESTING_SLOTS, int(np.flatnonzero(self._used).max(initial=0)) + 1)
        if len(self._used) > 2 * size:
            self._used = self._used[:size].copy()
            for layer, pools in self._layers.items():
                self._layers[layer] = self._resized(pools)

    def _resized(self, pools: list[Tensor]) -> list[Tensor]:
        """New slots hold zeros, since attention reads other sequences' slots too and no mask hides a NaN."""
        extra = len(self._used) - len(pools[0])
        if not extra:
            return pools
        return [pad(pool, (0, 0, 0, 0, 0, extra)).contiguous() for pool in pools]

    def _collect(self) -> None:
        while self._released:
            self._used[self._released.popleft()] = False


class PooledCache(KVCache):
    """A sequence's slots. Its own go back to the pool when nothing refers to it, forks included."""

    def __init__(self, pool: CachePool, parent: "PooledCache | None" = None, length: int = 0) -> None:
        self._pool, self._parent, self._borrowed = pool, parent, length
        self.slots: list[int] = parent.slots[:length] if parent else []
        self.length = length

    def grow(self, count: int) -> None:
        self.slots += self._pool.claim(count)
        self.length += count

    def fork(self, length: int) -> "PooledCache":
        return PooledCache(self._pool, self, length)

    def __del__(self) -> None:
        self._pool.release(self.slots[self._borrowed :])
