"""What each site's zeros would cost, at every share, from one backward pass.

To second order, a change adds half its square under the Fisher information to the KL. So with the gradient of the loss
on tokens that the model itself draws, zeroing some inputs of a site costs half the square of gradient times input.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.sequential import Batch, enter, multiplying_in, visiting
from relufy.errors import finite
from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.hardware import Compute
from relufy.models.families import family_of
from relufy.models.family import SITES, Family, capped
from relufy.progress import Progress

STEPS = 100
SAMPLED_VALUES = 1 << 18
TASK = "Weighing each site"


@torch.no_grad()
def damage_curves(model: Any, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress) -> torch.Tensor:
    """[layers x sites, STEPS]: the KL, summed over the text, of zeroing a site's smallest 0, 1, 2... hundredths."""
    family, device = family_of(model.config), compute.device
    blocks, (hidden, batches) = family.blocks_of(model), enter(model, windows, device)
    inputs, curves = [hidden], torch.zeros(len(blocks), len(SITES), STEPS, dtype=torch.float64)
    with multiplying_in(compute):
        for layer, block in enumerate(blocks):
            progress(TASK, layer, 3 * len(blocks))
            with visiting(block, device):
                outputs = [batch.through(block, inputs[-1][batch.rows]).cpu() for batch in batches[layer]]
                inputs.append(torch.cat(outputs))
        with visiting(head := family.head_of(model), device):
            at_head = partial(_at_head, head, family.config.logit_cap, torch.Generator().manual_seed(0))
            gradient = torch.cat([at_head(x.to(device)) for x in inputs.pop().split(CHUNK_TOKENS)])
        for layer, block in reversed(list(enumerate(blocks))):
            hidden = inputs.pop()
            with visiting(block, device):
                for batch in batches[layer]:
                    gradient[batch.rows], found = _at_block(family, block, batch, hidden, gradient)
                    curves[layer] += found
            progress(TASK, 3 * len(blocks) - 2 * layer, 3 * len(blocks))
    return curves.flatten(0, 1)


def damage_curve(values: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Both are [tokens, inputs]."""
    sizes = sorted_sizes(values)
    edges = sizes[torch.arange(STEPS, device=sizes.device) * len(sizes) // STEPS]
    edges[0] = 0
    # The first step whose threshold is over the value. Those over every threshold fall in a last one, which is dropped.
    steps = torch.bucketize(values.abs(), edges, right=True)
    changes = values.new_zeros(len(values), STEPS + 1).scatter_add_(1, steps, values * gradient)
    return changes[:, :-1].cumsum(1).square().sum(0).cpu() / 2


def sorted_sizes(values: torch.Tensor) -> torch.Tensor:
    """Of a sample, if there are many."""
    values = values.flatten()
    if len(values) > SAMPLED_VALUES:
        draws = torch.randint(len(values), (SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[draws.to(values.device)]
    return values.float().abs().sort().values


@torch.enable_grad()
def _at_head(head: nn.Module, cap: float, generator: torch.Generator, hidden: torch.Tensor) -> torch.Tensor:
    logits = capped(head(hidden.requires_grad_()).float(), cap)
    drawn = torch.multinomial(finite(logits.detach()).softmax(-1).cpu(), 1, generator=generator)[:, 0]
    loss = nn.functional.cross_entropy(logits, drawn.to(logits.device), reduction="sum")
    return torch.autograd.grad(loss, hidden)[0].cpu()


def _at_block(
    family: Family, block: nn.Module, batch: Batch, hidden: torch.Tensor, gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient at the block's input, and its sites' curves. Attention sinks stay dense, so they cost nothing."""
    seen: dict[str, torch.Tensor] = {}

    def alias(site: str, reader: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return seen.setdefault(site, inputs[0].view_as(inputs[0]))  # in Falcon-7B, two sites read one tensor

    with ExitStack() as hooks, torch.enable_grad():
        for site in SITES:
            for reader in family.readers(block, site):
                hooks.enter_context(reader.register_forward_pre_hook(partial(alias, site)))
        output = batch.through(block, entry := hidden[batch.rows].requires_grad_())
    values = [seen[site] for site in SITES]
    before, *gradients = torch.autograd.grad(output, [entry, *values], gradient[batch.rows].to(batch.device))
    pairs = zip(values, gradients, strict=True)
    later = ([x.reshape(*batch.ids.shape, -1)[:, 1:].flatten(0, 1).float() for x in pair] for pair in pairs)
    return before, torch.stack([damage_curve(*pair) for pair in later])
