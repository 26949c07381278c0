"""Speculative decoding (Leviathan et al., arXiv 2211.17192): one step checks a draft of several tokens.

The step is an ordinary batch, so it reads the union of the drafted tokens' live rows, as in "ReLU Strikes Back".
`Generation.take` accepts a draft as far as it is right. This file decides how long a draft is worth its time.
"""

from collections import deque
from collections.abc import Iterable
from statistics import median

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.sequence import Chunk, Generation

LENGTHS = 1, 2, 3, 5, 7, 11, 15, 23, 31  # They are few, since a runner captures each size of step.
# In plain steps, checking a draft costs OVERHEAD and a slope for each of its tokens. The slope depends on the machine
# and the format, so it is measured. It starts as that of int4 on two cores, which is about the worst.
OVERHEAD, FIRST_SLOPE = 1.25, 0.6
LEAST_GAIN = 1.05


class StepCosts:
    """What the steps of one sequence have cost lately."""

    BELIEF, MEMORY = 4.0, 0.8  # The first slope counts as that many drafted tokens, and each draft fades the others.

    def __init__(self) -> None:
        self._plain, self._slope, self._weight = deque[float](maxlen=9), FIRST_SLOPE, self.BELIEF
        self.timed_a_draft = False

    def note(self, drafted: int, seconds: float) -> None:
        if not drafted:
            self._plain.append(seconds)
            # A slope that a slow spell has raised would stop the very drafts that could correct it, so it sinks back.
            self._slope -= 0.02 * max(0.0, self._slope - FIRST_SLOPE)
        elif self._plain:
            # A long draft tells more than a short one. The limits pass over a step that was captured or disturbed.
            slope = min(0.9, max(0.02, (seconds / median(self._plain) - OVERHEAD) / drafted))
            self._weight, self.timed_a_draft = self.MEMORY * self._weight + drafted, True
            self._slope += (slope - self._slope) * drafted / self._weight

    def best_length(self, chances: Iterable[float], most: int, drafting_seconds: float = 0.0) -> int:
        """Return the length that makes the most tokens a second.

        `chances` has each drafted token's of being accepted if those before it are, and each takes `drafting_seconds`.
        """
        if not self._plain:
            return 0
        slope = self._slope + drafting_seconds / median(self._plain)
        best, best_gain, expected, reached = 0, LEAST_GAIN, 1.0, 1.0
        for length, chance in zip(range(1, most + 1), chances, strict=False):
            reached *= chance
            expected += reached
            if length in LENGTHS and (gain := expected / (OVERHEAD + slope * length)) > best_gain:
                best, best_gain = length, gain
        return best


class Chance:
    """How often guesses of one kind have come true lately, starting from a belief that is worth a few of them."""

    BELIEF, MEMORY = 3, 0.98

    def __init__(self, prior: float) -> None:
        self.value, self._weight = prior, float(self.BELIEF)

    def note(self, right: bool) -> None:
        self._weight = self.MEMORY * self._weight + 1
        self.value += (right - self.value) / self._weight


def decodes_alone(chunks: list[Chunk]) -> bool:
    """Only such a step takes a draft. A batch already shares each read of the weights."""
    sequence = chunks[0].sequence
    return len(chunks) == 1 and chunks[0].decoded and sequence.computed == len(sequence.ids) - 1


def with_draft(chunk: Chunk, cache: KVCache) -> Chunk:
    """Return the chunk of a sequence that `decodes_alone`, with its drafter's tokens and blocks for them."""
    sequence = chunk.sequence
    if not (isinstance(sequence, Generation) and sequence.drafter and sequence.truncatable):
        return chunk
    if sequence.settled < len(sequence.ids):  # A drafter cannot forget tokens that are withdrawn.
        return chunk
    longest = sequence.max_length - 1
    if cache.short_context and not sequence.long_rope:  # A longer text would need LongRoPE's other table.
        longest = min(longest, cache.short_context)
    draft = sequence.drafter.propose(sequence.ids, min(LENGTHS[-1], longest - len(sequence.ids)))
    cache.reserve(sequence, stop := len(sequence.ids) + len(draft))
    return Chunk(sequence, range(sequence.computed, stop), tuple(draft))
