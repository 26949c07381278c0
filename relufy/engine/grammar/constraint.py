"""`Constraint`: decides which tokens may come next in a reply.

The model samples without a mask, and the grammar intervenes only if the sampled token is invalid. A valid reply is
therefore never changed, even with a fixed seed. Thinking and plain text are unconstrained: a grammar applies only to a
JSON answer or a block of tool calls.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from relufy.engine.grammar.matcher import Matcher, Vocabulary
from relufy.engine.text.reply_parser import Part, Phase, ReplyFormat, ReplyParser, Segment

# When a reply must be a tool call or JSON, up to this many tokens of text may still precede a tool call.
MAX_PREAMBLE_TOKENS = 64


@dataclass(frozen=True)
class Grammars:
    """The compiled grammars of a request. Its sequences copy them on demand."""

    vocabulary: Vocabulary
    answer: Matcher | None = None
    calls: Matcher | None = None
    parallel: bool = False  # Whether more blocks of tool calls may follow the first.


class Constraint:
    """The constrained decoding state of one sequence.

    Text is a valid preamble only if a tool call follows it, so its tokens are `tentative` until then. If no call
    follows, they are rolled back and the grammar is enforced from the start of the answer.
    """

    def __init__(self, grammars: Grammars, form: ReplyFormat, stop_ids: Collection[int]) -> None:
        self._grammars = grammars
        self._reply_format = form
        self._stop_ids = stop_ids
        self._vocabulary = grammars.vocabulary
        self._parser = ReplyParser(form)
        # The grammar that the reply must enter. It becomes None once a tool call or the answer has begun.
        self._required = grammars.calls if form.must_call else grammars.answer
        self._matcher: Matcher | None = None
        self._answering = self.complete = False
        self._checkpoint = self._parser
        self._tentative_text = ""
        self.tentative = 0

    def accept(self, token: int, last: bool = False) -> bool:
        """Consume the token and return True if it is valid. `last` says that the reply ends with this token.

        After a rejection, call `withdraw`. If that rolls back nothing, sample another token from `mask`.
        """
        if token in self._stop_ids:
            self.complete = bool(self._matcher and self._matcher.may_end)
            return self.complete if self._matcher else not self._required or self._enforce_required()
        text = self._text_of(token)
        parser = copy.copy(self._parser)
        segments = parser.push(text)
        if self._matcher:
            return bool(text) and self._advance(self._matcher, text, parser)
        if parser.calling or parser.blocks > self._parser.blocks:
            return self._begin_calls(segments, parser)
        if self._required and not parser.thinking:
            return self._before_required(segments, parser, last)
        self._parser = parser
        self._checkpoint = parser
        self._tentative_text = ""
        self.tentative = 0
        return True

    def withdraw(self) -> int:
        """Return the number of earlier tokens that must be rolled back after a rejection."""
        count = self.tentative
        self.tentative = 0
        return count

    def mask(self) -> np.ndarray:
        """Return the tokens that may be sampled after a rejection, as a [vocab] bool array."""
        vocabulary = self._vocabulary
        matcher = self._matcher
        if not matcher:
            allowed = np.zeros(len(vocabulary), bool)
            allowed[self._token_to_end_thinking()] = True
            return allowed
        allowed = matcher.mask()
        for token, tag in self._reply_format.tag_tokens.items():
            if not matcher.in_string and matcher.allows(data := tag.encode()):
                # The model knows the tag as a single token, so do not let it spell the tag in pieces.
                starts = (data[:end] for end in range(1, len(data)))
                allowed[[vocabulary.ids[each] for each in starts if each in vocabulary.ids]] = False
                allowed[token] = True
        allowed[[token for token in self._stop_ids if token < len(allowed)]] = matcher.may_end
        return allowed

    def _advance(self, matcher: Matcher, text: str, parser: ReplyParser) -> bool:
        ends_block = parser.blocks > self._parser.blocks and not self._answering
        if ends_block:  # The token may extend past the end of the block.
            text = text[: len(text) - parser.after_block]
        if (ends_block and parser.calling) or not matcher.consume(_bytes(text)):
            return False
        self._parser = parser
        self._matcher = None if ends_block else matcher
        self._required = None
        self.tentative = 0
        self.complete = not self._grammars.parallel if ends_block else matcher.must_end
        return True

    def _begin_calls(self, segments: tuple[Segment, ...], parser: ReplyParser) -> bool:
        assert self._grammars.calls
        start = next(at for at, each in enumerate(segments) if each.part in (Part.MARKUP, Part.ARGUMENTS))
        matcher = self._grammars.calls.copy()
        if self._advance(matcher, "".join(each.text for each in segments[start:]) + parser.held, parser):
            return True
        matcher.consume(_bytes(self._parser.held))  # Keep the part of the call that came before this token.
        self._matcher = matcher
        self._required = None
        self.tentative = 0
        return False

    def _before_required(self, segments: tuple[Segment, ...], parser: ReplyParser, last: bool) -> bool:
        text = self._tentative_text + "".join(each.text for each in segments if each.part is Part.TEXT)
        may_call = self._grammars.calls and not (self._reply_format.calls and self._reply_format.calls.bare)
        if parser.phase is Phase.JSON or (parser.phase is Phase.TEXT and not may_call):
            answer = self._grammars.answer
            self._answering = bool(answer and self._advance(answer.copy(), text + parser.held, parser))
            return self._answering or self._enforce_required()
        if self._parser.thinking:
            # This text could not be rolled back without also removing the thinking end tag.
            if (text + parser.held).strip():
                return False
            self._parser = self._checkpoint = parser
            return True
        if not (self._reply_format.must_call or text or parser.held) and any(each.text.strip() for each in segments):
            # The tag or header that opens an answer stays, even if the answer itself is rolled back.
            self._parser, self._checkpoint, self.tentative = parser, parser, 0
            return True
        if last or self.tentative >= MAX_PREAMBLE_TOKENS:
            return self._enforce_required()
        self._parser = parser
        self._tentative_text = text
        self.tentative = self.tentative + 1
        return True

    def _enforce_required(self) -> bool:
        """Enforce the required grammar from the start of the answer, once thinking has ended. Always return False."""
        if self._required and not self._parser.thinking:
            self._parser = self._checkpoint
            self._matcher = self._required.copy()
            self._answering = not self._reply_format.must_call
        return False

    def _token_to_end_thinking(self) -> int:
        assert self._reply_format.thinking
        rest = self._reply_format.thinking.end.removeprefix(self._parser.held.lstrip()).encode()
        ids = {tag.encode(): token for token, tag in self._reply_format.tag_tokens.items()}
        starts = (rest[:end] for end in range(len(rest), 0, -1))
        return next(token for each in starts if (token := ids.get(each, self._vocabulary.ids.get(each))) is not None)

    def _text_of(self, token: int) -> str:
        """Return a token's text. The bytes of an incomplete character are preserved as lone surrogates."""
        if token in self._vocabulary.special:
            return self._reply_format.tag_tokens.get(token, "")
        return self._vocabulary.bytes_of(token).decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
