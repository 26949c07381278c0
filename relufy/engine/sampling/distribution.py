"""Draws a token from each row of scores, after temperature, top-k, top-p and min-p, in the order of transformers.

Each filter is a cutoff on the scores, so tied tokens are kept or dropped together. The draw inverts the cumulative
distribution in the order of token ids, with integer weights, whose sums are exact. A row's token therefore depends
neither on the other rows nor on how a device orders its ties and additions. Nothing here waits for a GPU.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from relufy.engine.sampling.params import SamplingParams
from relufy.engine.transfer import upload

TOP_WEIGHT = 2.0**40  # The weight of the most likely token. The sum over any vocabulary fits in int64.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30  # Scores are scaled in fp32.
SEARCH_BLOCK = 512


def draw(
    scores: torch.Tensor, highest: torch.Tensor, params: Sequence[SamplingParams], uniforms: Sequence[float]
) -> torch.Tensor:
    """Return a token id for each row of `scores`, given the row's maximum and a random number in [0, 1).

    A row whose maximum is not finite gets an arbitrary id inside the vocabulary.
    """
    vocab = scores.shape[1]
    top_ks = [each.top_k if each.top_k < vocab else 0 for each in params]
    max_top_k = max(top_ks)
    columns: list[np.ndarray] = [
        np.array([min(max(each.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE) for each in params], np.float32),
        np.array([top_k - 1 if top_k else max_top_k for top_k in top_ks], np.int64),
        np.array([each.top_p for each in params], np.float64),
        np.array([math.log(each.min_p) if each.min_p else -math.inf for each in params], np.float32),
        np.array(uniforms, np.float64),
    ]
    temperature, last_rank, top_p, log_min_p, uniform = upload([each[:, None] for each in columns], scores.device)

    def scaled(values: torch.Tensor) -> torch.Tensor:
        return (values - highest[:, None]).div_(temperature)

    candidates = _Candidates(scores)
    if max_top_k:
        top = candidates.top(max_top_k)
        candidates.keep_from(_score_at(top, last_rank))
    candidates.scores = scaled(candidates.scores)
    if any(each.top_p < 1 for each in params):
        total = _weights(candidates.scores).sum(1, keepdim=True)
        if any(each.top_p < 1 and not top_k for each, top_k in zip(params, top_ks, strict=True)):
            # The tokens below this floor sum to less than the mass outside the nucleus.
            ranked = candidates.ranked(floor=((1 - top_p) * total / (TOP_WEIGHT * vocab)).log().float())
        else:
            ranked = scaled(top)
        # The nucleus ends with the token that takes the cumulative probability past top_p.
        candidates.keep_from(_score_at(ranked, _search(_weights(ranked), (top_p * total).long())))
    if any(each.min_p for each in params):
        candidates.keep_from(log_min_p)
    weights = _weights(candidates.scores)
    return candidates.ids_at(_search(weights, (uniform * weights.sum(1, keepdim=True)).long()))


class _Candidates:
    """The scores of the tokens that may still be drawn, [rows, tokens].

    A single row on a CPU shrinks as tokens are dropped, which saves most of the work. Otherwise dropped tokens are
    masked, because a GPU would have to synchronize to learn the new size.
    """

    def __init__(self, scores: torch.Tensor) -> None:
        self.scores = scores
        self._shrinks = len(scores) == 1 and not scores.is_cuda
        self._ids: np.ndarray | None = None

    def keep_from(self, cutoff: torch.Tensor) -> None:
        if self._shrinks:
            self._shrink(self.scores.numpy()[0], cutoff.item())
        else:
            self.scores = self.scores.masked_fill(self.scores < cutoff, -math.inf)

    def top(self, count: int) -> torch.Tensor:
        """Return the `count` highest scores in descending order. Lower ones may be dropped first."""
        if self._shrinks:
            # Each of `count` parts has a maximum, so at least `count` scores reach the lowest of those maxima.
            row = self.scores.numpy()[0]
            self._shrink(row, row[: len(row) // count * count].reshape(count, -1).max(1).min())
        return self.scores.topk(count).values

    def ranked(self, floor: torch.Tensor) -> torch.Tensor:
        """Return the scores in descending order. Those below `floor` may be dropped first."""
        if not self._shrinks:
            return self.scores.sort(descending=True).values
        self.keep_from(floor)
        return torch.from_numpy(-np.sort(-self.scores.numpy()))  # Unlike torch, NumPy sorts without the indices.

    def ids_at(self, columns: torch.Tensor) -> torch.Tensor:
        if self._ids is None:
            return columns[:, 0].clamp(max=self.scores.shape[1] - 1)
        return torch.from_numpy(self._ids.take(columns.numpy()[0], mode="clip"))

    def _shrink(self, row: np.ndarray, cutoff: float) -> None:
        # torch is several times slower than NumPy on masks. This comparison keeps NaN, so the row is never empty.
        (kept,) = (~(row < cutoff)).nonzero()
        if len(kept) < len(row):
            self.scores = torch.from_numpy(row[kept][None])
            self._ids = kept if self._ids is None else self._ids[kept]


def _weights(scores: torch.Tensor) -> torch.Tensor:
    return scores.exp().mul_(TOP_WEIGHT).long()


def _score_at(ranked: torch.Tensor, rank: torch.Tensor) -> torch.Tensor:
    """Return each row's score at that rank. Past the last rank it is -inf, a cutoff that drops nothing."""
    return functional.pad(ranked, (0, 1), value=-math.inf).gather(1, rank.clamp(max=ranked.shape[1]))


def _search(weights: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return each row's first column whose cumulative weight exceeds `target`, or one beyond the last if none does.

    A cumulative sum along a whole vocabulary is largely serial, so this finds the right block first.
    """
    if weights.shape[1] <= SEARCH_BLOCK:
        return torch.searchsorted(weights.cumsum(1), target, right=True)
    blocks = functional.pad(weights, (0, -weights.shape[1] % SEARCH_BLOCK)).unflatten(1, (-1, SEARCH_BLOCK))
    sums = blocks.sum(2)
    ends = sums.cumsum(1)
    block = torch.searchsorted(ends, target, right=True).clamp_(max=ends.shape[1] - 1)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, SEARCH_BLOCK))[:, 0]
    return _search(inside, target - (ends - sums).gather(1, block)).add_(block, alpha=SEARCH_BLOCK)
