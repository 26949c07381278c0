"""Estimating, in one backward sweep, the KL of thresholding each site and of quantizing each matrix.

To second order, a perturbation adds half its squared norm under the Fisher information to the KL. With the gradient of
the loss on labels sampled from the model itself, that is half the square of gradient times perturbation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.pipeline.sweeps import BackwardVisit, Pipeline, Sweep
from relufy.errors import NotFinite
from relufy.formats.groups import Tensors
from relufy.models.block import Block
from relufy.models.plan import Plan
from relufy.models.spec import SITES, site_of
from relufy.models.surgery import thresholded_readers

STEPS = 100  # Step `n` zeroes the smallest `n` percent of a site's inputs.
SENSITIVITY_TOKENS = 4096
SAMPLED_VALUES = 1 << 18
# Returns the quantized [out, in] weights of a block's matrices, by the runtime's names.
Quantized = Callable[[Block], Tensors]


class Sensitivity(NamedTuple):
    """KL is in nats per token."""

    kl: torch.Tensor  # [layers, sites, STEPS]
    thresholds: torch.Tensor  # [layers, sites, STEPS]
    zeros: torch.Tensor  # [layers, sites], the sparsity under the model's own rules.
    quantization_kl: torch.Tensor  # [layers, quantized matrices]


def estimate_sensitivity(
    pipeline: Pipeline,
    plan: Plan,
    windows: Sequence[torch.Tensor],
    forward: Sweep,
    quantized: Quantized = lambda block: {},
) -> Sensitivity:
    """`plan` has the rules that the thresholds will be added to."""
    layers = pipeline.backward("sensitivity", windows, forward, partial(_observe, plan, quantized))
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


def _observe(plan: Plan, quantized: Quantized, visit: BackwardVisit) -> Tensors:
    block, watched, options = visit.block, dict[Any, torch.Tensor](), dict[str, Any]()
    errors = quantized(block)
    for name, weights in errors.items():
        errors[name] = weights.to(visit.compute.device) - block.stacked(block.projections(name))[0]

    def watch_input(site: str, _: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return watched.setdefault(site, inputs[0].view_as(inputs[0]))  # In Falcon-7B, two sites read one tensor.

    def watch_output(projection: nn.Module, _: object, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        watched[projection] = output
        options.update(kwargs)
        return output.clone()  # The block may change it in place.

    for site in SITES:
        for reader in thresholded_readers(block, site, plan.layers[block.layer]):
            reader.register_forward_pre_hook(partial(watch_input, site))
    for projection in (each for name in errors for each in block.projections(name)):
        projection.register_forward_hook(watch_output, with_kwargs=True)
    sums = []
    for batch, gradients in visit.backpropagate(watched):
        curves, zeros, quantization_kl = [], [], []
        for site in SITES:  # Attention sinks stay dense, so they are left out.
            x, gradient = (each[site].reshape(*batch.shape, -1)[:, 1:].flatten(0, 1) for each in (watched, gradients))
            curves.append(threshold_curve(x.float(), gradient.float()))
            zeros.append(1 - x.count_nonzero().item() / x.numel())
        for name, error in errors.items():
            x, routed = watched[site_of(name)].flatten(0, -2), block.mlp.experts_in(name) > 1
            change = options["routing"].matmul(x, error, name == "down") if routed else x @ error.T
            gradient = torch.cat([gradients[each].flatten(0, -2) for each in block.projections(name)], 1)
            quantization_kl.append((change.float() * gradient).sum(1).square().sum().item() / 2)
        (kl, thresholds), tokens = map(torch.stack, zip(*curves, strict=True)), batch.shape.numel()
        sums.append((kl, thresholds * tokens, torch.tensor(zeros) * tokens, torch.tensor(quantization_kl)))
    means = (torch.stack(each).sum(0) / len(visit.inputs) for each in zip(*sums, strict=True))
    return dict(zip(Sensitivity._fields, means, strict=True))
