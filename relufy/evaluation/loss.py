"""Next-token loss, without materializing the logits of a whole batch."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from relufy.errors import NotFinite
from relufy.models.families.table import family_of
from relufy.models.spec import ModelConfig, soft_cap

CHUNK_TOKENS = 256


def logits_bytes(config: ModelConfig) -> int:
    """Return the memory that scoring a chunk takes: two models' log-probabilities, and the temporaries of their KL."""
    return 6 * CHUNK_TOKENS * config.vocab * torch.float32.itemsize


def activation_bytes(config: ModelConfig, tokens: int) -> int:
    """Return a generous estimate of the memory, beyond the weights, that scoring a batch of that many tokens takes."""
    widest = max(max(mlp.intermediate_size, mlp.experts_per_token * config.hidden_size) for mlp in config.mlps)
    # Three copies of the scores cover torch's math attention, the fallback when no fused kernel applies.
    return logits_bytes(config) + tokens * (8 * widest + 3 * config.heads * tokens) * torch.float32.itemsize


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
