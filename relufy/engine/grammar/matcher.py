"""Matches a model's tokens against a Lark grammar for JSON, using llguidance."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from relufy.engine.grammar import escapes
from relufy.engine.grammar.document import UnenforceableSchema
from relufy.errors import UserError, first_line

# With llguidance's default limits, an object with many properties would fail in the middle of a reply. These limits are
# enough for the largest schema that relufy accepts.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 200_000,
    "step_max_items": 2_000_000,
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 1_000_000,
}


class Vocabulary:
    """Maps between token ids and their bytes."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self.tokens = from_tokenizer(tokenizer, eos_token=sorted(stop_ids) or None)
        except ValueError as error:
            raise UserError(f"llguidance cannot read this model's tokenizer: {first_line(error)}") from error
        self._bytes = [self.tokens.decode_bytes([token]) for token in range(self.tokens.vocab_size)]
        self.special = {token for token, each in tokenizer.added_tokens_decoder.items() if each.special}
        self.ids = {data: token for token, data in enumerate(self._bytes) if token not in self.special}
        self.blank = [token for token, data in enumerate(self._bytes) if not data.strip()]

    def __len__(self) -> int:
        return len(self._bytes)

    def bytes_of(self, token: int) -> bytes:
        return self._bytes[token] if token < len(self._bytes) else b""


class Matcher:
    """The parser state of one text in a grammar. Compiling may take a second, so do it off the engine thread."""

    def __init__(self, vocabulary: Vocabulary, lark: str, is_json: bool = True) -> None:
        """Escapes are canonicalized only if the text `is_json`, since other syntaxes may leave a quote unpaired."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_LIMITS)
        self._matcher = LLMatcher(vocabulary.tokens, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        self._vocabulary = vocabulary
        self._lexer = escapes.Lexer(enabled=is_json)
        self._check()

    def copy(self) -> "Matcher":
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        return duplicate

    @property
    def in_string(self) -> bool:
        return self._lexer.in_string

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._matcher.is_stopped()

    def allows(self, data: bytes) -> bool:
        if not (read := self._lexer.read(data)):
            return False
        canonical, lexer = read
        if self._valid_length(canonical) < len(canonical):
            return False
        return not lexer.escape or any(self._allows_any(canonical, each) for each in escapes.code_points(lexer.escape))

    def consume(self, data: bytes) -> bool:
        """Consume `data` if the grammar allows it, and return whether it did."""
        if not (self.allows(data) and (read := self._lexer.read(data))):
            return False
        canonical, self._lexer = read
        self._matcher.consume_tokens(self._byte_tokens(canonical))
        self._check()
        return True

    def mask(self) -> np.ndarray:
        """Return the allowed next tokens as a [vocab] bool array, for use after the sampled token was rejected."""
        vocabulary = self._vocabulary
        if self._lexer.escape:
            allowed = np.zeros(len(vocabulary), bool)
            continuations = bytes(each for each in escapes.CONTINUATIONS if self.allows(bytes([each])))
            allowed[self._byte_tokens(continuations)] = True
            return allowed
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(vocabulary)] != 0
        self._check()
        allowed[vocabulary.tokens.eos_tokens] = False
        if not self.in_string:  # Otherwise a model whose preferred token is banned would pad its JSON with whitespace.
            allowed[vocabulary.blank] = False
        return allowed

    def _allows_any(self, before: bytes, code_points: range) -> bool:
        """Return whether any of the code points may follow `before`. An invalid UTF-8 prefix rules out its range."""
        code_point = code_points.start
        while code_point < code_points.stop:
            data = escapes.spelling(code_point)
            if not (invalid := len(before + data) - self._valid_length(before + data)):
                return True
            step = 64 ** (invalid - 1) if code_point > 0x7F else 1
            code_point += step - code_point % step
        return False

    def _valid_length(self, data: bytes) -> int:
        length = self._matcher.validate_tokens(self._byte_tokens(data))
        self._check()
        return length

    def _byte_tokens(self, data: bytes) -> list[int]:
        """Return one token per byte, stopping at the first byte that has no token in the vocabulary."""
        tokens = [self._vocabulary.ids.get(data[at : at + 1], -1) for at in range(len(data))]
        return tokens[: tokens.index(-1)] if -1 in tokens else tokens

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UnenforceableSchema(self._matcher.get_error().splitlines()[0][:300])
