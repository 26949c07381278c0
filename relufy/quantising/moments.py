"""How each site's inputs vary together on some text, with the plan's zeros applied. One block is held at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.hardware import Compute
from relufy.models.families import SITES, family_of
from relufy.training.ridge import GRAM_BAND
from relufy.training.walk import enter, multiplying_in, visiting


@torch.no_grad()
def second_moments(model: Any, windows: Sequence[torch.Tensor], compute: Compute) -> Iterator[dict[str, torch.Tensor]]:
    """For each block, each site's sum over tokens of `x x^T`."""
    family, (hidden, batches) = family_of(model.config), enter(model, windows, compute.device)
    for block in family.blocks_of(model):
        sums: dict[str, torch.Tensor] = {}
        with visiting(block, compute.device), multiplying_in(compute), ExitStack() as hooks:
            for site in SITES:  # these hooks come after the plan's, so they see its zeros
                hooks.enter_context(family.readers(block, site)[0].register_forward_pre_hook(partial(_add, sums, site)))
            for batch in batches:
                hidden[batch.rows] = batch.through(block, hidden[batch.rows])
        yield {site: half.tril_().add_(half.tril(-1).T) for site, half in sums.items()}


def _add(sums: dict[str, torch.Tensor], site: str, reader: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    """To the lower triangle alone, which is half the work."""
    x = inputs[0].flatten(0, -2)
    if site not in sums:
        sums[site] = torch.zeros(x.shape[1], x.shape[1], device=x.device)
    narrow = torch.is_autocast_enabled(x.device.type)
    channels = x.to(torch.bfloat16 if narrow else torch.float32).T.contiguous()
    for start in range(0, len(channels), GRAM_BAND):
        stop = start + GRAM_BAND
        sums[site][start:stop, :stop] += channels[start:stop] @ channels[:stop].T
