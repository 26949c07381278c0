"""Next-token loss, without materializing the logits of a whole batch."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from relufy.errors import NotFinite
from relufy.models.families.table import family_of
from relufy.models.spec import soft_cap

CHUNK_TOKENS = 256


def logits_in_chunks(model: Any, ids: torch.Tensor, first: int = 1) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield chunks of logits and their targets, which are each row's ids from `first` on."""
    family = family_of(model.config)
    hidden, cap = family.head_inputs(model, ids)[:, first - 1 : -1].flatten(0, 1), family.config.logit_cap
    for states, targets in zip(hidden.split(CHUNK_TOKENS), ids[:, first:].flatten().split(CHUNK_TOKENS), strict=True):
        yield soft_cap(model.get_output_embeddings()(states).float(), cap), targets


def summed_loss(model: Any, ids: torch.Tensor) -> float:
    return sum(functional.cross_entropy(*chunk, reduction="sum").item() for chunk in logits_in_chunks(model, ids))


def perplexity(summed: float, predictions: int) -> float:
    if not -math.inf < (loss := summed / predictions) < 700:  # Above that, the exponential overflows.
        raise NotFinite(f"The perplexity, at a loss of {loss:.3g},")
    return math.exp(loss)
