"""What each site's zeros would cost at every share, and each matrix's rounding, from one backward pass.

To second order, a change adds half its square under the Fisher information to the KL. So with the gradient of the loss
on tokens that the model itself draws, changing some activations costs half the square of gradient times change.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.pipeline.sweeps import Batch, copy_of, enter, multiplying_in, through_block
from relufy.data.windows import count_tokens
from relufy.errors import NotFinite, finite
from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.formats.translate import projections_of
from relufy.hardware import Compute
from relufy.models.experts import Routing
from relufy.models.families.family import SITES, Family, capped, site_of
from relufy.models.families.table import family_of
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.progress import Progress

STEPS = 100
SAMPLED_VALUES = 1 << 18
TASK = "Weighing each site"
Rounded = dict[str, torch.Tensor]  # A layer's [out, in] weights after rounding, by the runtime's names.


class Sensitivity(NamedTuple):
    """Damage is a KL in nats a token. Step `n` zeroes a site's smallest `n` hundredths."""

    damage: torch.Tensor  # [layers, sites, STEPS]
    thresholds: torch.Tensor  # [layers, sites, STEPS]
    rounding: torch.Tensor  # [layers, matrices], the damage of those that were given rounded

    def plan(self, steps: torch.Tensor) -> Plan:
        """Return the plan that takes those steps, [layers, sites]."""
        layers = self.thresholds.gather(2, steps[..., None])[..., 0].tolist()
        return Plan(tuple({s: Rule(THRESHOLD, t, True) for s, t in zip(SITES, each, strict=True)} for each in layers))


def layer_inputs(
    model: Any, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress
) -> list[torch.Tensor]:
    """Return each block's inputs, and then the head's."""
    blocks, (hidden, batches) = family_of(model.config).blocks_of(model), enter(model, windows, compute.device)
    inputs = [hidden]
    for layer, block in enumerate(blocks):
        inputs.append(through_block(copy_of(block, compute.device), batches[layer], inputs[-1], compute))
        progress("Reading the text", layer + 1, len(blocks))
    return inputs


@torch.no_grad()
def weigh(
    model: Any,
    windows: Sequence[torch.Tensor],
    inputs: Callable[[int], torch.Tensor],
    compute: Compute,
    progress: Progress,
    rounded: Callable[[int], Rounded] = lambda layer: {},
) -> Sensitivity:
    """`inputs` gives those of `layer_inputs`, by their index, for a text that starts with the windows."""
    family, device, tokens = family_of(model.config), compute.device, count_tokens(windows)
    blocks, batches, layers = family.blocks_of(model), enter(model, windows, device)[1], list[Sensitivity]()
    progress(TASK, 0, len(blocks))
    gradient = head_gradient(model, inputs(len(blocks))[:tokens], compute)
    with multiplying_in(compute):
        for layer in reversed(range(len(blocks))):
            block, hidden, errors, found = copy_of(blocks[layer], device), inputs(layer), rounded(layer), []
            for name, weights in errors.items():
                errors[name] = weights.to(device) - family.stacked(projections_of(block, family, name))[0]
            for batch in batches[layer]:
                gradient[batch.rows], sums = _at_block(family, block, batch, hidden, gradient, errors)
                found.append(sums)
            layers.insert(0, Sensitivity(*(torch.stack(each).sum(0) / tokens for each in zip(*found, strict=True))))
            progress(TASK, len(layers), len(blocks))
    if not all(each.isfinite().all() for layer in layers for each in layer):
        raise NotFinite("A gradient on this text")
    return Sensitivity(*(torch.stack(each).double() for each in zip(*layers, strict=True)))


def head_gradient(model: Any, hidden: torch.Tensor, compute: Compute) -> torch.Tensor:
    """Return the gradient at the last block's outputs, of the loss on tokens that the model draws."""
    family, generator = family_of(model.config), torch.Generator().manual_seed(0)
    head, cap = copy_of(family.head_of(model), compute.device), family.config.logit_cap
    with multiplying_in(compute):
        return torch.cat([_at_head(head, cap, generator, x.to(compute.device)) for x in hidden.split(CHUNK_TOKENS)])


def damage_curve(values: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each step's damage, summed over the tokens, and its threshold. Both arguments are [tokens, inputs]."""
    sizes = sorted_sizes(values)
    edges = sizes[torch.arange(STEPS, device=sizes.device) * len(sizes) // STEPS]
    edges[0] = 0
    # The first step whose threshold is over the value. Those over every threshold fall in a last one, which is dropped.
    steps = torch.bucketize(values.abs(), edges, right=True)
    changes = values.new_zeros(len(values), STEPS + 1).scatter_add_(1, steps, values * gradient)
    return changes[:, :-1].cumsum(1).square().sum(0).cpu() / 2, edges.cpu()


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
    family: Family, block: nn.Module, batch: Batch, hidden: torch.Tensor, gradient: torch.Tensor, errors: Rounded
) -> tuple[torch.Tensor, Sensitivity]:
    """Return the gradient at the block's input, and sums over the batch's tokens."""
    seen, made, options = dict[str, torch.Tensor](), dict[nn.Module, torch.Tensor](), dict[str, Routing]()

    def alias(site: str, reader: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return seen.setdefault(site, inputs[0].view_as(inputs[0]))  # In Falcon-7B, two sites read one tensor.

    def keep(reader: nn.Module, _: object, given: dict[str, Routing], output: torch.Tensor) -> torch.Tensor:
        made[reader] = output
        options.update(given)
        return output.clone()  # The block may change it in place.

    with ExitStack() as hooks, torch.enable_grad():
        for site in SITES:
            for reader in family.readers(block, site):
                hooks.enter_context(reader.register_forward_pre_hook(partial(alias, site)))
                hooks.enter_context(reader.register_forward_hook(keep, with_kwargs=True))
        output = batch.through(block, entry := hidden[batch.rows].clone().requires_grad_())
    watched = seen | made
    before, *others = torch.autograd.grad(output, [entry, *watched.values()], gradient[batch.rows].to(batch.device))
    at, curves, rounding = dict(zip(watched, others, strict=True)), [], []
    for site in SITES:  # Attention sinks stay dense, so their zeros cost nothing.
        later = (x.reshape(*batch.ids.shape, -1)[:, 1:].flatten(0, 1).float() for x in (seen[site], at[site]))
        curves.append(damage_curve(*later))
    for name, error in errors.items():
        x, parts = seen[site_of(name)].flatten(0, -2), projections_of(block, family, name)
        change = (
            options["routing"].product(x, error, name == "down") if family.config.stacked(name) > 1 else x @ error.T
        )
        slopes = torch.cat([at[part].flatten(0, -2) for part in parts], 1)
        rounding.append((change.float() * slopes).sum(1).square().sum().item() / 2)
    damage, thresholds = map(torch.stack, zip(*curves, strict=True))
    return before, Sensitivity(damage, thresholds * batch.ids.numel(), torch.tensor(rounding))
