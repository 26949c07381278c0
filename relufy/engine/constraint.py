"""Constrained decoding, by llguidance: only tokens that keep the text within a grammar can be chosen."""

import json
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from relufy.errors import UserError, first_line

MOST_DEPTH, MOST_SCHEMA_CHARS = 64, 1 << 18
MOST_OBJECTS = 2000  # llguidance's time grows with the square of an object's properties.
# It follows references by recursion, and over a thousand levels overflow its stack, which kills the process. No chain
# of them is deeper than the sum of the depths at which they stand.
MOST_REFERENCE_DEPTHS = 800
# Free white space would let a model pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, lenient: bool = False) -> str:
    """Return the body of a Lark rule for JSON that fits the schema. If `lenient`, unknown keywords are passed over."""
    if not isinstance(schema, dict):
        raise UserError(f"The JSON schema is {reprlib.repr(schema)}. Give an object.")
    _check_size(schema)
    try:
        text = json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"The JSON schema is not JSON: {first_line(error)}") from error
    if len(text) > MOST_SCHEMA_CHARS:
        raise UserError(f"The JSON schema has {len(text):,} characters. It can have at most {MOST_SCHEMA_CHARS:,}.")
    return f"%json {text}"


def _check_size(schema: dict[str, Any]) -> None:
    level: list[Any] = [schema]
    objects = reference_depths = 0
    for depth in range(1, MOST_DEPTH + 1):
        objects += len(level)
        if objects > MOST_OBJECTS:
            raise UserError(f"The JSON schema is too large. It can have at most {MOST_OBJECTS:,} objects and arrays.")
        reference_depths += depth * sum("$ref" in each for each in level if isinstance(each, dict))
        values = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list | tuple)]
    if level:
        raise UserError(f"The JSON schema is nested too deeply. Its depth can be at most {MOST_DEPTH}.")
    if reference_depths > MOST_REFERENCE_DEPTHS:
        raise UserError(f"The JSON schema has too many $ref. Their depths can add up to {MOST_REFERENCE_DEPTHS}.")


class Constraint:
    """How far one sequence has come in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def masked(self, logits: torch.Tensor) -> torch.Tensor:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        return logits.masked_fill(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise UserError(f"The JSON schema cannot be enforced: {self._matcher.get_error().splitlines()[0][:300]}")


class Vocabulary:
    """The bytes that each token stands for, in the form that llguidance matches. A text ends with a `stop_id`."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self._tokens = from_tokenizer(tokenizer, eos_token=sorted(stop_ids) or None)
        except ValueError as error:
            raise UserError(f"llguidance cannot read this model's tokenizer: {first_line(error)}") from error

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def is_special(self, token: int) -> bool:
        """Return whether a grammar must name the token by its id, since no text matches it."""
        return self._tokens.is_special_token(token)

    def constraint(self, lark: str) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        grammar, limits = LLMatcher.grammar_from_lark(lark), LLParserLimits(verbose_errors=False)
        return Constraint(LLMatcher(self._tokens, grammar, log_level=0, limits=limits))
