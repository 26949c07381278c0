"""What clipping each norm channel costs, from one backward pass: the Fisher information, as in sensitivity.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.sensitivity import head_gradient, layer_inputs
from relufy.calibration.pipeline.sweeps import Batch, copy_of, enter, first_tokens, multiplying_in
from relufy.calibration.relufication.clipping import clipping_damage
from relufy.calibration.thresholds.calibrate import WEIGHING_TOKENS, spread_windows
from relufy.errors import NotFinite
from relufy.hardware import Compute
from relufy.models.families.family import NORMED_SITES, Family
from relufy.models.families.table import family_of
from relufy.progress import Progress


@torch.no_grad()
def weigh_channels(
    model: Any, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress
) -> list[dict[str, torch.Tensor]]:
    """Return each layer's damage by site. A norm that feeds both, as Falcon's does, is under `qkv`."""
    family, windows = family_of(model.config), spread_windows(windows, WEIGHING_TOKENS)
    blocks, batches = family.blocks_of(model), enter(model, windows, compute.device)[1]
    inputs, first = layer_inputs(model, windows, compute, progress), first_tokens(batches[0])
    layers: list[dict[str, torch.Tensor]] = []
    gradient = head_gradient(model, outputs := inputs.pop(), compute)
    for block, each in zip(reversed(blocks), reversed(batches), strict=True):
        if not gradient.isfinite().all():
            raise NotFinite("A gradient on this text")
        hidden = inputs.pop()
        with multiplying_in(compute):
            norms = _back(family, copy_of(block, compute.device), each, hidden, gradient)
        layers, outputs = [clipping_damage(norms, first, hidden, outputs), *layers], hidden
        progress("Weighing each block", len(layers), len(blocks))
    return layers


def _back(
    family: Family, block: nn.Module, batches: list[Batch], hidden: torch.Tensor, gradient: torch.Tensor
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Take `gradient` back through the block, in place. Return each norm's outputs, and their Fisher's diagonal."""
    sites = {family.norm(block, site): site for site in reversed(NORMED_SITES)}
    made, values, squares = dict[nn.Module, torch.Tensor](), list[torch.Tensor](), list[torch.Tensor]()
    for norm in sites:
        norm.register_forward_hook(lambda norm, _, output: made.update({norm: output}))
    for batch in batches:
        with torch.enable_grad():
            output = batch.through(block, entry := hidden[batch.rows].clone().requires_grad_())
        outputs, after = [made[norm] for norm in sites], gradient[batch.rows].to(batch.device)
        gradient[batch.rows], *slopes = torch.autograd.grad(output, [entry, *outputs], after)
        values.append(torch.stack([each.flatten(0, -2).float() for each in outputs]))
        squares.append(torch.stack([each.flatten(0, -2).float().square().sum(0) for each in slopes]))
    found = zip(torch.cat(values, 1), torch.stack(squares).sum(0) / len(hidden), strict=True)
    return dict(zip(sites.values(), found, strict=True))
