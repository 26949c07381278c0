"""`KVCache`: a paged KV cache with prefix caching, as in vLLM (Kwon et al., arXiv 2309.06180)."""

import hashlib
import sys
from array import array
from collections.abc import Iterable

import torch

from relufy.engine.cache.block_pool import BlockPool
from relufy.engine.sequence import Sequence
from relufy.kernels.batch import BLOCK_SIZE, MixerCache
from relufy.models.spec import ModelConfig

RELEASED = -1  # The block table entry for a block that has fallen out of the sliding window.


def count_blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class KVCache:
    """Layers with the same sliding window share a pool of blocks, and a sequence has a block table for each pool."""

    max_draft = sys.maxsize

    def __init__(self, config: ModelConfig, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self._config, self.capacity, self.short_context = config, count_blocks(tokens), config.short_context
        windows = sorted({mixer.window for mixer in config.attentions.values()})
        self.pools = {window: BlockPool(config, window, self.capacity, dtype, device) for window in windows}

    def layer(self, index: int) -> MixerCache:
        return self.pools[self._config.window(index)].layers[index]

    @property
    def blocks_in_use(self) -> int:
        return sum(pool.used for pool in self.pools.values())

    def fits(self, sequences: Iterable[Sequence]) -> bool:
        """Return whether there are enough blocks for all current tokens of these sequences."""
        lacking = sum(count_blocks(len(each.ids)) - self._table_length(each) for each in sequences)
        return all(pool.used + lacking <= self.capacity for pool in self.pools.values())

    def find_prefix(self, sequence: Sequence) -> int:
        """Return how many of the sequence's leading blocks are prefix cache hits."""
        return max(self._cached_prefixes(sequence))

    def wait_for_prefix(self, running: Sequence, sequence: Sequence, block: int) -> bool:
        """Return whether `running` is about to compute that block of `sequence` and add it to the prefix cache."""
        stop = (block + 1) * BLOCK_SIZE
        if block >= self._reusable_blocks(sequence) or not running.computed < stop <= min(
            len(running.ids), running.exact
        ):
            return False
        return self._hashes(running, block + 1)[block] == self._hashes(sequence, block + 1)[block]

    def start(self, sequence: Sequence, prefix_blocks: int) -> None:
        sequence.computed = prefix_blocks * BLOCK_SIZE
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        for window, pool in self.pools.items():
            first = _first_needed(window, sequence.computed)
            shared = [pool.hold(pool.by_hash[key]) for key in sequence.block_hashes[first:prefix_blocks]]
            sequence.block_tables[window] = array("i", first * [RELEASED] + shared)

    def reserve(self, sequence: Sequence, tokens: int) -> None:
        for window, pool in self.pools.items():
            table = sequence.block_tables[window]
            while len(table) < count_blocks(tokens):
                table.append(pool.allocate())

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Register newly full blocks, and free those that left the sliding window or held rejected draft tokens."""
        full = range(sequence.computed // BLOCK_SIZE, min(computed, sequence.exact) // BLOCK_SIZE)
        for window, pool in self.pools.items():
            table = sequence.block_tables[window]
            while len(table) > count_blocks(computed):
                pool.release(table.pop())
            for index in full:
                pool.register(table[index], self._hashes(sequence, index + 1)[index])
            passed = range(_first_needed(window, sequence.computed), _first_needed(window, computed))
            for index in () if sequence.pruned else passed:
                block, table[index] = table[index], RELEASED
                pool.release(block)
        sequence.computed = computed

    def free(self, sequence: Sequence) -> None:
        """Release blocks in reverse order, so that the prefix, which is more likely to be shared, is evicted last."""
        for window, table in sequence.block_tables.items():
            while table:
                if (block := table.pop()) != RELEASED:
                    self.pools[window].release(block)
        sequence.computed = 0

    def checkpoint(self, sequence: Sequence) -> None:
        """Note a position that `rewind` is likely to return to. Keys and values can be truncated anywhere."""

    def rewind(self, sequence: Sequence, position: int) -> None:
        """Forget the tokens from that position on, or from an earlier one. The sequence must share no blocks."""
        sequence.computed = position

    def keep_prefixes(self, tokens: int) -> None:
        """Grow to hold this many tokens before any prefix is evicted."""
        for pool in self.pools.values():
            pool.kept = min(count_blocks(tokens), self.capacity)

    def forget_prefixes(self) -> None:
        for pool in self.pools.values():
            pool.evict_all()

    def _cached_prefixes(self, sequence: Sequence) -> set[int]:
        """Return each number of leading blocks from which the sequence could go on."""
        hashes = self._hashes(sequence, self._reusable_blocks(sequence))
        usable = set(range(len(hashes) + 1))
        for window, pool in self.pools.items():
            missing = -1  # The last block that is not in the pool.
            for index, key in enumerate(hashes):
                missing = missing if key in pool.by_hash else index
                if missing >= _first_needed(window, (index + 1) * BLOCK_SIZE):
                    usable.discard(index + 1)
        return usable

    def _table_length(self, sequence: Sequence) -> int:
        return min(map(len, sequence.block_tables.values()), default=0)

    def _reusable_blocks(self, sequence: Sequence) -> int:
        return max(0, min(sequence.next_logit, sequence.exact - 1)) // BLOCK_SIZE

    def _hashes(self, sequence: Sequence, blocks: int) -> list[bytes]:
        hashes = sequence.block_hashes
        for start in range(len(hashes) * BLOCK_SIZE, blocks * BLOCK_SIZE, BLOCK_SIZE):
            ids = array("q", sequence.ids[start : start + BLOCK_SIZE]).tobytes()
            dense = sequence.dense[start : start + BLOCK_SIZE].ljust(BLOCK_SIZE, b"\0")
            hashes.append(hashlib.sha256(b"".join([*hashes[-1:], ids, dense, bytes([sequence.long_rope])])).digest())
        return hashes[:blocks]


def _first_needed(window: int, position: int) -> int:
    """Return the first block that a token at that position attends to."""
    return max(0, position + 1 - window) // BLOCK_SIZE if window else 0
