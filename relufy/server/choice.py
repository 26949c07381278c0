"""`Choice`: one of a request's sequences, and how much of it has gone to the client."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from relufy.engine.detokenizer import Detokenizer, StopStrings
from relufy.engine.sampler import Logprobs
from relufy.engine.sequence import STOP, Generation
from relufy.server.tools import Call, CallFormat

TOOL_CALLS = "tool_calls"


class Scored(NamedTuple):
    token: int
    offset: int  # of its first character in the text
    logprobs: Logprobs


@dataclass
class Delta:
    text: str = ""
    tokens: list[Scored] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None


class CallReader:
    """Passes on the text before a reply's calls, and keeps those until the reply has ended."""

    def __init__(self, form: CallFormat, names: Collection[str], anywhere: bool) -> None:
        self._form, self._names = form, names
        self._marker = StopStrings([form.marker]) if anywhere and form.marker else None
        self._start: str | None = ""  # Without a marker: the reply, for as long as it may be a call.

    def push(self, piece: str) -> str:
        if self._marker:
            return self._marker.push(piece)
        if self._start is None:
            return piece
        self._start += piece
        begun, head = (re.sub(r"\s", "", each) for each in (self._start, self._form.head))
        if head.startswith(begun) or begun.startswith(head):
            return ""
        piece, self._start = self._start, None
        return piece

    def finish(self) -> tuple[str, list[Call]]:
        held = self._marker.held if self._marker else self._start or ""
        return ("", calls) if (calls := self._form.parse(held, self._names)) else (held, [])


class Choice:
    """The engine's thread adds to the sequence while this reads it. The `echo` goes before its text."""

    def __init__(
        self, sequence: Generation, detokenizer: Detokenizer, reader: CallReader | None = None, echo: str = ""
    ) -> None:
        self.sequence, self._detokenizer, self._reader, self._echo = sequence, detokenizer, reader, echo
        self.tokens_read, self.finished = 0, False
        self._passed, self._scored = 0, deque[Scored]()  # the characters given out, and the tokens that are not yet

    def deltas(self) -> Iterator[Delta]:
        """Yield what is new since the last call."""
        sequence, reason = self.sequence, self.sequence.finish_reason  # It is read first, so that no token follows it.
        if self._echo:
            yield Delta(self._echo)
            self._echo = ""
        for token in sequence.ids[sequence.prompt_length + self.tokens_read :]:
            if sequence.top_logprobs is not None and token not in sequence.stop_ids:
                self._scored.append(Scored(token, self._detokenizer.length, sequence.logprobs[self.tokens_read]))
            self.tokens_read += 1
            if (delta := self._delta(self._detokenizer.push(token))).text or delta.tokens:
                yield delta
        if reason and not self.finished:
            if sequence.error:
                raise sequence.error
            self.finished, delta = True, self._delta(self._detokenizer.flush())
            delta.tokens += [] if self._detokenizer.stopped else self._scored
            text, delta.calls = self._reader.finish() if self._reader else ("", [])
            delta.text, delta.finish_reason = (
                delta.text + text,
                TOOL_CALLS if delta.calls and reason == STOP else reason,
            )
            yield delta

    def whole(self) -> Delta:
        """Return all of a sequence that has finished."""
        deltas = list(self.deltas())
        tokens = [token for each in deltas for token in each.tokens]
        return Delta("".join(each.text for each in deltas), tokens, deltas[-1].calls, deltas[-1].finish_reason)

    def _delta(self, piece: str) -> Delta:
        """A token's log-probability goes with its first character, so those of a stop string never go."""
        self._passed += len(piece)
        delta = Delta(self._reader.push(piece) if self._reader else piece)
        while self._scored and self._scored[0].offset < self._passed:
            delta.tokens.append(self._scored.popleft())
        return delta
