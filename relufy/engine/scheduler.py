"""Continuous batching: decides which tokens of which sequences the next step computes."""

from collections import Counter, deque
from itertools import count
from typing import TypeVar

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.sequence import Chunk, Request, Sequence
from relufy.kernels.batch import MAX_LOGIT_ROWS

Key = TypeVar("Key")


class Scheduler:
    """Schedules steps so that every running sequence advances in each of them.

    Requests get equal shares of the sequence slots, the KV cache and the per-step token budget, regardless of how many
    sequences each has. The oldest running sequence is never preempted, so every sequence eventually finishes.
    """

    def __init__(self, cache: KVCache, max_sequences: int, step_tokens: int) -> None:
        self._cache = cache
        self._max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # In order of admission.

    def schedule(self) -> list[Chunk]:
        """Return the next step's chunks, with KV cache blocks reserved. Decode chunks come first, shortest first."""
        self.retire()
        for sequence in [each for each in self.waiting if each.finish_reason]:  # Aborted while still queued.
            self.waiting.remove(sequence)
        if self._cache.short_context:
            self._switch_rope()
        while not self._cache.fits(self.running):
            self.preempt(_preemption_victim(self.running))
        self._admit()
        chunks = []
        for sequence, tokens in self._allocate_tokens().items():
            self._cache.reserve(sequence, sequence.computed + tokens)
            chunks.append(Chunk(sequence, range(sequence.computed, sequence.computed + tokens)))
        return sorted(chunks, key=lambda chunk: (not chunk.decoded, _pending_tokens(chunk.sequence)))

    def retire(self) -> None:
        """Remove the running sequences that have finished or were aborted."""
        for sequence in [each for each in self.running if each.finish_reason]:
            self._cache.free(sequence)
            self.running.remove(sequence)
            sequence.release()

    def preempt(self, sequence: Sequence) -> None:
        """Free a sequence's KV cache blocks and requeue it. Its tokens are recomputed when there is room."""
        self._cache.free(sequence)
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)

    def _switch_rope(self) -> None:
        """Recompute with LongRoPE's long table any sequence that outgrows the short one, as transformers does."""
        for sequence in [*self.running, *self.waiting]:
            if (len(sequence.ids) > self._cache.short_context) != sequence.long_rope:
                if sequence in self.running:
                    self.preempt(sequence)
                sequence.long_rope = not sequence.long_rope
                sequence.block_hashes = []

    def _admit(self) -> None:
        """Admit waiting sequences, starting with the request that holds the fewest slots.

        If there is no room, that request takes a slot from a request that holds at least two more than it does.
        """
        queues: dict[Request, deque[Sequence]] = {}
        for sequence in self.waiting:
            queues.setdefault(sequence.request, deque()).append(sequence)
        # These hold a slot while they wait for a running sequence to compute a prefix that they share.
        deferred: list[Sequence] = []
        while queues:
            slots = Counter(each.request for each in (*self.running, *deferred))
            request = min(queues, key=lambda each: (slots[each], each.queue_position))
            sequence = queues[request][0]
            has_slot = slots.total() < self._max_sequences
            if not (has_slot and self._cache.fits([*self.running, sequence])):
                if max(slots.values(), default=0) < slots[request] + 2:
                    return
                if (victim := _preemption_victim([*self.running, *deferred])) in deferred:
                    deferred.remove(victim)
                else:
                    self.preempt(victim)
                queues.pop(victim.request, None)
                continue
            queues[request].popleft()
            if not queues[request]:
                del queues[request]
            prefix = self._cache.find_prefix(sequence)
            if any(self._cache.wait_for_prefix(each, sequence, prefix) for each in self.running):
                deferred.append(sequence)
            else:
                self._start(sequence, prefix)

    def _start(self, sequence: Sequence, prefix_blocks: int) -> None:
        taken = {each.state_index for each in self.running}
        sequence.state_index = next(each for each in count() if each not in taken)
        self._cache.start(sequence, prefix_blocks)
        self.running.append(sequence)
        self.waiting.remove(sequence)
        sequence.request.requeue()

    def _allocate_tokens(self) -> dict[Sequence, int]:
        """Split the token budget among requests, then within each, so that a long prefill stalls no other request."""
        needs = {sequence: _pending_tokens(sequence) for sequence in self.running}
        logit_rows = sum(len(each.ids) - max(each.next_logit, each.computed) for each in self.running)
        budget = self.step_tokens if logit_rows <= MAX_LOGIT_ROWS else min(self.step_tokens, MAX_LOGIT_ROWS)
        if sum(needs.values()) <= budget:
            return needs
        requests: dict[Request, dict[Sequence, int]] = {}
        for sequence, tokens in needs.items():
            requests.setdefault(sequence.request, {})[sequence] = tokens
        budgets = _fair_shares(budget, {request: sum(each.values()) for request, each in requests.items()})
        return {
            key: tokens
            for request, each in requests.items()
            for key, tokens in _fair_shares(budgets[request], each).items()
        }


def _fair_shares(budget: int, needs: dict[Key, int]) -> dict[Key, int]:
    """Split `budget` fairly: the smallest needs are met first, the others share the rest, and each gets at least 1."""
    shares = {}
    for served, key in enumerate(sorted(needs, key=needs.__getitem__)):
        shares[key] = min(needs[key], max(1, budget // (len(needs) - served)))
        budget -= shares[key]
    return shares


def _preemption_victim(sequences: list[Sequence]) -> Sequence:
    """Return the most recently admitted sequence of the request that has the most sequences."""
    sizes = Counter(each.request for each in sequences)
    return max(reversed(sequences), key=lambda each: sizes[each.request])


def _pending_tokens(sequence: Sequence) -> int:
    """Return the maximum number of tokens in the sequence's next chunk."""
    in_prompt = sequence.computed < sequence.prompt_length
    return (sequence.prompt_length if in_prompt else len(sequence.ids)) - sequence.computed
