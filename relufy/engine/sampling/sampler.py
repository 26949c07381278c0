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


def argmax_ids(logits: torch.Tensor) -> list[int]:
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
        processor: Processor | None = None,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] = (),
        choice: int = 0,
    ) -> None:
        self._params = params
        self.usable_ids = usable_ids
        self._processor = processor
        self.constraint = constraint
        self._stop_ids = [token for token in stop_ids if token < usable_ids]
        self._counts = Counter[int]()  # How often each token occurs in the output.
        self._has_penalties = bool(params.presence_penalty or params.frequency_penalty)
        modifies_logits = processor or constraint or self._has_penalties or params.logit_bias or params.min_tokens
        self.is_plain_greedy = params.temperature == 0 and not modifies_logits
        self.generator = torch.Generator()
        seed = self.generator.seed() if params.seed is None else (int(params.seed) + choice * SEED_STEP) % 2**64
        self.generator.manual_seed(seed)

    def choose(self, token_ids: list[int], logits: torch.Tensor, last: bool = False) -> int:
        """Return the next token. Call this once per token, in order. `last` says that the output ends after it."""
        scores = self._scores(token_ids, finite(logits))
        constraint = self.constraint
        token = self._pick(scores)
        if constraint and not constraint.accept(token, last or token in self._stop_ids):
            if rolled_back := constraint.withdraw():
                self._counts -= Counter(token_ids[-rolled_back:])
                raise Backtrack(rolled_back)
            # Resampling from the valid tokens alone follows the model's distribution, renormalized over them.
            banned = torch.from_numpy(~constraint.mask()[: len(scores)]).to(scores.device)
            if not constraint.accept(token := self._pick(scores.masked_fill(banned, -torch.inf))):
                raise _no_token_error()
        self._counts[token] += 1
        return token

    def release(self) -> None:
        """Free the state that only a running sequence needs. A batch keeps its finished sequences until all finish."""
        self._processor = None
        self.constraint = None
        self._counts = Counter()

    def _scores(self, token_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
        params, counts = self._params, self._counts
        scores = (self._processor(token_ids, logits) if self._processor else logits)[: self.usable_ids]
        if params.logit_bias:
            scores = _add_to_scores(scores, *params.bias_arrays)
        if self._has_penalties and counts:
            penalties = params.presence_penalty + params.frequency_penalty * np.fromiter(counts.values(), np.float64)
            scores = _add_to_scores(scores, np.fromiter(counts, np.int64), -penalties)
        if params.min_tokens and counts.total() < params.min_tokens:
            scores = _add_to_scores(scores, self._stop_ids, [-np.inf] * len(self._stop_ids))
        return scores

    def _pick(self, scores: torch.Tensor) -> int:
        return int(scores.argmax()) if self._params.temperature == 0 else self._sample(scores)

    def _sample(self, logits: torch.Tensor) -> int:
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
            raise _no_token_error()
        # The nucleus ends with the token that brings the cumulative probability to top_p.
        last = min(int(torch.searchsorted(cumulative, params.top_p * total)), len(cumulative) - 1)
        draw = torch.rand((), generator=self.generator, dtype=torch.float64).item() * cumulative[last]
        return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), last)])


def _add_to_scores(scores: torch.Tensor, ids: Any, amounts: Any) -> torch.Tensor:
    index = torch.as_tensor(np.asarray(ids, np.int64), device=scores.device)
    return scores.index_add(0, index, torch.as_tensor(np.asarray(amounts), dtype=scores.dtype, device=scores.device))


def _no_token_error() -> UserError:
    return UserError("The model's generation config, the options and the grammar leave no token to choose.")
