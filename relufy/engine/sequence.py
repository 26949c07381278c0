"""`Sequence`: a request's tokens, and how far the engine has come with them."""

import sys
from collections.abc import Collection
from typing import NamedTuple

import torch

from relufy.engine.sampler import Sampler
from relufy.engine.sampling_params import SamplingParams
from relufy.errors import NotFinite, finite

STOP, LENGTH, ABORT, ERROR = "stop", "length", "abort", "error"


class Sequence:
    """The first `prompt_length` ids are a prompt, and the others are decoded."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        self.ids, self.prompt_length = ids, prompt_length
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.next_logit = prompt_length - 1  # The first position whose logits are still wanted.
        self.computed = 0  # How many of the tokens have their keys and values in the cache.
        self.block_tables: dict[int, list[int]] = {}  # by sliding window
        self.block_hashes: list[bytes] = []  # Each stands for all the ids up to the end of its block.
        self.state_index = 0  # No other running sequence has the same, so a runner can keep state under it.
        # A runner that approximates sets these two.
        self.exact = sys.maxsize  # From here on, its keys and values are not those that another sequence would have.
        self.pruned = False  # Earlier tokens may still be computed, so a sliding window frees nothing.

    def finish(self, reason: str) -> None:
        self.finish_reason = self.finish_reason or reason

    def take(self, logits: torch.Tensor, likeliest: int) -> None:
        """Take the logits from `next_logit` on, and the last row's likeliest id."""
        raise NotImplementedError


class Generation(Sequence):
    """A prompt that is being continued, until it has `max_length` ids or one of `stop_ids`."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, sampler: Sampler, stop_ids: Collection[int], max_length: int
    ) -> None:
        super().__init__(prompt, len(prompt))
        self.params, self.sampler, self._stop_ids, self._max_length = params, sampler, stop_ids, max_length
        if max_length == len(prompt):
            self.finish(LENGTH)

    @property
    def output_ids(self) -> list[int]:
        return self.ids[self.prompt_length :]

    def take(self, logits: torch.Tensor, likeliest: int) -> None:
        token = likeliest if self.sampler.takes_likeliest else self.sampler.choose(self.ids, logits[0])
        if token < 0:
            raise NotFinite("A logit")
        self.ids.append(token)
        self.next_logit = len(self.ids) - 1
        if token in self._stop_ids or len(self.ids) == self._max_length:
            self.finish(STOP if token in self._stop_ids else LENGTH)


class Scoring(Sequence):
    """Given ids, of which those from `start` on get their `logits`, [tokens, vocab]."""

    def __init__(self, ids: list[int], prompt_length: int, start: int) -> None:
        super().__init__(ids, prompt_length)
        self.next_logit, self._start, self.logits = start, start, torch.empty(0)

    def take(self, logits: torch.Tensor, likeliest: int) -> None:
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

    @property
    def decoded(self) -> bool:
        return self.positions[0] >= self.sequence.prompt_length

    @property
    def logit_count(self) -> int:
        """How many of the positions, which are the last ones, want logits."""
        return min(len(self.positions), max(0, self.positions[-1] + 1 - self.sequence.next_logit))
