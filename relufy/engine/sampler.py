"""Choosing the next token."""

import math
from numbers import Real
from typing import Any

import torch

from relufy.errors import UserError, check_integer


class Sampler:
    """`repetition_penalty` takes the place of the one in the model's generation config."""

    def __init__(
        self, temperature: float, top_p: float, top_k: int, seed: int | None, repetition_penalty: float | None = None
    ) -> None:
        if not (_is_number(temperature) and temperature >= 0):
            raise UserError(f"The temperature is {temperature!r}. Give 0 for greedy choice, or a positive number.")
        if not (_is_number(top_p) and 0 < top_p <= 1):
            raise UserError(f"top-p is {top_p!r}. Give a number above 0 and at most 1.")
        if repetition_penalty is not None and not (
            _is_number(repetition_penalty) and 1e-3 <= repetition_penalty <= 1e3
        ):
            raise UserError(f"The repetition penalty is {repetition_penalty!r}. Give 0.001 to 1000, where 1 is none.")
        check_integer("top-k", top_k, 0)
        if seed is not None:
            check_integer("The seed", seed, -(2**63), 2**64 - 1)
        self.settings = {} if repetition_penalty is None else {"repetition_penalty": repetition_penalty}
        self._temperature, self._top_p, self._top_k = temperature, top_p, top_k
        self.greedy = temperature == 0
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if seed is None else int(seed))

    def choose(self, logits: torch.Tensor) -> int:
        if self.greedy:
            return int(logits.argmax())
        ids = torch.arange(len(logits), device=logits.device)
        if self._top_k or self._top_p < 1:
            logits, ids = logits.topk(min(self._top_k or len(logits), len(logits)))
        cumulative = ((logits.double() - logits.max()) / self._temperature).softmax(0).cumsum(0)
        # The nucleus ends with the token that takes the mass to top_p.
        last = min(int(torch.searchsorted(cumulative, self._top_p)), len(cumulative) - 1)
        draw = torch.rand((), generator=self._generator, dtype=torch.float64).item() * cumulative[last]
        return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), last)])


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
