"""The text that a run keeps back from training, and what the original model makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from relufy.data.windows import batches
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_model
from relufy.models.offload import computing_on
from relufy.training.head_loss import Head
from relufy.training.objective import head_of

SHARE_OF_SHORT_DATA = 16  # Data with nothing to spare gives up one token in this many.
FEWEST_TOKENS = 32
# By default a run is measured ten times, but not so often that it trains on fewer than this many for each held out.
MEASUREMENTS, TRAINED_PER_HELD_OUT = 10, 8


@dataclass(frozen=True)
class HeldOut:
    """This process's batches, each with the original's head, if there is an original."""

    ids: list[torch.Tensor]
    heads: list[Head] | None

    @staticmethod
    def of(windows: Sequence[torch.Tensor], batch_tokens: int, original: str | None, compute: Compute) -> "HeldOut":
        """The original runs once, a module at a time on the device, so a run with no teacher does not hold one."""
        ids = batches(windows, batch_tokens)
        if not original:
            return HeldOut(ids, None)
        with computing_on(model := load_model(original), compute):
            heads = [head_of(model, each.to(compute.device)) for each in ids]
        return HeldOut(ids, [Head(each.states.cpu(), each.weight.detach(), each.cap) for each in heads])


def tokens_to_hold_out(available: int, budget: int, wanted: int) -> int:
    held = min(wanted, max(available - budget, available // SHARE_OF_SHORT_DATA))
    return held if held >= min(wanted, FEWEST_TOKENS) else 0


def steps_between(steps: int, batch_tokens: int, held_out_tokens: int) -> int:
    return max(1, steps // MEASUREMENTS, TRAINED_PER_HELD_OUT * held_out_tokens // batch_tokens)


def is_worse(found: dict[str, Any], distill: float) -> bool:
    """By the run's own mix of loss and KL, since tuning on a text may rightly lead away from the original."""
    before, after = (
        (1 - distill) * found[key]["loss"] + distill * (found[key]["kl"] or 0) for key in ("before", "after")
    )
    return not after <= before
