"""`Sequence`: a request's tokens, and how far the engine has come with them."""

import sys
from collections.abc import Collection
from itertools import count, zip_longest
from typing import NamedTuple, Protocol

import torch

from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sampling.sampler import Backtrack, Logprobs, Sampler
from relufy.engine.text.reply_parser import ReplyFormat
from relufy.engine.text.reply_reader import ReplyReader
from relufy.errors import NotFinite, finite

STOP, LENGTH, ABORT, ERROR = "stop", "length", "abort", "error"
_TURNS = count()


class Request:
    """What its sequences have in common: a share of the engine, and a place in the queue."""

    def __init__(self) -> None:
        self.requeue()

    def requeue(self) -> None:
        self.turn = next(_TURNS)


class Sequence:
    """The first `prompt_length` ids are a prompt, and the others are decoded."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        self.ids, self.prompt_length = ids, prompt_length
        self.request = Request()
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.next_logit = prompt_length - 1  # The first position whose logits are still wanted.
        self.computed = 0  # How many of the tokens have their keys and values in the cache.
        self.cached: int | None = None  # How many the prefix cache held when it was first admitted.
        self.replies: list[range] = []  # The parts of the prompt that were decoded in a conversation's earlier turns.
        self.block_tables: dict[int, list[int]] = {}  # by sliding window
        self.block_hashes: list[bytes] = []  # Each stands for all the ids up to the end of its block.
        self.state_index = 0  # No other running sequence has the same, so a runner can keep state under it.
        self.rewound = False  # It has lost some of its ids, so it must be computed again.
        self.long_rope = False  # It has outgrown LongRoPE's short table.
        # A runner that approximates sets these.
        self.dense = b""  # For each of the first positions, 1 if no threshold applies to it.
        self.truncatable = True  # Nothing but the KV cache remembers its tokens, so a rejected draft leaves no trace.
        self.exact = sys.maxsize  # From here on, its keys and values are not those that another sequence would have.
        self.pruned = False  # Earlier tokens may still be computed, so a sliding window frees nothing.

    @property
    def screened(self) -> bool:
        """Only its likeliest token matters, so the head need score only the candidates of its screen."""
        return True

    def release(self) -> None:
        """It has finished, and no step is using it."""

    def finish(self, reason: str) -> None:
        self.finish_reason = self.finish_reason or reason

    def take(self, logits: torch.Tensor, likeliest: list[int], draft: tuple[int, ...]) -> None:
        """Take the logits from `next_logit` on, and each row's likeliest id. The last rows follow a draft's tokens."""
        raise NotImplementedError


class Drafter(Protocol):
    """Guesses one sequence's next tokens. See `speculative.py`."""

    def propose(self, ids: list[int], most: int) -> list[int]:
        """Return as many tokens to follow `ids` as are worth checking, which may be none."""


class Generation(Sequence):
    """A prompt that is being continued, until it has `max_length` ids, one of `stop_ids` or a stop string."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, sampler: Sampler, stop_ids: Collection[int], max_length: int
    ) -> None:
        super().__init__(prompt, len(prompt))
        self.params, self.sampler, self.stop_ids, self.max_length = params, sampler, stop_ids, max_length
        self.format = ReplyFormat()
        self.stop_watcher: ReplyReader | None = None  # It looks out for the stop strings, if there are any.
        self.settled = len(prompt)  # The ids past this many may still be withdrawn by its constraint.
        self.top_logprobs: int | None = None  # With a number, each new token gets `logprobs`.
        self.logprobs: list[Logprobs] = []
        self.drafter: Drafter | None = None
        self.drafted = self.accepted = 0
        if max_length == len(prompt):
            self.finish(LENGTH)

    @property
    def output_ids(self) -> list[int]:
        return self.ids[self.prompt_length : self.settled]

    @property
    def screened(self) -> bool:
        return self.sampler.takes_likeliest and self.top_logprobs is None

    def release(self) -> None:
        self.sampler.release()
        self.stop_watcher = self.drafter = None

    def take(self, logits: torch.Tensor, likeliest: list[int], draft: tuple[int, ...]) -> None:
        """Each token is chosen as it would be without a draft, which only tells whether the next row is of use.

        So speculation keeps the distribution, and with a seed, the very tokens.
        """
        self.drafted += len(draft)
        for row, (best, guess) in enumerate(zip_longest(likeliest, draft)):
            last = len(self.ids) + 1 == self.max_length
            try:
                token = best if self.sampler.takes_likeliest else self.sampler.choose(self.ids, logits[row], last)
            except Backtrack as backtrack:
                return self._withdraw(backtrack.tokens)
            if token < 0:
                raise NotFinite("A logit")
            if self.top_logprobs is not None:
                self.logprobs.append(Logprobs.of(logits[row, : self.sampler.usable_ids], token, self.top_logprobs))
            self.accepted += token == guess
            self._append(token)
            if token != guess or self.finish_reason:
                break

    def _append(self, token: int) -> None:
        self.ids.append(token)
        self.next_logit, constraint = len(self.ids) - 1, self.sampler.constraint
        watcher, settled = self.stop_watcher, self.settled
        while settled < len(self.ids) - (constraint.tentative if constraint else 0) and not (
            watcher and watcher.stopped
        ):
            if watcher:
                watcher.push(self.ids[settled])
            settled += 1
        self.settled = settled
        if watcher and len(self.ids) == self.max_length:
            watcher.flush()
        if token in self.stop_ids or (watcher and watcher.stopped) or (constraint and constraint.complete):
            self.finish(STOP)
        elif len(self.ids) == self.max_length:
            self.finish(LENGTH)

    def _withdraw(self, tokens: int) -> None:
        del self.ids[-tokens:], self.logprobs[-tokens:]
        self.next_logit, self.block_hashes, self.rewound = len(self.ids) - 1, [], True


class Scoring(Sequence):
    """Given ids, of which those from `start` on get their `logits`, [tokens, vocab]."""

    def __init__(self, ids: list[int], prompt_length: int, start: int) -> None:
        super().__init__(ids, prompt_length)
        self.next_logit, self._start, self.logits = start, start, torch.empty(0)

    @property
    def screened(self) -> bool:
        return False

    def take(self, logits: torch.Tensor, likeliest: list[int], draft: tuple[int, ...]) -> None:
        if not (done := self.next_logit - self._start):
            self.logits = torch.empty(len(self.ids) - self._start, logits.shape[1])
        self.logits[done : done + len(logits)] = finite(logits).cpu()
        self.next_logit += len(logits)
        if self.next_logit == len(self.ids):
            self.finish(LENGTH)


class Chunk(NamedTuple):
    """The positions of a sequence that one step computes. They ascend, and are all of its prompt or all decoded."""

    sequence: Sequence
    positions: range | list[int]
    draft: tuple[int, ...] = ()  # The ids of the last positions, which are past the sequence's own.

    @property
    def ids(self) -> list[int]:
        own = self.positions[: len(self.positions) - len(self.draft)]
        return [*map(self.sequence.ids.__getitem__, own), *self.draft]

    @property
    def decoded(self) -> bool:
        return self.positions[0] >= self.sequence.prompt_length

    @property
    def logit_count(self) -> int:
        """How many of the positions, which are the last ones, want logits."""
        return min(len(self.positions), max(0, self.positions[-1] + 1 - self.sequence.next_logit))
