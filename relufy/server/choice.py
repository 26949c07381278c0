"""`Choice`: one sequence of a request, and how much of its output has been sent to the client."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from relufy.engine.sampling.batched import Logprobs
from relufy.engine.sequence import LENGTH, STOP, Generation
from relufy.engine.text.reply_parser import Call, CallCollector, Part, Segment
from relufy.engine.text.reply_reader import ReplyReader

TOOL_CALLS = "tool_calls"


class TokenLogprobs(NamedTuple):
    token: int
    offset: int  # The index of the token's first character in the text.
    end: int  # The index just past its last character.
    logprobs: Logprobs


@dataclass
class Delta:
    text: str = ""
    tokens: list[TokenLogprobs] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    thinking: str = ""


class Choice:
    """Reads a sequence's output while the engine thread appends to it. `echo` is sent before the output."""

    def __init__(self, sequence: Generation, reader: ReplyReader, echo: str = "") -> None:
        self.sequence = sequence
        self.reader = reader
        self._echo = echo
        self.finished = False
        self._calls = CallCollector(sequence.format)
        self._emitted_chars = 0  # The number of characters emitted so far.
        self._pending_logprobs = deque[TokenLogprobs]()  # The tokens whose log-probabilities have not been emitted yet.
        self._answering = False

    def deltas(self) -> Iterator[Delta]:
        """Yield the output that was generated since the last call."""
        sequence, reader = self.sequence, self.reader
        # Read this before the tokens, so that no token can arrive after the finish reason.
        reason = sequence.finish_reason
        if self._echo:
            yield Delta(self._echo)
            self._echo = ""
        for token in sequence.ids[sequence.prompt_length + reader.tokens : sequence.settled]:
            index = reader.tokens
            offset = reader.length
            segments = reader.push(token)
            if sequence.top_logprobs is not None and token not in sequence.stop_ids:
                self._pending_logprobs.append(
                    TokenLogprobs(token, offset, max(reader.length, offset + 1), sequence.logprobs[index])
                )
            if (delta := self._delta(segments)).text or delta.tokens or delta.thinking:
                yield delta
        if reason and not self.finished:
            if sequence.error:
                raise sequence.error
            self.finished = True
            delta = self._delta(reader.flush())
            truncated_call = self._calls.unfinished
            if not reader.stopped and (self._answering or not reader.thinking_tokens):
                delta.tokens += self._pending_logprobs
            delta.calls = self._calls.calls + ([truncated_call] if truncated_call and reason == LENGTH else [])
            delta.finish_reason = TOOL_CALLS if delta.calls and reason == STOP and not truncated_call else reason
            yield delta

    def whole(self) -> Delta:
        """Return the entire output of a finished sequence as one delta."""
        deltas = list(self.deltas())
        text = "".join(each.text for each in deltas)
        thinking = "".join(each.thinking for each in deltas)
        tokens = [token for each in deltas for token in each.tokens]
        return Delta(text, tokens, deltas[-1].calls, deltas[-1].finish_reason, thinking)

    def _delta(self, segments: list[Segment]) -> Delta:
        """Build the delta for `segments`.

        A token's log-probability is sent with its first character in the answer, so the log-probabilities of thinking
        tokens and stop strings are never sent.
        """
        delta = Delta()
        for segment in segments:
            if not self._answering and segment.part not in (Part.THINKING, Part.SKIPPED):
                self._answering = True
                self._pending_logprobs = deque(
                    each for each in self._pending_logprobs if each.end > self._emitted_chars
                )
            self._emitted_chars += len(segment.text)
            self._calls.add(segment)
            delta.text += segment.text * (segment.part is Part.TEXT)
            delta.thinking += segment.text * (segment.part is Part.THINKING)
        while self._answering and self._pending_logprobs and self._pending_logprobs[0].offset < self._emitted_chars:
            delta.tokens.append(self._pending_logprobs.popleft())
        return delta
