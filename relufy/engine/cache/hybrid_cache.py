"""`HybridCache`: the KV cache of a hybrid model's attention layers, and the states of its recurrent layers.

A state cannot be truncated or split by prefix. Speculation and the prefix cache therefore restore snapshots, which the
kernels write as they pass chosen positions.
"""

from dataclasses import dataclass

import torch

from relufy.counts import common_prefix
from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.sequence import Sequence
from relufy.kernels.batch import BLOCK_SIZE, MixerCache
from relufy.models.spec import ModelConfig, RecurrentSpec

SNAPSHOT_SLOTS = 16
# A chat's next turn repeats the prompt, but perhaps not this many last tokens, which open the reply or its thinking.
GENERATION_PROMPT_TOKENS = 8


def make_cache(config: ModelConfig, tokens: int, dtype: torch.dtype, device: torch.device, sequences: int) -> KVCache:
    if config.recurrent:
        return HybridCache(config, config.recurrent, tokens, dtype, device, sequences)
    return KVCache(config, tokens, dtype, device)


@dataclass
class _Progress:
    """Positions count the tokens that a state has seen."""

    planned: set[int]  # The positions that get a snapshot for the prefix cache.
    reserved: int = 0  # The position that the current step reaches.
    latest: bytes = b""  # The hash of the reply's latest snapshot, which its next one replaces.
    checkpoint: int = 0


class HybridCache(KVCache):
    """A running sequence's state is in the slot of its `state_index`. The later slots hold snapshots."""

    max_draft = 7  # Each draft token takes a snapshot slot.

    def __init__(
        self,
        config: ModelConfig,
        mixer: RecurrentSpec,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        sequences: int,
    ) -> None:
        super().__init__(config, tokens, dtype, device)
        layers, slots = config.recurrent_layers, sequences + SNAPSHOT_SLOTS
        self.states = torch.empty(len(layers), slots, mixer.state_size, device=device)
        self._by_layer = dict(zip(layers, self.states, strict=True))
        self._empty = list(reversed(range(sequences, slots)))
        self._by_hash: dict[bytes, int] = {}  # In LRU order.
        self._progress: dict[Sequence, _Progress] = {}

    def layer(self, index: int) -> MixerCache:
        return self._by_layer[index] if index in self._by_layer else super().layer(index)

    def find_prefix(self, sequence: Sequence) -> int:
        hits = self._cached_prefixes(sequence)
        return max((each for each in hits if each and sequence.block_hashes[each - 1] in self._by_hash), default=0)

    def wait_for_prefix(self, running: Sequence, sequence: Sequence, block: int) -> bool:
        """Also have `running` take a snapshot where the two part."""
        own = self._hashes(running, min(len(running.ids), running.exact) // BLOCK_SIZE)
        shared = BLOCK_SIZE * common_prefix(own, self._hashes(sequence, self._reusable_blocks(sequence)))
        if waits := shared > max(block * BLOCK_SIZE, running.computed):
            self._progress[running].planned.add(shared)
        return waits

    def start(self, sequence: Sequence, prefix_blocks: int) -> None:
        # Where cached keys end, an earlier prompt parted from this one, as after a system prompt. Others will too.
        planned = {BLOCK_SIZE * max(self._cached_prefixes(sequence))}
        planned |= {_block_start(sequence.prompt_length - 1 - back) for back in (0, GENERATION_PROMPT_TOKENS)}
        self._progress[sequence] = _Progress(planned)
        super().start(sequence, prefix_blocks)
        slot = None
        if prefix_blocks:
            key = sequence.block_hashes[prefix_blocks - 1]
            slot = self._by_hash[key] = self._by_hash.pop(key)
        self._restore(sequence, slot)

    def reserve(self, sequence: Sequence, tokens: int) -> None:
        """Also choose the step's snapshots. Those for the prefix cache are left out if no slot can be had."""
        super().reserve(sequence, tokens)
        progress = self._progress[sequence]
        progress.reserved = tokens
        in_reply = [_block_start(tokens)] if _block_start(tokens) >= sequence.prompt_length else []
        shareable = [each for each in (*progress.planned, *in_reply) if each <= min(tokens, sequence.exact)]
        for position in (*range(len(sequence.ids), tokens), *sorted(shareable)):
            if position > sequence.computed and position not in sequence.snapshots and self._make_room():
                sequence.snapshots[position] = self._empty.pop()

    def advance(self, sequence: Sequence, computed: int) -> None:
        progress, snapshots = self._progress[sequence], sequence.snapshots
        if computed < progress.reserved and computed in snapshots:  # Draft tokens were rejected.
            self._restore(sequence, snapshots[computed])
        for position in [each for each in snapshots if each <= min(computed, sequence.exact)]:
            if position % BLOCK_SIZE or (key := self._hashes(sequence, position // BLOCK_SIZE)[-1]) in self._by_hash:
                continue
            self._by_hash[key] = snapshots.pop(position)
            if position not in progress.planned:
                self._evict(progress.latest)
                progress.latest = key
        self._release_snapshots(sequence)
        super().advance(sequence, computed)

    def free(self, sequence: Sequence) -> None:
        self._release_snapshots(sequence)
        self._progress.pop(sequence, None)
        super().free(sequence)

    def checkpoint(self, sequence: Sequence) -> None:
        """Only a draft model calls this. It is alone in its cache, so it takes the last slot."""
        self.states[:, -1] = self.states[:, sequence.state_index]
        self._progress[sequence].checkpoint = sequence.computed

    def rewind(self, sequence: Sequence, position: int) -> None:
        progress = self._progress[sequence]
        if position < sequence.computed:
            sequence.computed = progress.checkpoint = progress.checkpoint if progress.checkpoint <= position else 0
            self._restore(sequence, -1 if sequence.computed else None)

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        for key in list(self._by_hash):
            self._evict(key)

    def _restore(self, sequence: Sequence, slot: int | None) -> None:
        """Give the sequence the state in that slot, or else the initial one."""
        self.states[:, sequence.state_index] = 0 if slot is None else self.states[:, slot]

    def _make_room(self) -> bool:
        if not self._empty and self._by_hash:
            self._evict(next(iter(self._by_hash)))
        return bool(self._empty)

    def _evict(self, key: bytes) -> None:
        if key in self._by_hash:
            self._empty.append(self._by_hash.pop(key))

    def _release_snapshots(self, sequence: Sequence) -> None:
        self._empty += sequence.snapshots.values()
        sequence.snapshots = {}


def _block_start(position: int) -> int:
    return position - position % BLOCK_SIZE
