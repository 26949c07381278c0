"""Stage 2 by degrees: a ReLU after a norm, between two biases, so that each channel is clipped as far as it can bear.

relu(x + b) - b is max(x, -b), which changes nothing while b is large. The last term goes into the readers' biases.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.thresholds.calibrate import allot
from relufy.models.families.family import NORMED_SITES, Family

STEPS = 20  # A channel's share of zeros is a multiple of one over this.
# Every later token attends to a text's first, so that one counts for this many.
SINK_WEIGHT = 16
# An MLP that makes the first token this much larger than others has neurons with huge outputs, which are silent on
# other tokens, so no gradient shows them. Clipped inputs wake them now and then, and one such token ruins all after it.
SINK_GROWTH, SINK_PRICE = 3, 100
# A normal channel's line has a slope under 4 at any share. A far steeper one passes through a sliver that a few
# frequent tokens left, and would blow up any other token that reaches past them, so that channel is left out.
STEEPEST = 32
# Without a target, the share of zeros is the last of these whose foreseen KL is within the budget, or else the first.
DEFAULT_SHARES, DEFAULT_KL = [percent / 100 for percent in range(10, 51)], 0.35


class Clip(NamedTuple):
    """Both have a value for each of a norm's channels."""

    shares: torch.Tensor  # of zeros
    signs: torch.Tensor  # A channel with -1 is negated first, so that it loses its upper side.


def clipping_damage(
    norms: dict[str, tuple[torch.Tensor, torch.Tensor]],
    first: torch.Tensor,
    inputs: torch.Tensor,
    outputs: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """Return each site's KL, [sides, channels, steps], from its norm's outputs and the diagonal of their Fisher.

    `inputs` and `outputs` are the block's, and `first` tells which tokens open a window.
    """
    damage, growth = {}, outputs.norm(dim=1) / inputs.norm(dim=1)
    for site, (values, fisher) in norms.items():
        values = torch.cat([values, values[first].repeat(SINK_WEIGHT - 1, 1)])
        damage[site] = (torch.stack([lost_variance(values), lost_variance(-values)]) * fisher[:, None] / 2).cpu()
    if growth[first].median() > SINK_GROWTH * growth[~first].median():
        damage["up" if "up" in damage else "qkv"] *= SINK_PRICE
    return damage


def choose_clips(
    by_layer: Sequence[dict[str, torch.Tensor]], sparsity: float | None
) -> tuple[list[dict[str, Clip]], float]:
    """Return each layer's clips, which give each site that share of zeros with the least damage, and the share."""
    by_site = {site: torch.stack([layer[site] for layer in by_layer], 1) for site in by_layer[0]}
    cheapest = {site: damage.amin(0).flatten(0, 1) for site, damage in by_site.items()}

    def steps_at(site: str, share: float) -> torch.Tensor:
        channels = torch.ones(len(cheapest[site]), dtype=torch.float64)
        return (allot(cheapest[site], channels, share) * STEPS).round().long()

    def foreseen(share: float) -> float:
        return sum(cheapest[site].gather(1, steps_at(site, share)[:, None]).sum().item() for site in cheapest)

    sparsity = sparsity or DEFAULT_SHARES[bisect(DEFAULT_SHARES, DEFAULT_KL, lo=1, key=foreseen) - 1]
    layers: list[dict[str, Clip]] = [{} for _ in by_layer]
    for site, damage in by_site.items():
        steps = steps_at(site, sparsity).view(len(layers), -1)
        # A channel that stays whole has its bias on the side that is the cheaper to clip, which keeps that bias small.
        lower, upper = damage.gather(3, steps.clamp(min=1)[None, ..., None].expand(2, -1, -1, 1))[..., 0]
        for clips, shares, signs in zip(layers, steps / STEPS, torch.where(upper < lower, -1.0, 1.0), strict=True):
            clips[site] = Clip(shares, signs)
    return layers, sparsity


def clip_norm(family: Family, block: nn.Module, site: str, clip: Clip, values: torch.Tensor) -> torch.Tensor:
    """Move the norm's biases so that a ReLU after it makes the clip's zeros in `values`, its outputs on some text.

    What is left of each channel is scaled back to its variance, and its readers take the best line through it. Return
    the slopes of those lines.
    """
    norm: Any = family.norm(block, site)
    signs, values = clip.signs.to(values.device), values.float()
    ranks = (clip.shares.to(values.device) * len(values)).round().long()
    floors = (values * signs).sort(0).values.gather(0, ranks[None].clamp(max=len(values) - 1))[0]
    kept = (values * signs - floors).relu()
    centred = kept - kept.mean(0)
    slopes = (centred * (values - values.mean(0))).sum(0) / centred.square().sum(0).clamp(min=1e-20)
    usable = kept.any(0) & (slopes.abs() <= STEEPEST)
    scales = torch.where(usable, values.std(0) / kept.std(0), 1.0)
    norm.weight.copy_(family.gains(norm) * signs * scales - family.norm_offset)
    norm.bias.copy_((norm.bias * signs - floors) * scales)
    slopes = slopes * usable / scales
    lost = values.mean(0) - slopes * scales * kept.mean(0)
    for fed in NORMED_SITES:
        for reader in family.readers(block, fed) if family.norm(block, fed) is norm else ():
            reader.get_parameter("bias").add_((family.matrix(reader) * lost).sum(1))
            family.matrix(reader).mul_(slopes)
    return slopes


def lost_variance(values: torch.Tensor) -> torch.Tensor:
    """Return, for each channel of [tokens, channels] and each step, what no line through max(x, floor) explains."""
    ordered, count = (values - values.mean(0)).double().sort(0).values, len(values)
    ranks = torch.arange(STEPS, device=values.device) * count // STEPS
    sums, squares, floors, clipped = ordered.cumsum(0), ordered.square().cumsum(0), ordered[ranks], ranks[:, None] + 1
    above = squares[-1] - squares[ranks]
    mean = (clipped * floors - sums[ranks]) / count
    variance = (above + clipped * floors.square()) / count - mean.square()
    covariance = (above + sums[ranks] * floors) / count
    return (squares[-1] / count - covariance.square() / variance.clamp(min=1e-20)).clamp(min=0).T.float()
