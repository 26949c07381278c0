"""`SamplingParams`: how a request's tokens are chosen, and when it ends."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from relufy.errors import UserError, check_integer

NEW_TOKENS = 64


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int | None = None  # By default NEW_TOKENS, or in a chat the whole reply.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float | None = None  # It takes the place of the one in the model's generation config.
    seed: int | None = None
    ignore_eos: bool = False
    chat: bool = False  # The tokens are a reply, which also ends where the chat template closes a turn.

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and self.temperature >= 0):
            raise UserError(f"The temperature is {self.temperature!r}. Give 0 for greedy choice, or a positive number.")
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise UserError(f"top-p is {self.top_p!r}. Give a number above 0 and at most 1.")
        if (penalty := self.repetition_penalty) is not None and not (_is_number(penalty) and 1e-3 <= penalty <= 1e3):
            raise UserError(f"The repetition penalty is {penalty!r}. Give 0.001 to 1000, where 1 is none.")
        check_integer("top-k", self.top_k, 0)
        if self.seed is not None:
            check_integer("The seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, 0)

    def most_tokens(self, context: int) -> int:
        return (context + 1 if self.chat else NEW_TOKENS) if self.max_new_tokens is None else self.max_new_tokens


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
