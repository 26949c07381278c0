"""`BlockPool`: the KV cache memory of all layers with the same sliding window, and its block allocator."""

from collections import Counter

import torch

from relufy.kernels.batch import BLOCK_SIZE, LayerCache
from relufy.models.spec import ModelConfig

FIRST_BLOCKS = 16


class BlockPool:
    """An unreferenced block keeps its hash, so the prefix cache can reuse it until it is evicted.

    The pool doubles when every block is in use, so its size follows the peak number of cached tokens.
    """

    def __init__(
        self, config: ModelConfig, window: int, capacity: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._config, self._window, self._capacity, self._dtype, self._device = config, window, capacity, dtype, device
        self.size = 0  # In blocks.
        self.kept = 0  # Below this size, the pool grows instead of evicting.
        self.layers: dict[int, LayerCache] = {}
        self.by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._users: Counter[int] = Counter()
        self._empty: list[int] = []
        self._evictable: dict[int, None] = {}  # In LRU order.

    @property
    def used(self) -> int:
        return len(self._users)

    def allocate(self) -> int:
        if not self._empty and self._evictable and self.size >= self.kept:
            self._evict(next(iter(self._evictable)))
        elif not self._empty:
            self._grow()
        return self.hold(self._empty.pop())

    def hold(self, block: int) -> int:
        self._evictable.pop(block, None)
        self._users[block] += 1
        return block

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block]:
            return
        del self._users[block]
        if block in self._hashes:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def register(self, block: int, key: bytes) -> None:
        """Add a full block to the prefix cache. It is never written again."""
        if key not in self.by_hash:
            self._hashes[block], self.by_hash[key] = key, block

    def evict_all(self) -> None:
        for block in list(self._evictable):
            self._evict(block)

    def _evict(self, block: int) -> None:
        del self.by_hash[self._hashes[block]], self._evictable[block], self._hashes[block]
        self._empty.append(block)

    def _grow(self) -> None:
        """Reallocate one layer at a time, so that the whole cache is never held twice."""
        config, size = self._config.for_window(self._window), min(max(FIRST_BLOCKS, 2 * self.size), self._capacity)
        for layer, mixer in (each for each in config.attentions.items() if each[1].window == self._window):
            if mixer.kv_source is not None:
                self.layers[layer] = self.layers[mixer.kv_source]
                continue
            # The CPU kernels load up to four vectors past a head's last value, so the keys and some padding follow.
            count = config.kv_heads * size * config.head_size * BLOCK_SIZE
            memory = torch.empty(2 * count + 4 * BLOCK_SIZE, dtype=self._dtype, device=self._device)
            values = memory[:count].view(config.kv_heads, size, BLOCK_SIZE, config.head_size)
            grown = [memory[count : 2 * count].view(config.kv_heads, size, -1, BLOCK_SIZE), values]
            if self._dtype == torch.int8:
                grown.append(torch.empty(config.kv_heads, size, 2, BLOCK_SIZE, device=self._device))
            for new, old in zip(grown, self.layers.get(layer, ()), strict=False):
                new[:, : self.size] = old[:, : self.size]
            self.layers[layer] = LayerCache(*grown)
        self.size, self._empty = size, list(reversed(range(self.size, size)))
