"""`ReplyReader`: turns the tokens of a reply into text segments, up to the first stop string."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from relufy.engine.text.detokenizer import Detokenizer
from relufy.engine.text.reply_parser import Part, Phase, ReplyFormat, ReplyParser, Segment
from relufy.engine.text.stop_strings import StopStrings


class ReplyReader:
    """Detokenizes and parses a reply, and applies its stop strings.

    Stop strings apply to the answer, so they never cut the thinking or the arguments of a tool call. They take effect
    only after `min_tokens`. Tokens in `hidden` are omitted like special tokens.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        form: ReplyFormat,
        stops: Sequence[str] = (),
        hidden: Collection[int] = (),
        min_tokens: int = 0,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._parser = ReplyParser(form)
        self._stops = StopStrings(stops)
        self._tags = form.tag_tokens
        self._hidden = hidden
        self._min_tokens = min_tokens
        self._stop_texts = stops
        self.tokens = self.thinking_tokens = 0
        self.length = 0  # The number of characters so far, including those that are held back.

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def push(self, token: int) -> list[Segment]:
        self.tokens = self.tokens + 1
        was_thinking = self._parser.thinking
        if token in self._tags:
            text = self._detokenizer.flush() + self._tags[token]
        else:
            text = "" if token in self._hidden else self._detokenizer.push(token)
        segments = self._parse(text)
        self.thinking_tokens += was_thinking or self._parser.thinking
        special = self._stop_texts and not text and (token in self._hidden or self._detokenizer.is_special(token))
        if special and self._stops.involves(spelling := self._detokenizer.spelling(token)):
            segments += [*self._release(), Segment(Part.SPECIAL, spelling)]
        elif self._held_text_has_stop():
            segments += self._parser.flush()
        return self._until_stop(segments)

    def flush(self) -> list[Segment]:
        return self._until_stop(self._release()) + self._stops.flush()

    def _held_text_has_stop(self) -> bool:
        """Return whether the text held back as a possible tool call contains a stop string.

        If it does, the reply ends, whether that text would have become a tool call or plain text.
        """
        answering = self._parser.phase in (Phase.ANSWER_START, Phase.TEXT) and self.tokens > self._min_tokens
        return answering and any(stop in self._parser.held.lstrip() for stop in self._stop_texts)

    def _release(self) -> list[Segment]:
        return [*self._parse(self._detokenizer.flush()), *self._parser.flush()]

    def _parse(self, text: str) -> list[Segment]:
        self.length += len(text)
        return list(self._parser.push(text))

    def _until_stop(self, segments: Iterable[Segment]) -> list[Segment]:
        passed = []
        for segment in segments:
            if self._can_stop(segment):
                passed += self._stops.push(segment)
            elif not self.stopped:
                passed += self._stops.flush()
                if segment.part is not Part.SPECIAL:
                    passed.append(segment)
        return passed

    def _can_stop(self, segment: Segment) -> bool:
        if self.tokens <= self._min_tokens or segment.part in (Part.THINKING, Part.ARGUMENTS):
            return False
        # A user may stop at the thinking end tag, but the whitespace around that tag is not part of any output.
        return segment.part is not Part.SKIPPED or segment.text.strip() in self._stop_texts
