"""`EngineCore`: accepts requests as token ids and advances all of them one step at a time."""

import operator
import os
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import TypeVar

import torch

from relufy.engine.cache.hybrid_cache import make_cache
from relufy.engine.cache.memory import cache_dtype
from relufy.engine.loading import LoadedModel, make_runner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.batched import Pick, Row, pick_tokens
from relufy.engine.scheduler import Scheduler
from relufy.engine.sequence import ABORT, ERROR, Chunk, Scoring, Sequence
from relufy.engine.speculation.speculator import StepCosts, is_single_decode, with_draft
from relufy.engine.text.prompts import check_fits
from relufy.errors import UserError, check_integer
from relufy.jit import check_not_forked, kernel_lock

SequenceT = TypeVar("SequenceT", bound=Sequence)


class EngineCore:
    """Runs the scheduler and the model without a thread of its own.

    Whichever caller is waiting runs the next step on behalf of all requests.
    """

    def __init__(self, model: LoadedModel, options: RuntimeOptions) -> None:
        self.model = model
        self.options = options
        self.manifest = model.weights.manifest
        self.backend = model.backend
        self.max_context = model.context
        self._kernel_lock = kernel_lock() if model.backend == "cpu" or model.cold else nullcontext()
        # The tensors created here outlive the caller's inference mode, so they must be normal tensors.
        with torch.inference_mode(False), self._kernel_lock:
            self.runner, step_tokens = make_runner(model, options)
        dtype = cache_dtype(options, model.dtype)
        self.cache = make_cache(
            self.manifest.config, model.cache_tokens, dtype, model.weights.device, options.max_sequences
        )
        self.scheduler = Scheduler(self.cache, options.max_sequences, step_tokens)
        self.step_costs = StepCosts()
        self._new_sequences: deque[Sequence] = deque()
        self._condition = threading.Condition()
        self._busy = False
        self._pid = os.getpid()

    @property
    def waiting(self) -> int:
        """The number of sequences that have been added and are not running."""
        return len(self._new_sequences) + len(self.scheduler.waiting)

    def add(self, sequence: SequenceT, known: int = 0) -> SequenceT:
        """Queue a sequence whose token ids have passed `checked`.

        `known` is the number of leading tokens that an earlier turn of the same conversation has computed.
        """
        self.runner.prepare(sequence, known)
        self._new_sequences.append(sequence)
        return sequence

    def add_scoring(self, token_ids: Iterable[int], start: int = 0, prompt: bool = False) -> Scoring:
        """Queue token ids to get their logits from position `start` on.

        All tokens take the decode path, unless `prompt` is set: then the tokens up to `start` are prefilled.
        """
        ids = self.checked(token_ids)
        check_integer("start", start, 0, len(ids) - 1)
        return self.add(Scoring(ids, start + 1 if prompt else 1, start))

    def step(self) -> list[Sequence]:
        """Run one batch through the model and return the sequences that had tokens in it."""
        self._acquire_scheduler(lambda: False)
        return self._step()

    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps, or wait while other threads run them, until `done()` is true."""
        while self._acquire_scheduler(done):
            self._step()

    def wait(self, sequences: Collection[Sequence]) -> None:
        """Run until the sequences finish. If one fails or the wait is interrupted, abort all of them."""
        try:
            for sequence in sequences:
                self.run_until(partial(getattr, sequence, "finish_reason"))
                if sequence.error:
                    raise sequence.error
        finally:
            for sequence in sequences:
                self.abort(sequence)

    def abort(self, sequence: Sequence) -> None:
        """End a sequence and free its KV cache blocks.

        This never waits for a running step, because the garbage collector may call it from inside one.
        """
        if sequence.finish_reason:
            return
        sequence.finish(ABORT)
        if os.getpid() == self._pid and self._acquire_scheduler(lambda: self._busy):
            self._release_scheduler()

    def reset_prefix_cache(self) -> None:
        """Evict the cached prefixes that no running sequence uses, so that a benchmark prefills its prompts again."""
        self._acquire_scheduler(lambda: False)
        self.cache.forget_prefixes()
        self._release_scheduler()

    def checked(self, token_ids: Iterable[int]) -> list[int]:
        """Validate the token ids and return them as a new list.

        The kernels do no bounds checking, so every token id must pass through here first.
        """
        try:
            if isinstance(token_ids, bytes | bytearray | memoryview | set | dict):
                raise TypeError
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            shown = reprlib.repr(token_ids)
            raise UserError(f"The prompt is {shown}. Give a flat list of token ids, or a str for generation.") from None
        check_fits(ids, self.max_context)
        vocab = self.manifest.config.vocab
        for token in ids:
            if not 0 <= token < vocab:
                raise UserError(f"Token id {token} is outside the model's vocabulary of {vocab}.")
        return ids

    def _acquire_scheduler(self, done: Callable[[], object]) -> bool:
        """Wait for exclusive use of the scheduler and return True, or return False as soon as `done()` is true."""
        check_not_forked(self._pid)
        with self._condition:
            self._condition.wait_for(lambda: done() or not self._busy)
            if done():
                return False
            self._busy = True
        return True

    def _release_scheduler(self) -> None:
        with self._condition:
            try:
                self.scheduler.retire()
            finally:
                self._busy = False
                self._condition.notify_all()

    def _step(self) -> list[Sequence]:
        try:
            while self._new_sequences:
                self.scheduler.waiting.append(self._new_sequences.popleft())
            with torch.inference_mode(False), self._kernel_lock:
                if chunks := self.scheduler.schedule():
                    self._run(chunks)
            return [chunk.sequence for chunk in chunks]
        # Ctrl-C or an out-of-memory error may leave a step half done, so every sequence is recomputed.
        except BaseException:
            while self.scheduler.running:
                self.scheduler.preempt(self.scheduler.running[-1])
            raise
        finally:
            self._release_scheduler()

    def _run(self, chunks: list[Chunk]) -> None:
        if single_decode := is_single_decode(chunks):
            chunks = [with_draft(chunks[0], self.cache)]
        started = perf_counter()
        self._distribute_logits(chunks, self.runner.run(chunks, self.cache))
        if single_decode:
            self.step_costs.record(len(chunks[0].draft), perf_counter() - started)

    def _pick_tokens(self, chunks: list[Chunk], logits: torch.Tensor) -> list[Pick]:
        """Pick a token from each row of `logits`. A GPU is still computing them while the host prepares this.

        A CPU takes only the argmax here. It samples each row when its sequence reaches it, so that the row stays in the
        cache, and the rows after a rejected draft token cost nothing.
        """
        rows: dict[int, Row] = {}
        start = 0
        for chunk in chunks if logits.is_cuda else ():
            if count := chunk.logit_count:
                rows.update(enumerate(chunk.sequence.sampling_rows(chunk.draft), start))
            start += count
        return pick_tokens(logits, self.manifest.usable_ids, rows)

    def _distribute_logits(self, chunks: list[Chunk], logits: torch.Tensor) -> None:
        """Give each sequence its rows of `logits` and record its computed tokens in the KV cache."""
        picks = self._pick_tokens(chunks, logits)
        stop = 0
        for chunk in chunks:
            sequence = chunk.sequence
            start = stop
            stop = stop + chunk.logit_count
            try:
                if start < stop and not sequence.finish_reason:
                    sequence.take(logits[start:stop], picks[start:stop], chunk.draft)
            except UserError as error:  # The error affects only this sequence.
                sequence.error = error
                sequence.finish(ERROR)
            if sequence.rolled_back:
                sequence.rolled_back = False
                self.scheduler.preempt(sequence)
                continue
            # After a draft is verified, every token but the newest is in the KV cache. Later positions hold rejected
            # draft tokens.
            self.cache.advance(sequence, len(sequence.ids) - 1 if chunk.draft else chunk.positions[-1] + 1)
