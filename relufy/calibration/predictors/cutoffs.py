"""Choosing each unit's cutoff, so that the fewest units retain a given share of the total contribution."""

import math
from dataclasses import dataclass

import torch

from relufy.calibration.predictors.statistics import Sample

BISECTIONS = 14
MIN_VISITS = 32  # An expert with fewer tokens in the sample has errors of unknown size, so none of it is skipped.
ALWAYS = 1e6  # This bias outweighs any estimate.
# The mean square of ReLU(z + noise) for unit Gaussian noise, tabulated over z.
_Z = torch.cat([torch.linspace(-6, 8, 281, dtype=torch.float64), torch.logspace(1, 8, 400, dtype=torch.float64)])
_LOG_ENERGY = ((_Z**2 + 1) * torch.special.ndtr(_Z) + _Z * (-(_Z**2) / 2).exp() / math.sqrt(2 * math.pi)).log()


@dataclass(frozen=True)
class Metrics:
    recall: float  # Of the contribution.
    firing_recall: float  # Of the active units, large and small alike.
    chosen: float  # The share of units that are predicted to be active.
    firing: float


def find_biases(estimates: torch.Tensor, sample: Sample, importance: torch.Tensor, recall: float) -> torch.Tensor:
    """Return the bias for each unit's estimate, so that positive sums retain `recall` of the sample's contribution.

    Errors are assumed to be Gaussian. All units are cut at the same expected contribution, so one that matters
    more, or is estimated worse, is chosen sooner.
    """
    errors, routing, visits = sample.values - estimates, sample.routing, sample.visits()
    offsets = routing.summed(errors) / visits.clamp(min=1)
    spreads = (routing.summed((errors - routing.gather(offsets)).square_()) / visits.clamp(min=1)).sqrt()
    rare = (visits < MIN_VISITS) & (sample.experts > 1)
    spreads = spreads.clamp(min=1e-4 * sample.values.std().item() + 1e-12)
    log_units, zs, energies = (
        (importance * spreads**2).double().log(),
        _Z.to(errors.device),
        _LOG_ENERGY.to(errors.device),
    )

    def biases(log_contribution: float) -> torch.Tensor:
        steps = (torch.searchsorted(energies, log_contribution - log_units) - 1).clamp(min=0)
        return (offsets - spreads * zs[steps].float()).masked_fill_(rare, ALWAYS)

    allowed = (1 - recall) * sample.contribution.sum()
    low, high = (log_units.min() + energies[0]).item(), math.log(sample.contribution.max().item() + 1e-30)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        lost = sample.contribution.where(estimates <= -routing.gather(biases(middle)), 0).sum()
        low, high = (middle, high) if lost <= allowed else (low, middle)
    return biases(low)


def evaluate(chosen: torch.Tensor, sample: Sample) -> Metrics:
    fired = sample.values > 0
    caught, firings = (chosen & fired).count_nonzero().item(), fired.count_nonzero().item()
    recall = 1 - sample.contribution.where(~chosen, 0).sum().item() / (sample.contribution.sum().item() or 1)
    units = chosen.numel()
    return Metrics(recall, caught / firings if firings else 1.0, chosen.count_nonzero().item() / units, firings / units)
