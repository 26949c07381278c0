"""Picks the next token for many rows of logits at once, on their device, with one host synchronization."""

import math
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch

from relufy.engine.sampling.distribution import draw
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.transfer import download, upload

NOT_FINITE, NO_TOKEN = -1, -2  # These stand in for a token id if the logits are not finite, or every token is banned.
MAX_ROWS = 64  # Rows are sampled in groups of this size, which bounds the memory that sorting them takes.
GREEDY = SamplingParams()


class Edit(Enum):
    """The changes to the scores of single tokens, in the order in which they apply."""

    REPETITION = auto()  # Divides a positive score and multiplies a negative one. The others are added.
    BIAS = auto()
    PENALTY = auto()
    BAN = auto()


class Row(NamedTuple):
    """How to pick a token from one row of logits."""

    params: SamplingParams
    uniform: float  # A random number in [0, 1).
    # Token ids with their amounts. Only a repetition or a ban may list an id twice, since a GPU adds in any order.
    edits: Mapping[Edit, tuple[np.ndarray, np.ndarray | float]]
    processor: Callable[[torch.Tensor], torch.Tensor] | None = None  # Runs on the host, before the edits.
    allowed: np.ndarray | None = None  # A grammar's mask, [vocab] in bool.
    top_logprobs: int | None = None


class Logprobs(NamedTuple):
    """The model's raw log-probabilities, before any logit bias, penalty, constraint or temperature."""

    chosen: float
    top: list[tuple[int, float]]  # The most likely token ids with their log-probabilities, highest first.


class Pick(NamedTuple):
    token: int
    logprobs: Logprobs | None = None
    uniform: float | None = None  # The random number of its `Row`. A plain argmax has none.


def pick_tokens(logits: torch.Tensor, usable_ids: int, rows: Mapping[int, Row]) -> list[Pick]:
    """Return a pick for each row of `logits`: as its entry in `rows` says, or else the plain argmax."""
    if not (count := logits.shape[0]):
        return []
    indices = sorted(rows)
    groups = [indices[start : start + MAX_ROWS] for start in range(0, len(indices), MAX_ROWS)]
    tensors = list(_argmax(logits[:, :usable_ids])) if len(rows) < count else []
    for group in groups:
        tensors += _sample(_select(logits, group), usable_ids, [rows[index] for index in group])
    results = iter([each.tolist() for each in download(tensors)])
    picks = _read_argmax(results) if len(rows) < count else count * [Pick(NO_TOKEN)]
    for group in groups:
        for index, pick in zip(group, _read_picks(results, [rows[index] for index in group]), strict=True):
            picks[index] = pick
    return picks


def _select(logits: torch.Tensor, indices: list[int]) -> torch.Tensor:
    if indices[-1] - indices[0] == len(indices) - 1:
        return logits[indices[0] : indices[-1] + 1]
    return logits.index_select(0, upload([np.array(indices, np.int64)], logits.device)[0])


def _argmax(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's maximum and its first column. NaN counts as the maximum."""
    if scores.is_cuda:
        return scores.max(1)
    rows = scores.numpy()  # NumPy's argmax is ten times as fast as torch's, but copies rows that are not contiguous.
    highest, ids = np.empty(len(rows), rows.dtype), np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        ids[index] = best = rows[index].argmax()
        highest[index] = rows[index, best]
    return torch.from_numpy(highest), torch.from_numpy(ids)


def _read_argmax(results: Iterator[list]) -> list[Pick]:
    pairs = zip(next(results), next(results), strict=True)
    return [Pick(token if math.isfinite(highest) else NOT_FINITE) for highest, token in pairs]


def _sample(logits: torch.Tensor, usable_ids: int, rows: list[Row]) -> list[torch.Tensor]:
    """Queue the work for these rows on the device, and return the tensors that `_read_picks` reads."""
    scores = _scores(logits, usable_ids, rows)
    highest, tokens = _argmax(scores)
    if any(sampled := [row.params.temperature > 0 for row in rows]):
        # A greedy row's draw is discarded, so its filters should cause no work.
        params = [row.params if row.params.temperature else GREEDY for row in rows]
        drawn = draw(scores, highest, params, [row.uniform for row in rows])
        tokens = drawn if all(sampled) else drawn.where(upload([np.array(sampled)], logits.device)[0], tokens)
    results = [tokens, highest, logits.sum(1)]  # A sum is finite only if all of its terms are.
    if (count := _logprob_count(rows)) is not None:
        logprobs = logits[:, :usable_ids].log_softmax(1)
        results += [logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(count, usable_ids))]
    return results


def _read_picks(results: Iterator[list], rows: list[Row]) -> list[Pick]:
    tokens, highest, sums = next(results), next(results), next(results)
    if _logprob_count(rows) is not None:
        chosen, top_values, top_ids = next(results), next(results), next(results)
    picks = []
    for index, row in enumerate(rows):
        token, logprobs = tokens[index], None
        if not math.isfinite(sums[index]):
            token = NOT_FINITE
        elif not (math.isfinite(highest[index]) if row.params.temperature else highest[index] > -math.inf):
            token = NO_TOKEN
        if row.top_logprobs is not None:
            top = list(zip(top_ids[index], top_values[index], strict=True))
            logprobs = Logprobs(chosen[index], top[: row.top_logprobs])
        picks.append(Pick(token, logprobs, row.uniform))
    return picks


def _logprob_count(rows: list[Row]) -> int | None:
    return max((row.top_logprobs for row in rows if row.top_logprobs is not None), default=None)


def _scores(logits: torch.Tensor, usable_ids: int, rows: list[Row]) -> torch.Tensor:
    """Return the logits after each row's processor, edits and mask, as [rows, usable ids]."""
    if not any(row.edits or row.processor or row.allowed is not None for row in rows):
        return logits[:, :usable_ids]
    scores = logits[:, :usable_ids].clone(memory_format=torch.contiguous_format)
    if processors := {index: row.processor for index, row in enumerate(rows) if row.processor}:
        host_logits = torch.from_numpy(download([_select(logits, list(processors))])[0])
        for (index, processor), given in zip(processors.items(), host_logits, strict=True):
            scores[index] = upload([processor(given)[:usable_ids].numpy()], scores.device)[0]
    _apply_edits(scores, rows)
    for index, row in enumerate(rows):
        if row.allowed is not None:
            scores[index].masked_fill_(upload([~row.allowed[:usable_ids]], scores.device)[0], -math.inf)
    return scores


def _apply_edits(scores: torch.Tensor, rows: list[Row]) -> None:
    """Apply each kind of edit to all rows at once."""
    if not (kinds := [kind for kind in Edit if any(kind in row.edits for row in rows)]):
        return
    arrays = []
    for kind in kinds:
        edits = [(index, *row.edits[kind]) for index, row in enumerate(rows) if kind in row.edits]
        arrays.append(np.concatenate([ids + index * scores.shape[1] for index, ids, _ in edits]))
        arrays.append(np.concatenate([np.full(len(ids), amounts, np.float32) for _, ids, amounts in edits]))
    flat, tensors = scores.view(-1), upload(arrays, scores.device)
    for kind, places, amounts in zip(kinds, tensors[::2], tensors[1::2], strict=True):
        if kind is Edit.REPETITION:
            seen = flat.index_select(0, places)
            flat.scatter_(0, places, torch.where(seen < 0, seen * amounts, seen / amounts))
        else:
            flat.index_add_(0, places, amounts)
