"""The Hessian of each site's projections on some text, with the plan's zeros applied. One block is held at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.gram import add_gram, mirrored
from relufy.calibration.sequential import Batch, copy_of, enter, product_dtype, through_block
from relufy.hardware import Compute
from relufy.models.families import family_of
from relufy.models.family import SITES, Family


def layer_hessians(model: Any, windows: Sequence[torch.Tensor], compute: Compute) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the Hessians of each block in turn."""
    family, (hidden, by_layer) = family_of(model.config), enter(model, windows, compute.device)
    for block, batches in zip(family.blocks_of(model), by_layer, strict=True):
        hessians, hidden = block_hessians(family, block, batches, hidden, compute)
        yield hessians


def block_hessians(
    family: Family, block: nn.Module, batches: list[Batch], hidden: torch.Tensor, compute: Compute
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Return each site's sum over tokens of `x x^T`, and the block's outputs."""
    block, sums = copy_of(block, compute.device), dict[str, torch.Tensor]()
    for site in SITES:  # These hooks come after the plan's, so they see its zeros.
        family.readers(block, site)[0].register_forward_pre_hook(partial(_add, sums, site, product_dtype(compute)))
    outputs = through_block(block, batches, hidden, compute)
    return {site: mirrored(half) for site, half in sums.items()}, outputs


def _add(
    sums: dict[str, torch.Tensor], site: str, dtype: torch.dtype, _: nn.Module, inputs: tuple[torch.Tensor]
) -> None:
    x = inputs[0].flatten(0, -2)
    if site not in sums:
        sums[site] = torch.zeros(x.shape[1], x.shape[1], device=x.device)
    add_gram(sums[site], x.to(dtype))
