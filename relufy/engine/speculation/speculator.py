"""Speculative decoding (Leviathan et al., arXiv 2211.17192): one step verifies a draft of several tokens.

Verification is an ordinary batch, so it reads the union of the weight rows that the draft tokens activate, as in "ReLU
Strikes Back". `Generation.take` accepts the matching prefix of a draft. This module chooses the draft length.
"""

from collections import deque
from collections.abc import Iterable
from statistics import median

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.sequence import Chunk, Generation

# There are few draft lengths because a runner captures a graph for each step size.
DRAFT_LENGTHS = 1, 2, 3, 5, 7, 11, 15, 23, 31
# Measured in plain decode steps, verifying a draft costs OVERHEAD plus a slope for each draft token. The slope depends
# on the machine and the weight format, so it is measured at run time. It starts at the value for int4 on two cores,
# which is about the worst case.
OVERHEAD = 1.25
FIRST_SLOPE = 0.6
MIN_SPEEDUP = 1.05  # The minimum expected speedup at which a draft is used.


class StepCosts:
    """Tracks the recent cost of single-sequence decode steps, with and without a draft."""

    def __init__(self) -> None:
        self._plain_step_seconds = deque[float](maxlen=9)
        # The initial slope counts as four draft tokens, and each new draft discounts the earlier ones.
        self._slope = MovingAverage(FIRST_SLOPE, prior_weight=4, decay=0.8)
        self.has_draft_timing = False

    def record(self, drafted: int, seconds: float) -> None:
        """Record the duration of a step that verified `drafted` draft tokens."""
        if not drafted:
            self._plain_step_seconds.append(seconds)
            # A temporary slowdown can raise the slope enough to stop the drafts that would correct it, so the slope
            # decays back to its initial value.
            self._slope.value -= 0.02 * max(0.0, self._slope.value - FIRST_SLOPE)
        elif self._plain_step_seconds:
            # A long draft is more informative than a short one. Clamping limits the effect of a step that captured a
            # graph or was interrupted.
            slope = min(0.9, max(0.02, (seconds / median(self._plain_step_seconds) - OVERHEAD) / drafted))
            self._slope.update(slope, weight=drafted)
            self.has_draft_timing = True

    def best_length(self, acceptance_rates: Iterable[float], max_tokens: int, drafting_seconds: float = 0.0) -> int:
        """Return the draft length that maximizes the expected tokens per second.

        `acceptance_rates` gives each draft token's probability of acceptance, given that all earlier ones are accepted.
        `drafting_seconds` is the time that it takes to draft one token.
        """
        if not self._plain_step_seconds:
            return 0
        slope = self._slope.value + drafting_seconds / median(self._plain_step_seconds)
        best = 0
        best_speedup = MIN_SPEEDUP
        expected = 1.0
        all_accepted = 1.0
        for length, rate in zip(range(1, max_tokens + 1), acceptance_rates, strict=False):
            all_accepted *= rate
            expected += all_accepted
            if length in DRAFT_LENGTHS and (speedup := expected / (OVERHEAD + slope * length)) > best_speedup:
                best, best_speedup = length, speedup
        return best


class MovingAverage:
    """An exponential moving average that starts at `prior`, which counts as `prior_weight` observations."""

    def __init__(self, prior: float, prior_weight: float = 3, decay: float = 0.98) -> None:
        self.value = prior
        self._weight = prior_weight
        self._decay = decay

    def update(self, observation: float, weight: float = 1) -> None:
        self._weight = self._decay * self._weight + weight
        self.value += (observation - self.value) * weight / self._weight


def is_single_decode(chunks: list[Chunk]) -> bool:
    """Return whether the step decodes a single sequence.

    Only such a step takes a draft, because a batch already amortizes each read of the weights.
    """
    sequence = chunks[0].sequence
    return len(chunks) == 1 and chunks[0].decoded and sequence.computed == len(sequence.ids) - 1


def with_draft(chunk: Chunk, cache: KVCache) -> Chunk:
    """Extend the chunk of a single decode step with draft tokens, and reserve KV cache blocks for them."""
    sequence = chunk.sequence
    if not (isinstance(sequence, Generation) and sequence.drafter and sequence.truncatable):
        return chunk
    if sequence.settled < len(sequence.ids):  # A drafter cannot forget tokens that are later rolled back.
        return chunk
    max_length = sequence.max_length - 1
    if cache.short_context and not sequence.long_rope:  # A longer sequence would need LongRoPE's long table.
        max_length = min(max_length, cache.short_context)
    draft = sequence.drafter.propose(
        sequence.ids, min(DRAFT_LENGTHS[-1], cache.max_draft, max_length - len(sequence.ids))
    )
    cache.reserve(sequence, stop := len(sequence.ids) + len(draft))
    return Chunk(sequence, range(sequence.computed, stop), tuple(draft))
