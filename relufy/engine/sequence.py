"""`Sequence`: the tokens of a request and the engine's progress on them."""

import sys
from array import array
from collections.abc import Collection
from itertools import count, zip_longest
from typing import NamedTuple, Protocol

import torch

from relufy.engine.sampling.batched import Logprobs, Pick, Row
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sampling.sampler import Backtrack, Sampler
from relufy.engine.text.reply_parser import ReplyFormat
from relufy.engine.text.reply_reader import ReplyReader
from relufy.errors import finite

STOP, LENGTH, ABORT, ERROR = "stop", "length", "abort", "error"
_QUEUE_POSITIONS = count()


class Request:
    """The state that a request's sequences share: one scheduling share and one position in the queue."""

    def __init__(self) -> None:
        self.requeue()

    def requeue(self) -> None:
        self.queue_position = next(_QUEUE_POSITIONS)


class Sequence:
    """A list of token ids. The first `prompt_length` are prefilled and the rest are decoded."""

    def __init__(self, ids: list[int], prompt_length: int) -> None:
        self.ids = ids
        self.prompt_length = prompt_length
        self.request = Request()
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.next_logit = prompt_length - 1  # The first position whose logits are still needed.
        self.computed = 0  # The number of tokens whose keys and values are in the KV cache.
        self.cached: int | None = None  # The number of tokens found in the prefix cache at first admission.
        self.replies: list[range] = []  # The spans of the prompt that were decoded in earlier turns of a conversation.
        # Keyed by sliding window size. Every step copies them, which is far quicker from an array than from a list.
        self.block_tables: dict[int, array[int]] = {}
        self.block_hashes: list[bytes] = []  # Each hash covers all token ids up to the end of its block.
        self.state_index = 0  # Unique among running sequences, so a runner can key per-sequence state by it.
        self.snapshots: dict[int, int] = {}  # The slots for this step's recurrent states, by the tokens they have seen.
        self.rolled_back = False  # Some of its tokens were rolled back, so it must be recomputed.
        self.long_rope = False  # It has outgrown LongRoPE's short table.
        # Runners that approximate the model set the following fields.
        self.dense = b""  # One byte for each leading position: 1 if no sparsity threshold applies to it.
        self.truncatable = True  # All of its state is in the KV cache, so a rejected draft leaves no trace.
        # From this position on, its keys and values differ from those that another sequence would compute.
        self.exact = sys.maxsize
        # Earlier tokens may still be computed later, so a sliding window must not free their blocks.
        self.pruned = False

    @property
    def use_approximate_head(self) -> bool:
        """Whether only the argmax is needed, so that the approximate LM head may score just its candidate tokens."""
        return True

    def release(self) -> None:
        """Free per-sequence state. This is called once the sequence has finished and no step is using it."""

    def finish(self, reason: str) -> None:
        self.finish_reason = self.finish_reason or reason

    def sampling_rows(self, draft: tuple[int, ...]) -> list[Row]:
        """Return how to pick a token from each of its next rows of logits, or nothing if the argmax will do."""
        return []

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        """Consume the logits from position `next_logit` on, and the token that was picked from each row.

        The last rows belong to the tokens of `draft`.
        """
        raise NotImplementedError


class Drafter(Protocol):
    """Proposes draft tokens for one sequence. See `speculation/speculator.py`."""

    def propose(self, ids: list[int], max_tokens: int) -> list[int]:
        """Return the draft tokens to follow `ids`: as many as are worth verifying, which may be none."""


class Generation(Sequence):
    """A sequence that generates until it has `max_length` tokens, or reaches one of `stop_ids` or a stop string."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, sampler: Sampler, stop_ids: Collection[int], max_length: int
    ) -> None:
        super().__init__(prompt, len(prompt))
        self.params = params
        self.sampler = sampler
        self.stop_ids = stop_ids
        self.max_length = max_length
        self.format = ReplyFormat()
        self.stop_checker: ReplyReader | None = None  # Detects the stop strings, if there are any.
        self.settled = len(prompt)  # The constraint may still roll back tokens beyond this count.
        self.logprobs: list[Logprobs] = []
        self.drafter: Drafter | None = None
        self.drafted = self.accepted = 0
        if max_length == len(prompt):
            self.finish(LENGTH)

    @property
    def output_ids(self) -> list[int]:
        return self.ids[self.prompt_length : self.settled]

    @property
    def top_logprobs(self) -> int | None:
        """If set, each output token gets an entry in `logprobs`, with this many alternatives."""
        return self.sampler.top_logprobs

    @top_logprobs.setter
    def top_logprobs(self, count: int | None) -> None:
        self.sampler.top_logprobs = count

    @property
    def use_approximate_head(self) -> bool:
        return self.sampler.needs_only_argmax

    def release(self) -> None:
        self.sampler.release()
        self.stop_checker = self.drafter = None

    def sampling_rows(self, draft: tuple[int, ...]) -> list[Row]:
        if self.sampler.needs_only_argmax:
            return []
        return [self.sampler.row(self.ids, draft[:accepted]) for accepted in range(len(draft) + 1)]

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        """Sample tokens from the logits for as long as they match the draft.

        Each token is sampled exactly as it would be without a draft, which only decides whether the next row is usable.
        Speculative decoding therefore preserves the output distribution and, given a seed, the exact tokens.
        """
        self.drafted += len(draft)
        for row, (pick, draft_token) in enumerate(zip_longest(picks, draft)):
            last = len(self.ids) + 1 == self.max_length
            try:
                token, logprobs, _ = self.sampler.choose(self.ids, logits[row : row + 1], last, pick)
            except Backtrack as backtrack:
                return self._roll_back(backtrack.tokens)
            if logprobs:
                self.logprobs.append(logprobs)
            self.accepted += token == draft_token
            self._append(token)
            if token != draft_token or self.finish_reason:
                break

    def _append(self, token: int) -> None:
        self.ids.append(token)
        self.next_logit = len(self.ids) - 1
        constraint = self.sampler.constraint
        checker = self.stop_checker
        settled = self.settled
        final_length = len(self.ids) - (constraint.tentative if constraint else 0)
        while settled < final_length and not (checker and checker.stopped):
            if checker:
                checker.push(self.ids[settled])
            settled += 1
        self.settled = settled
        if checker and len(self.ids) == self.max_length:
            checker.flush()
        if token in self.stop_ids or (checker and checker.stopped) or (constraint and constraint.complete):
            self.finish(STOP)
        elif len(self.ids) == self.max_length:
            self.finish(LENGTH)

    def _roll_back(self, tokens: int) -> None:
        del self.ids[-tokens:], self.logprobs[-tokens:]
        self.next_logit = len(self.ids) - 1
        self.block_hashes = []
        self.rolled_back = True


class Scoring(Sequence):
    """A fixed sequence that collects its `logits`, [tokens, vocab], from position `start` on."""

    def __init__(self, ids: list[int], prompt_length: int, start: int) -> None:
        super().__init__(ids, prompt_length)
        self.next_logit = start
        self._start = start
        self.logits = torch.empty(0)

    @property
    def use_approximate_head(self) -> bool:
        return False

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        if not (done := self.next_logit - self._start):
            self.logits = torch.empty(len(self.ids) - self._start, logits.shape[1])
        self.logits[done : done + len(logits)] = finite(logits).cpu()
        self.next_logit += len(logits)
        if self.next_logit == len(self.ids):
            self.finish(LENGTH)


class PromptLogprobs(Sequence):
    """Collects the log-probability of each token after the first, through the decode path as `evaluate` does."""

    def __init__(self, ids: list[int], usable_ids: int, top_logprobs: int) -> None:
        super().__init__(ids, 1)
        self._usable_ids = usable_ids
        self._top_logprobs = min(top_logprobs, usable_ids)
        self.logprobs: list[Logprobs] = []

    @property
    def use_approximate_head(self) -> bool:
        return False

    def take(self, logits: torch.Tensor, picks: list[Pick], draft: tuple[int, ...]) -> None:
        first = self.next_logit + 1
        targets = torch.tensor(self.ids[first : first + len(logits)], dtype=torch.int64, device=logits.device)
        rows = finite(logits)[: len(targets)].log_softmax(1)
        values, tokens = rows[:, : self._usable_ids].topk(self._top_logprobs)
        chosen = rows.gather(1, targets[:, None])[:, 0].tolist()
        for logprob, top_ids, top_values in zip(chosen, tokens.tolist(), values.tolist(), strict=True):
            self.logprobs.append(Logprobs(logprob, list(zip(top_ids, top_values, strict=True))))
        self.next_logit += len(logits)
        if self.next_logit == len(self.ids):
            self.finish(LENGTH)


class Chunk(NamedTuple):
    """The positions of a sequence that one step computes. They are ascending, and either all prefill or all decode."""

    sequence: Sequence
    positions: range | list[int]
    draft: tuple[int, ...] = ()  # The draft token ids for the last positions, which lie past the sequence's end.

    @property
    def ids(self) -> list[int]:
        sequence_positions = self.positions[: -len(self.draft)] if self.draft else self.positions
        return [*map(self.sequence.ids.__getitem__, sequence_positions), *self.draft]

    @property
    def decoded(self) -> bool:
        return self.positions[0] >= self.sequence.prompt_length

    @property
    def logit_count(self) -> int:
        """The number of trailing positions that need logits."""
        return min(len(self.positions), max(0, self.positions[-1] + 1 - self.sequence.next_logit))
