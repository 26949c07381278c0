"""Gradual stage 2: a ReLU after a norm, between two biases, so that each channel's clipping is limited by its KL.

relu(x + b) - b is max(x, -b), which changes nothing while b is large. The last term goes into the readers' biases.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from relufy.calibration.pipeline.allocator import Allocator, total
from relufy.calibration.pipeline.batches import first_tokens
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import BackwardVisit
from relufy.models.block import Block
from relufy.models.spec import NORMED_SITES

STEPS = 20  # A channel's sparsity is a multiple of one over this.
SINK_WEIGHT = 16  # Every later token attends to a sequence's first token, so that one counts this many times.
# An MLP that makes the first token this much larger than others has neurons with massive outputs. They are inactive on
# other tokens, so no gradient reveals them. Clipped inputs activate them now and then, and one such token ruins all
# that follow it, so the KL of clipping that MLP's inputs is multiplied.
SINK_GROWTH, SINK_KL_FACTOR = 3, 100
# A Gaussian channel's regression line has a slope below 4 at any sparsity. A far steeper one is fitted to a few
# frequent tokens, and would blow up any other token that exceeds them, so that channel is dropped.
MAX_SLOPE = 32
# Without a target, the sparsity is the last of these whose predicted KL is within the budget, or else the first.
DEFAULT_SHARES, DEFAULT_KL = [percent / 100 for percent in range(10, 51)], 0.35


class Clip(NamedTuple):
    """Both have a value for each of a norm's channels."""

    shares: torch.Tensor  # Of zeros.
    signs: torch.Tensor  # A channel with -1 is negated first, so that its upper side is clipped.


def observe_clipping(visit: BackwardVisit) -> Result:
    """Return the layer's `clipping_kl`. A norm that feeds both sites, as Falcon's does, is listed under `qkv`."""
    sites, watched = {visit.block.norm(site): site for site in reversed(NORMED_SITES)}, dict[str, torch.Tensor]()
    for norm in sites:
        norm.register_forward_hook(lambda norm, _, output: watched.update({sites[norm]: output}))
    values, squares = ({site: list[torch.Tensor]() for site in sites.values()} for _ in range(2))
    for _, gradients in visit.backpropagate(watched):
        for site, output in watched.items():
            values[site].append(output.detach().flatten(0, -2).float())
            squares[site].append(gradients[site].flatten(0, -2).float().square().sum(0))
    norms = {site: (torch.cat(values[site]), torch.stack(squares[site]).sum(0) / len(visit.inputs)) for site in values}
    return clipping_kl(norms, first_tokens(visit.batches), visit.inputs, visit.outputs)


def clipping_kl(
    norms: dict[str, tuple[torch.Tensor, torch.Tensor]],
    first: torch.Tensor,
    inputs: torch.Tensor,
    outputs: torch.Tensor,
) -> dict[str, torch.Tensor]:
    """Return each site's KL, [sides, channels, steps], from its norm's outputs and the diagonal of their Fisher matrix.

    `inputs` and `outputs` are the block's, and `first` marks the tokens that start a window.
    """
    kl, growth = {}, outputs.norm(dim=1) / inputs.norm(dim=1)
    for site, (values, fisher) in norms.items():
        values = torch.cat([values, values[first].repeat(SINK_WEIGHT - 1, 1)])
        kl[site] = (torch.stack([lost_variance(values), lost_variance(-values)]) * fisher[:, None] / 2).cpu()
    if growth[first].median() > SINK_GROWTH * growth[~first].median():
        kl["up" if "up" in kl else "qkv"] *= SINK_KL_FACTOR
    return kl


def choose_clips(by_layer: Sequence[Result], sparsity: float | None) -> tuple[list[dict[str, Clip]], float]:
    """Return the clips of each layer that give every site that sparsity at the least KL, and the sparsity."""
    by_site = {site: torch.stack([layer[site] for layer in by_layer], 1) for site in sorted(by_layer[0])}
    cheaper_side = {site: kl.amin(0).flatten(0, 1).double() for site, kl in by_site.items()}
    density = 1 - torch.arange(STEPS, dtype=torch.float64) / STEPS

    @cache
    def steps_for(site: str, share: float) -> torch.Tensor:
        return Allocator(cheaper_side[site], density.expand_as(cheaper_side[site])).for_saving(share)

    def predicted_kl(share: float) -> float:
        return sum(total(kl, steps_for(site, share)) for site, kl in cheaper_side.items())

    sparsity = sparsity or DEFAULT_SHARES[bisect(DEFAULT_SHARES, DEFAULT_KL, lo=1, key=predicted_kl) - 1]
    layers: list[dict[str, Clip]] = [{} for _ in by_layer]
    for site, kl in by_site.items():
        steps = steps_for(site, sparsity).view(len(layers), -1)
        # An unclipped channel gets its bias on the side that is cheaper to clip, which keeps that bias small.
        lower, upper = kl.gather(3, steps.clamp(min=1)[None, ..., None].expand(2, -1, -1, 1))[..., 0]
        for clips, shares, signs in zip(layers, steps / STEPS, torch.where(upper < lower, -1.0, 1.0), strict=True):
            clips[site] = Clip(shares, signs)
    return layers, sparsity


def clip_norm(block: Block, site: str, clip: Clip, values: torch.Tensor) -> torch.Tensor:
    """Set the norm's biases so that a ReLU after it gives the clip's sparsity on `values`, a sample of its outputs.

    Each clipped channel is rescaled to its old variance, and its readers absorb the regression line from the clipped
    to the old values. Return the slopes of those lines.
    """
    norm, family = block.norm(site), block.family
    signs, values = clip.signs.to(values.device), values.float()
    ranks = (clip.shares.to(values.device) * len(values)).round().long()
    floors = (values * signs).sort(0).values.gather(0, ranks[None].clamp(max=len(values) - 1))[0]
    kept = (values * signs - floors).relu()
    centered = kept - kept.mean(0)
    slopes = (centered * (values - values.mean(0))).sum(0) / centered.square().sum(0).clamp(min=1e-20)
    usable = kept.any(0) & (slopes.abs() <= MAX_SLOPE)
    scales = torch.where(usable, values.std(0) / kept.std(0), 1.0)
    norm.weight.copy_(family.gains(norm) * signs * scales - family.norm_offset)
    norm.bias.copy_((norm.bias * signs - floors) * scales)
    slopes = slopes * usable / scales
    lost = values.mean(0) - slopes * scales * kept.mean(0)
    for fed in NORMED_SITES:
        for reader in block.readers(fed) if block.norm(fed) is norm else ():
            reader.bias.add_((block.weight(reader) * lost).sum(1))
            block.weight(reader).mul_(slopes)
    return slopes


def lost_variance(values: torch.Tensor) -> torch.Tensor:
    """Return, for each channel of [tokens, channels] and each step, the variance that clipping makes unrecoverable."""
    ordered, count = (values.double() - values.double().mean(0)).sort(0).values, len(values)
    ranks = torch.arange(STEPS, device=values.device) * count // STEPS
    sums, squares, floors, clipped = ordered.cumsum(0), ordered.square().cumsum(0), ordered[ranks], ranks[:, None] + 1
    above = squares[-1] - squares[ranks]
    mean = (clipped * floors - sums[ranks]) / count
    variance = (above + clipped * floors.square()) / count - mean.square()
    covariance = (above + sums[ranks] * floors) / count
    # If the floor ties with the maximum, nothing is left, and the ratio would be one of two rounding errors.
    explained = (covariance.square() / variance).where(variance > 1e-10 * squares[-1] / count, 0)
    return (squares[-1] / count - explained).clamp(min=0).T.float()
