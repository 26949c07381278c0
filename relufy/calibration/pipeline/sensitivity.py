"""Estimating, in one backward sweep, the KL of thresholding each site.

To second order, a perturbation adds half its squared norm under the Fisher information to the KL. With the gradient of
the loss on labels sampled from the model itself, that is half the square of gradient times perturbation.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.pipeline.sweeps import BackwardVisit, Pipeline, Sweep
from relufy.errors import NotFinite
from relufy.formats.groups import Tensors
from relufy.models.spec import SITES

STEPS = 100  # Step `n` zeroes the smallest `n` percent of a site's inputs.
SENSITIVITY_TOKENS = 4096
SAMPLED_VALUES = 1 << 18


class Sensitivity(NamedTuple):
    """KL is in nats per token."""

    kl: torch.Tensor  # [layers, sites, STEPS]
    thresholds: torch.Tensor  # [layers, sites, STEPS]


def estimate_sensitivity(pipeline: Pipeline, windows: Sequence[torch.Tensor], forward: Sweep) -> Sensitivity:
    layers = pipeline.backward("sensitivity", windows, forward, _observe)
    found = Sensitivity(*(torch.stack([layer[name] for layer in layers]).double() for name in Sensitivity._fields))
    if not all(each.isfinite().all() for each in found):
        raise NotFinite("A gradient on this text")
    return found


def threshold_curve(values: torch.Tensor, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each step's KL, summed over the tokens, and its threshold. Both arguments are [tokens, inputs]."""
    magnitudes = sorted_magnitudes(values)
    edges = magnitudes[torch.arange(STEPS, device=values.device) * len(magnitudes) // STEPS]
    edges[0] = 0
    # Find the first step that zeroes each value. Values above every threshold go to an extra step, which is dropped.
    steps = torch.bucketize(values.abs(), edges, right=True)
    changes = values.new_zeros(len(values), STEPS + 1).scatter_add_(1, steps, values * gradient)
    return changes[:, :-1].cumsum(1).square().sum(0).cpu() / 2, edges.cpu()


def sorted_magnitudes(values: torch.Tensor) -> torch.Tensor:
    """Return the sorted absolute values, or those of a random sample if there are many."""
    values = values.flatten()
    if len(values) > SAMPLED_VALUES:
        draws = torch.randint(len(values), (SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
        values = values[draws.to(values.device)]
    return values.float().abs().sort().values


def _observe(visit: BackwardVisit) -> Tensors:
    block, watched = visit.block, dict[Any, torch.Tensor]()

    def watch_input(site: str, _: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return watched.setdefault(site, inputs[0].view_as(inputs[0]))  # In Falcon-7B, two sites read one tensor.

    for site in SITES:
        for reader in block.readers(site):
            reader.register_forward_pre_hook(partial(watch_input, site))
    sums = []
    for batch, gradients in visit.backpropagate(watched):
        curves: list[tuple[torch.Tensor, ...]] = []
        for site in SITES:  # Attention sinks stay dense, so they are left out.
            if site not in block.sites:
                curves.append(tuple(torch.zeros(2, STEPS, device=batch.device)))
                continue
            x, gradient = (each[site].reshape(*batch.shape, -1)[:, 1:].flatten(0, 1) for each in (watched, gradients))
            curves.append(threshold_curve(x.float(), gradient.float()))
        kl, thresholds = map(torch.stack, zip(*curves, strict=True))
        sums.append((kl, thresholds * batch.shape.numel()))
    means = (torch.stack(each).sum(0) / len(visit.inputs) for each in zip(*sums, strict=True))
    return dict(zip(Sensitivity._fields, means, strict=True))
