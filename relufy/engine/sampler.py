"""Choosing the next token."""

from typing import NamedTuple

import numpy as np
import torch

from relufy.engine.constraint import Constraint
from relufy.engine.logits_processors import Processor
from relufy.engine.sampling_params import SamplingParams
from relufy.errors import UserError, check_integer, finite


def likeliest(logits: torch.Tensor) -> list[int]:
    """Return each row's likeliest id, or -1 where that logit is not finite. A NaN counts as the highest."""
    if logits.is_cuda:
        highest, ids = logits.max(1)
        return ids.where(highest.isfinite(), -1).tolist()
    rows = logits.numpy()  # NumPy's search is ten times as fast as torch's.
    return [best if np.isfinite(row[best]) else -1 for row in rows for best in [int(row.argmax())]]


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before any bias, penalty, constraint or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # the likeliest ids, in order

    @staticmethod
    def of(logits: torch.Tensor, token: int, top: int) -> "Logprobs":
        logprobs = finite(logits).log_softmax(0)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        return Logprobs(logprobs[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True)))


class Sampler:
    """One sequence's. It has its own random numbers, so its tokens do not depend on the other sequences."""

    def __init__(
        self,
        params: SamplingParams,
        usable_ids: int,
        process: Processor | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self._params, self.usable_ids, self._process, self.constraint = params, usable_ids, process, constraint
        for token in params.logit_bias or ():
            check_integer("A token id in logit_bias", token, 0, usable_ids - 1)
        self._offsets: torch.Tensor | None = None  # The bias, less the penalties so far.
        self._chosen: set[int] = set()
        self._has_offsets = bool(params.logit_bias or params.presence_penalty or params.frequency_penalty)
        self.takes_likeliest = params.temperature == 0 and not (process or constraint or self._has_offsets)
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if params.seed is None else int(params.seed))

    def choose(self, earlier: list[int], logits: torch.Tensor) -> int:
        """Return the next token. It is called once for each, in their order."""
        params, logits = self._params, finite(logits)
        logits = (self._process(earlier, logits) if self._process else logits)[: self.usable_ids]
        if self._has_offsets:
            logits = logits + self._offsets_like(logits)
        if self.constraint:
            logits = self.constraint.masked(logits)
        token = int(logits.argmax()) if params.temperature == 0 else self._draw(logits)
        if self.constraint:
            self.constraint.advance(token)
        if self._offsets is not None:
            self._offsets[token] -= params.frequency_penalty + params.presence_penalty * (token not in self._chosen)
            self._chosen.add(token)
        return token

    def _offsets_like(self, logits: torch.Tensor) -> torch.Tensor:
        if self._offsets is None:
            self._offsets, bias = torch.zeros_like(logits), self._params.logit_bias or {}
            self._offsets[list(map(int, bias))] = logits.new_tensor(list(map(float, bias.values())))
        return self._offsets

    def _draw(self, logits: torch.Tensor) -> int:
        """The temperature comes first, then top-k, top-p and min-p, as in transformers."""
        params, ids = self._params, torch.arange(len(logits), device=logits.device)
        if params.top_k:
            logits, ids = logits.topk(min(params.top_k, len(logits)))
        weights = ((logits.double() - logits.max()) / params.temperature).exp_()  # The likeliest weighs 1.
        total = weights.sum().item()
        # Tokens under this floor cannot together fill what lies outside the nucleus, so they need no sorting.
        if floor := max(params.min_p, (1 - params.top_p) * total / len(weights)):
            kept = (weights >= floor).nonzero()[:, 0]
            weights, order = weights[kept].sort(descending=True, stable=True)
            ids = ids[kept[order]]
        cumulative = weights.cumsum(0)
        if not len(cumulative) or not cumulative[-1] > 0:
            raise UserError("The model's generation config and the constraint leave no token to choose.")
        # The nucleus ends with the token that takes the mass to top_p.
        last = min(int(torch.searchsorted(cumulative, params.top_p * total)), len(cumulative) - 1)
        draw = torch.rand((), generator=self.generator, dtype=torch.float64).item() * cumulative[last]
        return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), last)])
