"""`Worker`: runs the engine's steps on one thread and wakes the event loop's requests when they have new output."""

import asyncio
import math
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic

from relufy.engine.engine import Engine
from relufy.engine.sequence import ERROR, Generation, Sequence
from relufy.server.errors import ApiError, as_api_error

# Each wake-up takes a core away from the kernels, so wake-ups are rate limited. A fast model then streams a few tokens
# at a time, which a reader does not notice.
WAKE_SECONDS = 0.05
IDLE_SECONDS = 0.5  # Python runs a signal handler only when the main thread wakes up.


@dataclass
class Listener:
    loop: asyncio.AbstractEventLoop
    output_ready: asyncio.Event
    last_wake_time: float = -math.inf
    first_token_time: float | None = None


class Worker:
    """Call `run` on the engine thread, and the other methods on the event loop thread."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self._engine = engine
        self._capacity = engine.options.max_sequences + max_queue
        self.sequences = 0
        self._listeners: dict[Sequence, Listener] = {}
        self._signals = queue.SimpleQueue[bool]()  # True signals new sequences, and False signals a stop.

    def run(self) -> None:
        while True:
            with suppress(queue.Empty):
                if not self._signals.get(timeout=IDLE_SECONDS):
                    return
            while stepped := self._step():
                for sequence in stepped:
                    self._wake(sequence)

    def stop(self) -> None:
        self._signals.put(False)

    @contextmanager
    def reserve_slots(self, count: int) -> Iterator[None]:
        """Reserve queue slots for `count` sequences, from before they are created until their output has been sent.

        One request counts for at most half of the slots, so that it cannot lock other requests out.
        """
        if count > self._capacity:
            raise ApiError(400, f"'n' and the prompts ask for {count} choices, but the limit is {self._capacity}.", "n")
        count = min(count, -(-self._capacity // 2))
        if self.sequences + count > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again soon.", code="rate_limit_exceeded")
        self.sequences += count
        try:
            yield
        finally:
            self.sequences -= count

    @contextmanager
    def running(self, sequences: list[Sequence]) -> Iterator[Listener]:
        """Queue the sequences. The listener's event is set whenever one advances. Exiting aborts unfinished ones."""
        listener = Listener(asyncio.get_running_loop(), asyncio.Event())
        try:
            self._listeners |= dict.fromkeys(sequences, listener)
            self._engine.add_as_one_request(sequences)
            if self._signals.empty():
                self._signals.put(True)
            listener.output_ready.set()  # A sequence with a limit of zero tokens has already finished.
            yield listener
        finally:
            for sequence in sequences:
                self._listeners.pop(sequence, None)
                self._engine.abort(sequence)

    def _step(self) -> list[Sequence]:
        try:
            return self._engine.step()
        except Exception as error:  # For example, out of memory. The same step would fail again, so its requests fail.
            failure = as_api_error(error)
            failed = [each for each in list(self._listeners) if not each.finish_reason]
            for sequence in failed:
                sequence.error = failure
                sequence.finish(ERROR)
            return failed

    def _wake(self, sequence: Sequence) -> None:
        if not (listener := self._listeners.get(sequence)):
            return
        has_output = len(sequence.ids) > sequence.prompt_length
        now = monotonic()
        if has_output and isinstance(sequence, Generation):
            listener.first_token_time = listener.first_token_time or now
        if sequence.finish_reason or (has_output and now - listener.last_wake_time >= WAKE_SECONDS):
            listener.last_wake_time = now
            with suppress(RuntimeError):  # A forced exit closes the loop.
                listener.loop.call_soon_threadsafe(listener.output_ready.set)
