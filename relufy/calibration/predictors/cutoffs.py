"""Where to cut each unit's estimate, so that as few units as possible keep a given share of the worth."""

import math
from dataclasses import dataclass

import torch

from relufy.calibration.predictors.evidence import Sample

HALVINGS = 14
FEWEST_VISITS = 32  # An expert that the sample reaches less often has errors of unknown size, so none of it is skipped.
ALWAYS = 1e6  # This bias outweighs any estimate.
# An estimate that is z errors above zero stands for a ReLU whose mean square is this many squared errors.
_Z = torch.cat([torch.linspace(-6, 8, 281, dtype=torch.float64), torch.logspace(1, 8, 400, dtype=torch.float64)])
_LOG_ENERGY = ((_Z**2 + 1) * torch.special.ndtr(_Z) + _Z * (-(_Z**2) / 2).exp() / math.sqrt(2 * math.pi)).log()


@dataclass(frozen=True)
class Verdict:
    recall: float  # of the worth
    firing_recall: float  # of the firings, large and small alike
    chosen: float  # the share of the units
    firing: float


def find_biases(estimates: torch.Tensor, sample: Sample, importance: torch.Tensor, recall: float) -> torch.Tensor:
    """What to add to each unit's estimate, for the positive sums to hold `recall` of the sample's worth.

    Errors are taken to be Gaussian. All units are cut at the same expected worth, so one that matters more, or is
    estimated worse, is chosen sooner.
    """
    errors, routing, visits = sample.values - estimates, sample.routing, sample.visits()
    offsets = routing.summed(errors) / visits.clamp(min=1)
    spreads = (routing.summed((errors - routing.of_passed(offsets)).square_()) / visits.clamp(min=1)).sqrt()
    seldom = (visits < FEWEST_VISITS) & (sample.experts > 1)
    spreads = spreads.clamp(min=1e-4 * sample.values.std().item() + 1e-12)
    log_units, zs, energies = (
        (importance * spreads**2).double().log(),
        _Z.to(errors.device),
        _LOG_ENERGY.to(errors.device),
    )

    def biases(log_worth: float) -> torch.Tensor:
        steps = (torch.searchsorted(energies, log_worth - log_units) - 1).clamp(min=0)
        return (offsets - spreads * zs[steps].float()).masked_fill_(seldom, ALWAYS)

    allowed = (1 - recall) * sample.worth.sum()
    low, high = (log_units.min() + energies[0]).item(), math.log(sample.worth.max().item() + 1e-30)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        lost = sample.worth.where(estimates <= -routing.of_passed(biases(middle)), 0).sum()
        low, high = (middle, high) if lost <= allowed else (low, middle)
    return biases(low)


def judge(chosen: torch.Tensor, sample: Sample) -> Verdict:
    fired = sample.values > 0
    caught, firings = (chosen & fired).count_nonzero().item(), fired.count_nonzero().item()
    recall = 1 - sample.worth.where(~chosen, 0).sum().item() / (sample.worth.sum().item() or 1)
    units = chosen.numel()
    return Verdict(recall, caught / firings if firings else 1.0, chosen.count_nonzero().item() / units, firings / units)
