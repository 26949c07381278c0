"""Continuous batching: which tokens of which sequences the next step computes."""

from collections import deque
from itertools import count

from relufy.engine.kv_cache import KVCache
from relufy.engine.sequence import Chunk, Sequence


class Scheduler:
    """Every running sequence advances in every step. The oldest is never preempted, so each finishes in the end."""

    def __init__(self, cache: KVCache, max_sequences: int, step_tokens: int) -> None:
        self._cache, self._max_sequences, self.step_tokens = cache, max_sequences, step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in the order of their admission

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, with their blocks reserved. The decoded ones come first, shortest first."""
        self.retire()
        self.waiting = deque(each for each in self.waiting if not each.finish_reason)
        if self._cache.short_context:
            self._switch_rope()
        while not self._cache.fits(self.running):
            self.preempt()
        self._admit()
        chunks, budget = [], self.step_tokens
        # Those that need least are served first, and the others share what is left. So a long prompt stalls no one.
        for index, sequence in enumerate(sorted(self.running, key=_pending)):
            tokens = min(_pending(sequence), max(1, budget // (len(self.running) - index)))
            self._cache.reserve(sequence, sequence.computed + tokens)
            chunks.append(Chunk(sequence, range(sequence.computed, sequence.computed + tokens)))
            budget -= tokens
        return sorted(chunks, key=lambda chunk: not chunk.decoded)

    def retire(self) -> None:
        """Drop the running sequences that have finished or were aborted."""
        for sequence in [each for each in self.running if each.finish_reason]:
            self._cache.free(sequence)
            self.running.remove(sequence)

    def preempt(self, index: int = -1) -> None:
        """Take a sequence's blocks away, by default the youngest's. It computes its tokens again when there is room."""
        self._cache.free(self.running[index])
        self.waiting.appendleft(self.running.pop(index))

    def _switch_rope(self) -> None:
        """A sequence that outgrows LongRoPE's short table starts again with the long one, as in transformers."""
        for sequence in [*self.running, *self.waiting]:
            if len(sequence.ids) > self._cache.short_context and not sequence.long_rope:
                if sequence in self.running:
                    self.preempt(self.running.index(sequence))
                sequence.long_rope, sequence.block_hashes = True, []

    def _admit(self) -> None:
        index = 0  # Those before it wait for a running sequence to compute a prefix that they share.
        while index < len(self.waiting) and len(self.running) + index < self._max_sequences:
            if not self._cache.fits([*self.running, sequence := self.waiting[index]]):
                return
            prefix = self._cache.find_prefix(sequence)
            if any(self._cache.will_share(each, sequence, prefix) for each in self.running):
                index += 1
                continue
            taken = {each.state_index for each in self.running}
            sequence.state_index = next(each for each in count() if each not in taken)
            self._cache.start(sequence, prefix)
            self.running.append(sequence)
            del self.waiting[index]


def _pending(sequence: Sequence) -> int:
    """Return how many tokens one chunk could have."""
    in_prompt = sequence.computed < sequence.prompt_length
    return (sequence.prompt_length if in_prompt else len(sequence.ids)) - sequence.computed
