"""A run's held-out text, and the original model's outputs on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from relufy.data.replies import token_ids
from relufy.data.windows import batches
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_model
from relufy.models.offload import computing_on
from relufy.training.head_loss import Head
from relufy.training.objective import head_of

SHARE_OF_SHORT_DATA = 16  # If the data has no spare tokens, one in this many is held out.
MIN_TOKENS = 32
# By default a run is evaluated ten times, but trains on at least 8 tokens per held-out token between evaluations.
MEASUREMENTS, TRAINED_PER_HELD_OUT = 10, 8


@dataclass(frozen=True)
class HeldOut:
    """This process's batches, with the original model's LM head and its inputs if the original is available."""

    ids: list[torch.Tensor]
    heads: list[Head] | None

    @staticmethod
    def of(windows: Sequence[torch.Tensor], batch_tokens: int, original: str | None, compute: Compute) -> "HeldOut":
        """Run the original once with offloading, so that a run without a teacher need not keep it in memory."""
        ids = batches(windows, batch_tokens)
        if not original:
            return HeldOut(ids, None)
        with computing_on(model := load_model(original), compute):
            heads = [head_of(model, token_ids(each).to(compute.device)) for each in ids]
        return HeldOut(ids, [Head(each.states.cpu(), each.weight.detach(), each.cap) for each in heads])


def tokens_to_hold_out(available: int, budget: int, wanted: int) -> int:
    held = min(wanted, max(available - budget, available // SHARE_OF_SHORT_DATA))
    return held if held >= min(wanted, MIN_TOKENS) else 0


def steps_between(steps: int, batch_tokens: int, held_out_tokens: int) -> int:
    return max(1, steps // MEASUREMENTS, TRAINED_PER_HELD_OUT * held_out_tokens // batch_tokens)


def is_worse(found: dict[str, Any], distill: float) -> bool:
    """Compare by the run's own mix of loss and KL, since fine-tuning may legitimately diverge from the original."""
    before, after = (
        (1 - distill) * found[key]["loss"] + distill * (found[key]["kl"] or 0) for key in ("before", "after")
    )
    return not after <= before
