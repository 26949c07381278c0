"""`Constraint`: which tokens a reply may go on with.

The model chooses freely, and a grammar steps in only where that choice is invalid. So a valid reply is never changed,
under a seed either. Thinking and text are free, and a grammar holds only a JSON answer or a block of calls.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from relufy.engine.grammar.matcher import Matcher, Vocabulary
from relufy.engine.text.reply_parser import Part, Phase, ReplyFormat, ReplyParser, Segment

# Where a reply must be a call or JSON, text may still lead up to a call, for this many tokens.
MAX_PREAMBLE_TOKENS = 64


@dataclass(frozen=True)
class Grammars:
    """A request's compiled grammars, which its sequences copy as they need them."""

    vocabulary: Vocabulary
    answer: Matcher | None = None
    calls: Matcher | None = None
    parallel: bool = False  # Further blocks of calls may follow the first.


class Constraint:
    """One sequence's.

    Whether text is a valid preamble shows only if a call follows. Until then its tokens are `tentative`. If no call
    comes, they are withdrawn, and the reply is held to its grammar from the start of the answer.
    """

    def __init__(self, grammars: Grammars, form: ReplyFormat, stop_ids: Collection[int]) -> None:
        self._grammars, self._format, self._stop_ids = grammars, form, stop_ids
        self._vocabulary, self._parser = grammars.vocabulary, ReplyParser(form)
        self._required = grammars.calls if form.must_call else grammars.answer  # until the reply has begun either
        self._matcher: Matcher | None = None
        self._answering = self.complete = False
        self._checkpoint, self._tentative_text, self.tentative = self._parser, "", 0

    def accept(self, token: int, last: bool = False) -> bool:
        """Take the token if it is valid. Otherwise `withdraw`, or choose another from `mask`.

        `last` tells that the reply ends with it.
        """
        if token in self._stop_ids:
            self.complete = bool(self._matcher and self._matcher.may_end)
            return self.complete if self._matcher else not self._required or self._refuse()
        text, parser = self._text_of(token), copy.copy(self._parser)
        segments = parser.push(text)
        if self._matcher:
            return bool(text) and self._advance(self._matcher, text, parser)
        if parser.calling or parser.blocks > self._parser.blocks:
            return self._begin_calls(segments, parser)
        if self._required and not parser.thinking:
            return self._before_required(segments, parser, last)
        self._parser, self._checkpoint, self._tentative_text, self.tentative = parser, parser, "", 0
        return True

    def withdraw(self) -> int:
        """Return how many of the earlier tokens a refusal has made void."""
        count, self.tentative = self.tentative, 0
        return count

    def mask(self) -> np.ndarray:
        """Return the tokens to choose from after a refusal, [vocab] in bool."""
        vocabulary, matcher = self._vocabulary, self._matcher
        if not matcher:
            allowed = np.zeros(len(vocabulary), bool)
            allowed[self._token_to_end_thinking()] = True
            return allowed
        allowed = matcher.mask()
        for token, tag in self._format.tag_tokens.items():
            if not matcher.in_string and matcher.allows(data := tag.encode()):
                # The model knows the tag as one token, and should not be left to spell it.
                starts = (data[:end] for end in range(1, len(data)))
                allowed[[vocabulary.ids[each] for each in starts if each in vocabulary.ids]] = False
                allowed[token] = True
        allowed[[token for token in self._stop_ids if token < len(allowed)]] = matcher.may_end
        return allowed

    def _advance(self, matcher: Matcher, text: str, parser: ReplyParser) -> bool:
        ends_block = parser.blocks > self._parser.blocks and not self._answering
        if ends_block:  # The token may run on past the block.
            text = text[: len(text) - parser.after_block]
        if (ends_block and parser.calling) or not matcher.consume(_bytes(text)):
            return False
        self._parser, self._matcher = parser, None if ends_block else matcher
        self._required, self.tentative = None, 0
        self.complete = not self._grammars.parallel if ends_block else matcher.must_end
        return True

    def _begin_calls(self, segments: tuple[Segment, ...], parser: ReplyParser) -> bool:
        assert self._grammars.calls
        start = next(at for at, each in enumerate(segments) if each.part in (Part.MARKUP, Part.ARGUMENTS))
        matcher = self._grammars.calls.copy()
        if self._advance(matcher, "".join(each.text for each in segments[start:]) + parser.held, parser):
            return True
        matcher.consume(_bytes(self._parser.held))  # The call stands as far as it came before this token.
        self._matcher, self._required, self.tentative = matcher, None, 0
        return False

    def _before_required(self, segments: tuple[Segment, ...], parser: ReplyParser, last: bool) -> bool:
        text = self._tentative_text + "".join(each.text for each in segments if each.part is Part.TEXT)
        may_call = self._grammars.calls and not (self._format.calls and self._format.calls.bare)
        if parser.phase is Phase.JSON or (parser.phase is Phase.TEXT and not may_call):
            answer = self._grammars.answer
            self._answering = bool(answer and self._advance(answer.copy(), text + parser.held, parser))
            return self._answering or self._refuse()
        if self._parser.thinking:
            if (text + parser.held).strip():  # It could not be withdrawn without the end of the thinking.
                return False
            self._parser = self._checkpoint = parser
            return True
        if last or self.tentative >= MAX_PREAMBLE_TOKENS:
            return self._refuse()
        self._parser, self._tentative_text, self.tentative = parser, text, self.tentative + 1
        return True

    def _refuse(self) -> bool:
        """Hold the reply to what is required from the start of its answer. Thinking must end first."""
        if self._required and not self._parser.thinking:
            self._parser, self._matcher = self._checkpoint, self._required.copy()
            self._answering = not self._format.must_call
        return False

    def _token_to_end_thinking(self) -> int:
        assert self._format.thinking
        rest = self._format.thinking.end.removeprefix(self._parser.held.lstrip()).encode()
        ids = {tag.encode(): token for token, tag in self._format.tag_tokens.items()}
        starts = (rest[:end] for end in range(len(rest), 0, -1))
        return next(token for each in starts if (token := ids.get(each, self._vocabulary.ids.get(each))) is not None)

    def _text_of(self, token: int) -> str:
        """Part of a character stays as it is, in lone surrogates."""
        if token in self._vocabulary.special:
            return self._format.tag_tokens.get(token, "")
        return self._vocabulary.bytes_of(token).decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
