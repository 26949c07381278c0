"""Choosing the next token."""

import numpy as np
import torch

from relufy.engine.logits_processors import Processor
from relufy.engine.sampling_params import SamplingParams
from relufy.errors import finite


def likeliest(logits: torch.Tensor) -> list[int]:
    """Return each row's likeliest id, or -1 where that logit is not finite. A NaN counts as the highest."""
    if logits.is_cuda:
        highest, ids = logits.max(1)
        return ids.where(highest.isfinite(), -1).tolist()
    rows = logits.numpy()  # NumPy's search is ten times as fast as torch's.
    return [best if np.isfinite(row[best]) else -1 for row in rows for best in [int(row.argmax())]]


class Sampler:
    """One sequence's. It has its own random numbers, so its tokens do not depend on the other sequences."""

    def __init__(self, params: SamplingParams, usable_ids: int, process: Processor | None = None) -> None:
        self._params, self._usable_ids, self._process = params, usable_ids, process
        self.takes_likeliest = params.temperature == 0 and not process
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if params.seed is None else int(params.seed))

    def choose(self, earlier: list[int], logits: torch.Tensor) -> int:
        params, logits = self._params, finite(logits)
        logits = (self._process(earlier, logits) if self._process else logits)[: self._usable_ids]
        if params.temperature == 0:
            return int(logits.argmax())
        ids = torch.arange(len(logits), device=logits.device)
        if params.top_k or params.top_p < 1:
            logits, ids = logits.topk(min(params.top_k or len(logits), len(logits)))
        cumulative = ((logits.double() - logits.max()) / params.temperature).softmax(0).cumsum(0)
        # The nucleus ends with the token that takes the mass to top_p.
        last = min(int(torch.searchsorted(cumulative, params.top_p)), len(cumulative) - 1)
        draw = torch.rand((), generator=self.generator, dtype=torch.float64).item() * cumulative[last]
        return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), last)])
