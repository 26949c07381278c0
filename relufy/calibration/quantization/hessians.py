"""The Hessian of each site's projections on some text, with the plan's zeros applied. One block is held at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.pipeline.gram import add_gram, mirrored
from relufy.calibration.pipeline.sweeps import Batch, copy_of, enter, product_dtype, through_block
from relufy.hardware import Compute
from relufy.models.families.family import SITES, Family
from relufy.models.families.table import family_of


class Hessian(NamedTuple):
    """A mixture has one for each expert at `down`. Its experts share that of `up`, so all tokens count for each."""

    sums: torch.Tensor  # [1 or experts, inputs, inputs], of `x x^T` over the tokens
    tokens: list[int]


def layer_hessians(model: Any, windows: Sequence[torch.Tensor], compute: Compute) -> Iterator[dict[str, Hessian]]:
    """Yield the Hessians of each block in turn."""
    family, (hidden, by_layer) = family_of(model.config), enter(model, windows, compute.device)
    for block, batches in zip(family.blocks_of(model), by_layer, strict=True):
        hessians, hidden = block_hessians(family, block, batches, hidden, compute)
        yield hessians


def block_hessians(
    family: Family, block: nn.Module, batches: list[Batch], hidden: torch.Tensor, compute: Compute
) -> tuple[dict[str, Hessian], torch.Tensor]:
    """Return each site's Hessian, and the block's outputs."""
    block, found = copy_of(block, compute.device), dict[str, Hessian]()
    for site in SITES:  # These hooks come after the plan's, so they see its zeros.
        add = partial(_add, found, site, product_dtype(compute))
        family.readers(block, site)[0].register_forward_pre_hook(add, with_kwargs=True)
    outputs = through_block(block, batches, hidden, compute)
    for half in (half for hessian in found.values() for half in hessian.sums):
        mirrored(half)
    return found, outputs


def _add(
    found: dict[str, Hessian],
    site: str,
    dtype: torch.dtype,
    _: nn.Module,
    inputs: tuple[torch.Tensor],
    options: dict[str, Any],
) -> None:
    x = inputs[0].flatten(0, -2)
    parts = options["routing"].by_expert(x) if site == "down" and "routing" in options else [x]
    if site not in found:
        size = parts[0].shape[1]
        found[site] = Hessian(torch.zeros(len(parts), size, size, device=x.device), [0] * len(parts))
    for expert, part in enumerate(parts):
        add_gram(found[site].sums[expert], part.to(dtype))
        found[site].tokens[expert] += len(part)
