"""Gradual stage 2: a ReLU after a norm, between two biases, so that each channel's clipping is limited by its KL.

relu(x + b) - b is max(x, -b), which changes nothing while b is large. The last term goes into the readers' biases.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from relufy.calibration.gram import add_gram, symmetrize
from relufy.calibration.pipeline.allocator import Allocator, total
from relufy.calibration.pipeline.batches import first_tokens, matmul_dtype
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import BackwardVisit
from relufy.models.biases import add_biases, fold_affine
from relufy.models.block import Block
from relufy.models.rotation import fold_norms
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
# After repair, the real KL on SmolLM2-135M is about four times the predicted one.
DEFAULT_SHARES, DEFAULT_KL = [percent / 100 for percent in range(10, 51)], 0.075


class Clip(NamedTuple):
    """Both have a value for each of a norm's channels."""

    shares: torch.Tensor  # Of zeros.
    signs: torch.Tensor  # A channel with -1 is negated first, so that its upper side is clipped.


class Clipped(NamedTuple):
    """What `clip_norm` did to each channel."""

    slopes: torch.Tensor  # Of the regression line from its value after the ReLU to its old value.
    # Before the ReLU, its old value is exactly `gains * value + offsets`.
    gains: torch.Tensor
    offsets: torch.Tensor


class NormSample(NamedTuple):
    """A norm's outputs, in which a first token is repeated by its weight, and their Fisher matrix."""

    values: torch.Tensor
    fisher: torch.Tensor


def observe_norms(folded: bool, visit: BackwardVisit) -> Result:
    """Return what `norm_samples` reads. A norm that feeds both sites, as Falcon's does, is listed under `qkv`."""
    block, first = visit.block, first_tokens(visit.batches)
    if folded:
        add_biases(block)
        fold_norms(block)
    sites, watched = {block.norm(site): site for site in reversed(NORMED_SITES)}, dict[str, torch.Tensor]()
    for norm in sites:
        norm.register_forward_hook(lambda norm, _, output: watched.update({sites[norm]: output}))
    values = {site: list[torch.Tensor]() for site in sites.values()}
    fisher = {site: torch.zeros(2 * [block.config.hidden_size], device=visit.compute.device) for site in values}
    for _, gradients in visit.backpropagate(watched):
        for site, output in watched.items():
            values[site].append(output.detach().flatten(0, -2).to("cpu", torch.bfloat16))
            add_gram(fisher[site], gradients[site].flatten(0, -2).to(matmul_dtype(visit.compute)))
    if makes_sink(first, *(each[:, : visit.block.config.hidden_size] for each in (visit.inputs, visit.outputs))):
        fisher["up" if "up" in fisher else "qkv"] *= SINK_KL_FACTOR
    result = {}
    for site, outputs in zip(values, map(torch.cat, values.values()), strict=True):
        result[f"{site}.values"] = torch.cat([outputs, outputs[first].repeat(SINK_WEIGHT - 1, 1)])
        result[f"{site}.fisher"] = symmetrize(fisher[site]).cpu() / len(first)
    return result


def norm_samples(result: Result) -> dict[str, NormSample]:
    sites = (site for site in NORMED_SITES if f"{site}.values" in result)
    return {site: NormSample(result[f"{site}.values"], result[f"{site}.fisher"]) for site in sites}


def makes_sink(first: torch.Tensor, inputs: torch.Tensor, outputs: torch.Tensor) -> bool:
    """`inputs` and `outputs` are a block's, and `first` marks the tokens that start a window."""
    growth = outputs.norm(dim=1) / inputs.norm(dim=1)
    return bool(growth[first].median() > SINK_GROWTH * growth[~first].median())


def clipping_kl(
    samples: dict[str, NormSample], device: torch.device, basis: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """Return the KL of clipping each site's channels, [sides, channels, steps], in that basis or in their own."""
    kl = {}
    for site, sample in samples.items():
        values, fisher = (each.to(device, torch.float32) for each in sample)
        importance = fisher.diagonal()
        if basis is not None:
            basis = basis.to(device)
            values, importance = values @ basis, (fisher @ basis * basis).sum(0)
        ordered = values.sort(0).values
        lost = torch.stack([lost_variance(ordered), lost_variance(-ordered.flip(0))])
        kl[site] = (lost * importance[:, None] / 2).cpu()
    return kl


def clipping_prices(by_layer: Sequence[Result], sparsity: float | None) -> dict[str, float]:
    """Return the KL that a channel's zeros are worth at each site, at the sparsity that `choose_clips` would give."""
    active = 1 - choose_clips(by_layer, sparsity)[1]

    def price(allocator: Allocator) -> float:
        return allocator.prices_around(lambda steps: total(allocator.cost, steps) > active * len(steps))[1]

    return {site: price(_allocator(kl)) for site, kl in _by_site(by_layer).items()}


def _by_site(by_layer: Sequence[Result]) -> dict[str, torch.Tensor]:
    return {site: torch.stack([layer[site] for layer in by_layer], 1) for site in sorted(by_layer[0])}


def _allocator(kl: torch.Tensor) -> Allocator:
    """`kl` is [sides, layers, channels, steps]. Each channel is an item, and is clipped on its cheaper side."""
    cheaper_side = kl.amin(0).flatten(0, 1).double()
    return Allocator(cheaper_side, (1 - torch.arange(STEPS, dtype=torch.float64) / STEPS).expand_as(cheaper_side))


def choose_clips(by_layer: Sequence[Result], sparsity: float | None) -> tuple[list[dict[str, Clip]], float]:
    """Return the clips of each layer that give every site that sparsity at the least KL, and the sparsity."""
    by_site = _by_site(by_layer)
    allocators = {site: _allocator(kl) for site, kl in by_site.items()}

    @cache
    def steps_for(site: str, share: float) -> torch.Tensor:
        return allocators[site].for_saving(share)

    def predicted_kl(share: float) -> float:
        return sum(total(each.kl, steps_for(site, share)) for site, each in allocators.items())

    sparsity = sparsity or DEFAULT_SHARES[bisect(DEFAULT_SHARES, DEFAULT_KL, lo=1, key=predicted_kl) - 1]
    layers: list[dict[str, Clip]] = [{} for _ in by_layer]
    for site, kl in by_site.items():
        steps = steps_for(site, sparsity).view(len(layers), -1)
        # An unclipped channel gets its bias on the side that is cheaper to clip, which keeps that bias small.
        lower, upper = kl.gather(3, steps.clamp(min=1)[None, ..., None].expand(2, -1, -1, 1))[..., 0]
        for clips, shares, signs in zip(layers, steps / STEPS, torch.where(upper < lower, -1.0, 1.0), strict=True):
            clips[site] = Clip(shares, signs)
    return layers, sparsity


def clip_norm(block: Block, site: str, clip: Clip, values: torch.Tensor) -> Clipped:
    """Set the norm's biases so that a ReLU after it gives the clip's sparsity on `values`, a sample of its outputs.

    Each clipped channel is rescaled to its old variance, and its readers absorb the regression line from the clipped
    to the old values. A bypass reads the channels unclipped, so it computes exactly what it did.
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
    for fed in (each for each in NORMED_SITES if block.norm(each) is norm):
        fold_affine(block, block.clipped_readers(fed), slopes, lost)
    inverse = signs / scales, signs * floors
    fold_affine(block, block.projections("bypass") if site == "up" else [], *inverse)
    return Clipped(slopes, *inverse)


def lost_variance(values: torch.Tensor) -> torch.Tensor:
    """Return the variance that clipping makes unrecoverable, by channel and step. Each column of `values` ascends."""
    ordered, count = values.double() - values.double().mean(0), len(values)
    ranks = torch.arange(STEPS, device=values.device) * count // STEPS
    sums, squares, floors, clipped = ordered.cumsum(0), ordered.square().cumsum(0), ordered[ranks], ranks[:, None] + 1
    above = squares[-1] - squares[ranks]
    mean = (clipped * floors - sums[ranks]) / count
    variance = (above + clipped * floors.square()) / count - mean.square()
    covariance = (above + sums[ranks] * floors) / count
    # If the floor ties with the maximum, nothing is left, and the ratio would be one of two rounding errors.
    explained = (covariance.square() / variance).where(variance > 1e-10 * squares[-1] / count, 0)
    return (squares[-1] / count - explained).clamp(min=0).T.float()
