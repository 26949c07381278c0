"""The Hessian of each site's projections on some text, with the plan's zeros applied. One block is held at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.gram import add_gram, mirrored
from relufy.calibration.sequential import enter, multiplying_in, product_dtype, visiting
from relufy.hardware import Compute
from relufy.models.families import family_of
from relufy.models.family import SITES


@torch.no_grad()
def layer_hessians(model: Any, windows: Sequence[torch.Tensor], compute: Compute) -> Iterator[dict[str, torch.Tensor]]:
    """For each block, each site's sum over tokens of `x x^T`."""
    family, (hidden, by_layer) = family_of(model.config), enter(model, windows, compute.device)
    for block, batches in zip(family.blocks_of(model), by_layer, strict=True):
        sums: dict[str, torch.Tensor] = {}
        with visiting(block, compute.device), multiplying_in(compute), ExitStack() as hooks:
            for site in SITES:  # these hooks come after the plan's, so they see its zeros
                add = partial(_add, sums, site, product_dtype(compute))
                hooks.enter_context(family.readers(block, site)[0].register_forward_pre_hook(add))
            for batch in batches:
                hidden[batch.rows] = batch.through(block, hidden[batch.rows])
        yield {site: mirrored(half) for site, half in sums.items()}


def _add(
    sums: dict[str, torch.Tensor], site: str, dtype: torch.dtype, _: nn.Module, inputs: tuple[torch.Tensor]
) -> None:
    x = inputs[0].flatten(0, -2)
    if site not in sums:
        sums[site] = torch.zeros(x.shape[1], x.shape[1], device=x.device)
    add_gram(sums[site], x.to(dtype))
