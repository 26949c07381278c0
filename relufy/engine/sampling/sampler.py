"""Samples the next token from the logits."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from relufy.engine.grammar.constraint import Constraint
from relufy.engine.sampling.logits_processors import Processor
from relufy.engine.sampling.params import SamplingParams
from relufy.errors import UserError, finite

# The seed offset between a request's choices. It is large so that they do not repeat the choices of the next seed.
SEED_STEP = 0x9E3779B97F4A7C15


def likeliest(logits: torch.Tensor) -> list[int]:
    """Return the argmax of each row, or -1 where that logit is not finite. NaN counts as the maximum."""
    if logits.is_cuda:
        highest, ids = logits.max(1)
        return ids.where(highest.isfinite(), -1).tolist()
    rows = logits.numpy()  # NumPy's argmax is ten times as fast as torch's.
    return [best if np.isfinite(row[best]) else -1 for row in rows for best in [int(row.argmax())]]


class Logprobs(NamedTuple):
    """The model's raw log-probabilities, before any logit bias, penalty, constraint or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # The most likely token ids with their log-probabilities, highest first.

    @staticmethod
    def of(logits: torch.Tensor, token: int, top: int) -> "Logprobs":
        logprobs = finite(logits).log_softmax(0)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        return Logprobs(logprobs[token].item(), list(zip(ids.tolist(), values.tolist(), strict=True)))


class Backtrack(Exception):
    """Raised when the constraint rolls back the last `tokens` tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens


class Sampler:
    """Samples the tokens of one sequence.

    Each sampler has its own random generator, so its output does not depend on the other sequences in the batch.
    `choice` is the sequence's index within its request. `stop_ids` are banned until `min_tokens` is reached.
    """

    def __init__(
        self,
        params: SamplingParams,
        usable_ids: int,
        process: Processor | None = None,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] = (),
        choice: int = 0,
    ) -> None:
        self._params = params
        self.usable_ids = usable_ids
        self._process = process
        self.constraint = constraint
        self._stop_ids = [token for token in stop_ids if token < usable_ids]
        self._counts = Counter[int]()  # How often each token occurs in the output.
        self._penalizes = bool(params.presence_penalty or params.frequency_penalty)
        adjusts = process or constraint or self._penalizes or params.logit_bias or params.min_tokens
        self.takes_likeliest = params.temperature == 0 and not adjusts
        self.generator = torch.Generator()
        seed = self.generator.seed() if params.seed is None else (int(params.seed) + choice * SEED_STEP) % 2**64
        self.generator.manual_seed(seed)

    def choose(self, earlier: list[int], logits: torch.Tensor, last: bool = False) -> int:
        """Return the next token. Call this once per token, in order. `last` says that the output ends after it."""
        scores = self._scores(earlier, finite(logits))
        constraint = self.constraint
        token = self._pick(scores)
        if constraint and not constraint.accept(token, last or token in self._stop_ids):
            if withdrawn := constraint.withdraw():
                self._counts -= Counter(earlier[-withdrawn:])
                raise Backtrack(withdrawn)
            # Resampling from the valid tokens alone follows the model's distribution, renormalized over them.
            refused = torch.from_numpy(~constraint.mask()[: len(scores)]).to(scores.device)
            if not constraint.accept(token := self._pick(scores.masked_fill(refused, -torch.inf))):
                raise _no_token()
        self._counts[token] += 1
        return token

    def release(self) -> None:
        """Free the state that only a running sequence needs. A batch keeps its finished sequences until all finish."""
        self._process = None
        self.constraint = None
        self._counts = Counter()

    def _scores(self, earlier: list[int], logits: torch.Tensor) -> torch.Tensor:
        params, counts = self._params, self._counts
        scores = (self._process(earlier, logits) if self._process else logits)[: self.usable_ids]
        if params.logit_bias:
            scores = _shifted(scores, *params.bias_arrays)
        if self._penalizes and counts:
            penalties = params.presence_penalty + params.frequency_penalty * np.fromiter(counts.values(), np.float64)
            scores = _shifted(scores, np.fromiter(counts, np.int64), -penalties)
        if params.min_tokens and counts.total() < params.min_tokens:
            scores = _shifted(scores, self._stop_ids, [-np.inf] * len(self._stop_ids))
        return scores

    def _pick(self, scores: torch.Tensor) -> int:
        return int(scores.argmax()) if self._params.temperature == 0 else self._draw(scores)

    def _draw(self, logits: torch.Tensor) -> int:
        """Sample a token, applying temperature, top-k, top-p and min-p in that order, as transformers does."""
        params = self._params
        ids = torch.arange(len(logits), device=logits.device)
        if params.top_k:
            logits, ids = logits.topk(min(params.top_k, len(logits)))
        weights = ((logits.double() - logits.max()) / params.temperature).exp_()  # The most likely token has weight 1.
        total = weights.sum().item()
        # The tokens below this floor sum to less than the mass outside the nucleus, so they need not be sorted.
        if floor := max(params.min_p, (1 - params.top_p) * total / len(weights)):
            kept = (weights >= floor).nonzero()[:, 0]
            weights, order = weights[kept].sort(descending=True, stable=True)
            ids = ids[kept[order]]
        cumulative = weights.cumsum(0)
        if not len(cumulative) or not cumulative[-1] > 0:
            raise _no_token()
        # The nucleus ends with the token that brings the cumulative probability to top_p.
        last = min(int(torch.searchsorted(cumulative, params.top_p * total)), len(cumulative) - 1)
        draw = torch.rand((), generator=self.generator, dtype=torch.float64).item() * cumulative[last]
        return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), last)])


def _shifted(scores: torch.Tensor, ids: Any, amounts: Any) -> torch.Tensor:
    index = torch.as_tensor(np.asarray(ids, np.int64), device=scores.device)
    return scores.index_add(0, index, torch.as_tensor(np.asarray(amounts), dtype=scores.dtype, device=scores.device))


def _no_token() -> UserError:
    return UserError("The model's generation config, the options and the grammar leave no token to choose.")
