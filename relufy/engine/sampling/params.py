"""`SamplingParams`: how a request's tokens are sampled and when generation stops."""

import math
import os
import reprlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from relufy.errors import UserError, check_integer

NEW_TOKENS = 64
MAX_STOPS = 64
MAX_STOP_CHARS = 1000
LOOKUP, OFF = "lookup", "off"


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int | None = None  # Defaults to NEW_TOKENS, or to no limit in a chat or with a JSON schema.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    _: KW_ONLY
    min_p: float = 0.0
    repetition_penalty: float | None = None  # Overrides the value in the model's generation config.
    repetition_window: int | None = None  # The repetition penalty applies only to this many recent tokens.
    presence_penalty: float = 0.0  # The presence and frequency penalties count output tokens, not the prompt.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    json_schema: dict[str, Any] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()  # These end the sequence just like the model's own stop tokens.
    min_tokens: int = 0  # Stop tokens and stop strings take effect only after this many tokens.
    seed: int | None = None
    ignore_eos: bool = False
    chat: bool = False  # The output is a chat reply, so it also stops at the template's end-of-turn token.
    thinking: bool | None = None  # Whether a reply may start with thinking. By default, the chat template decides.
    speculate: str | os.PathLike[str] | None = None  # LOOKUP, OFF or a draft model. Defaults to LOOKUP on a CPU.

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and self.temperature >= 0):
            raise UserError(
                f"The temperature is {self.temperature!r}. Give 0 for greedy decoding, or a positive number."
            )
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise UserError(f"top-p is {self.top_p!r}. Give a number above 0 and at most 1.")
        if (penalty := self.repetition_penalty) is not None and not (_is_number(penalty) and 1e-3 <= penalty <= 1e3):
            raise UserError(f"The repetition penalty is {penalty!r}. Give 0.001 to 1000, where 1 disables it.")
        _check_range("min-p", self.min_p, 0, 1)
        _check_range("The presence penalty", self.presence_penalty, -2, 2)
        _check_range("The frequency penalty", self.frequency_penalty, -2, 2)
        check_integer("top-k", self.top_k, 0)
        if self.seed is not None:
            check_integer("The seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, 0)
        if not isinstance(self.logit_bias, Mapping | None):
            raise UserError(f"logit_bias is {reprlib.repr(self.logit_bias)}. Give a dict from token ids to numbers.")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("A token id in logit_bias", token, 0, 2**31)
            _check_range("A value of logit_bias", bias, -100, 100)
        listed = isinstance(self.stop, str | list | tuple | None) and len(self.stops) <= MAX_STOPS
        if not (listed and all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_CHARS for each in self.stops)):
            wanted = f"up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARS:,} characters"
            raise UserError(f"stop is {reprlib.repr(self.stop)}. Give {wanted}.")
        if self.repetition_window is not None:
            check_integer("repetition_window", self.repetition_window, 0)
        check_integer("min_tokens", self.min_tokens, 0)
        if not isinstance(self.stop_token_ids, list | tuple):
            raise UserError(f"stop_token_ids is {reprlib.repr(self.stop_token_ids)}. Give a list of token ids.")
        for token in self.stop_token_ids:
            check_integer("A token id in stop_token_ids", token, 0)
        if not isinstance(self.thinking, bool | None):
            raise UserError(f"thinking is {reprlib.repr(self.thinking)}. Give True or False.")
        if not isinstance(self.speculate, str | os.PathLike | None) or self.speculate == "":
            raise UserError(f"speculate is {self.speculate!r}. Give '{LOOKUP}', '{OFF}' or a draft model.")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @cached_property
    def bias_arrays(self) -> tuple["array[int]", "array[float]"]:
        """The token ids and values of `logit_bias`, shared by all sequences that use these parameters."""
        bias = self.logit_bias or {}
        return array("q", map(int, bias)), array("f", map(float, bias.values()))

    def token_limit(self, context: int) -> int:
        """Return the limit on output tokens, given the model's context length."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        return context + 1 if self.chat or self.json_schema is not None else NEW_TOKENS


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _check_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not (_is_number(value) and minimum <= value <= maximum):
        raise UserError(f"{name} is {reprlib.repr(value)}. Give a number from {minimum} to {maximum}.")
