"""`Choice`: one sequence of a request, and how much of its output has been sent to the client."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from relufy.engine.sequence import LENGTH, STOP, Generation
from relufy.engine.text.reply_parser import CallCollector, Part, Segment
from relufy.engine.text.reply_reader import ReplyReader
from relufy.server.echo import Echo, TokenLogprobs

TOOL_CALLS = "tool_calls"


class CallDelta(NamedTuple):
    position: int  # Among the reply's calls.
    name: str  # Only a call's first delta has it.
    arguments: str


@dataclass
class Delta:
    text: str = ""
    tokens: list[TokenLogprobs] = field(default_factory=list)
    calls: list[CallDelta] = field(default_factory=list)  # The model wrote them before `text`.
    finish_reason: str | None = None
    thinking: str = ""


class Choice:
    """Reads a sequence's output while the engine thread appends to it. `echo` is sent before the output."""

    def __init__(self, sequence: Generation, reader: ReplyReader, echo: Echo | None = None) -> None:
        self.sequence = sequence
        self.reader = reader
        self._echo = echo
        self._echoed = False
        self.scoring = echo.scoring if echo else None
        self.finished = False
        self._calls = CallCollector(sequence.format)
        self._sent_arguments = list[int]()  # The number of characters sent of each call's arguments.
        self._emitted_chars = 0  # The number of characters emitted so far.
        self._pending_logprobs = deque[TokenLogprobs]()  # The tokens whose log-probabilities have not been emitted yet.
        self._answering = False

    def deltas(self) -> Iterator[Delta]:
        """Yield the output that was generated since the last call."""
        sequence, reader = self.sequence, self.reader
        # Read this before the tokens, so that no token can arrive after the finish reason.
        reason = sequence.finish_reason
        if self._echo and not self._echoed:
            if not self._echo.ready:
                return
            self._echoed = True
            yield Delta(self._echo.text, self._echo.tokens())
        for token in sequence.ids[sequence.prompt_length + reader.tokens : sequence.settled]:
            index = reader.tokens
            offset = reader.length
            segments = reader.push(token)
            # Evaluation harnesses find the end of a scored prompt by counting back, so its reply lists every token.
            if sequence.top_logprobs is not None and (token not in sequence.stop_ids or self.scoring):
                self._pending_logprobs.append(
                    TokenLogprobs(token, offset, max(reader.length, offset + 1), sequence.logprobs[index])
                )
            if (delta := self._delta(segments)).text or delta.tokens or delta.thinking:
                delta.calls = self._call_deltas()
                yield delta
        if not reason:
            # Calls are converted once for all new tokens, since that takes time in proportion to their length.
            if calls := self._call_deltas():
                yield Delta(calls=calls)
        elif not self.finished:
            if sequence.error:
                raise sequence.error
            self.finished = True
            delta = self._delta(reader.flush())
            if self.scoring or (not reader.stopped and (self._answering or not reader.thinking_tokens)):
                delta.tokens += self._with_offsets(self._pending_logprobs)
            delta.calls = self._call_deltas(ended=reason == LENGTH)
            called = self._calls.calls and reason == STOP and not self._calls.unfinished(ended=True)
            delta.finish_reason = TOOL_CALLS if called else reason
            yield delta

    def whole(self) -> Delta:
        """Return the entire output of a finished sequence as one delta."""
        deltas = list(self.deltas())
        text = "".join(each.text for each in deltas)
        thinking = "".join(each.thinking for each in deltas)
        tokens = [token for each in deltas for token in each.tokens]
        calls = list[CallDelta]()
        for call in (call for each in deltas for call in each.calls):
            if call.name:
                calls.append(call)
            else:
                calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + call.arguments)
        return Delta(text, tokens, calls, deltas[-1].finish_reason, thinking)

    def _call_deltas(self, ended: bool = False) -> list[CallDelta]:
        unfinished, sent, deltas = self._calls.unfinished(ended), self._sent_arguments, []
        for position, (name, arguments) in enumerate(self._calls.calls + ([unfinished] if unfinished else [])):
            if position == len(sent):
                sent.append(len(arguments))
                deltas.append(CallDelta(position, name, arguments))
            elif len(arguments) > sent[position]:
                deltas.append(CallDelta(position, "", arguments[sent[position] :]))
                sent[position] = len(arguments)
        return deltas

    def _with_offsets(self, tokens: Iterable[TokenLogprobs]) -> list[TokenLogprobs]:
        """Count the offsets from the start of the echo, if there is one."""
        return [each._replace(offset=each.offset + len(self._echo.text)) if self._echo else each for each in tokens]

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
            delta.tokens += self._with_offsets([self._pending_logprobs.popleft()])
        return delta
