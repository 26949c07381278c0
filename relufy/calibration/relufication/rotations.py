"""Learning a basis of the residual stream for each run of layers, in which a ReLU after the norms is cheap.

Clipping is cheap only in channels that are skewed or unimportant, and few of a model's own channels are either. Adam
lowers the variance of the clipped tails, weighted by their Fisher information, and a Cayley step keeps the basis
orthogonal. LaRoSA (Liu et al., arXiv 2507.01299) and SpinQuant (Liu et al., arXiv 2405.16406) rotate for other rules.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from relufy.calibration.pipeline.batches import matmul_dtype
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.calibration.relufication.clipping import STEPS, NormSample, clipping_kl, clipping_prices

ROTATION_TOKENS = 8192  # The sample that the bases are learned on.
RUN_LAYERS = 5  # A change of basis costs as many weights as a bypass.
MAX_STEPS, STEP_TOKENS = 320, 384  # A narrower model takes a step for each channel.
LEARNING_RATE = 0.1  # It is divided by the square root of the hidden size, like an entry of the basis.
CHOICE_EVERY, CHOICE_TOKENS = 32, 768  # How often each channel's clipping is chosen again, and on how many tokens.
UNCLIPPED = -1e3  # A floor in standard deviations. A sample's minimum would still clip rare tokens.


def runs_of(layers: int) -> list[range]:
    """Return the runs of layers that share a basis. The first layer keeps that of the embeddings, which may be tied."""
    count = math.ceil((layers - 1) / RUN_LAYERS)
    return [range(1 + run * (layers - 1) // count, 1 + (run + 1) * (layers - 1) // count) for run in range(count)]


def rotated_layers(layers: int) -> tuple[int, ...]:
    """Return the layers after which the basis changes."""
    return 0, *(run[-1] for run in runs_of(layers))


def learn_bases(
    pipeline: Pipeline, samples: Sequence[dict[str, NormSample]], sparsity: float | None, seed: int
) -> list[torch.Tensor]:
    """Return the basis of each layer, and then that of the final norm, which is the original's."""
    runs, bases, compute = runs_of(len(samples)), [torch.eye(pipeline.source.config.hidden_size)], pipeline.compute
    prices = clipping_prices([clipping_kl(layer, compute.device) for layer in samples], sparsity)

    def learn(run: range) -> Result:
        priced = [(sample, prices[site]) for layer in run for site, sample in samples[layer].items()]
        keeps_mean, generator = not pipeline.source.config.rms_norm, torch.Generator().manual_seed(seed)
        return {"basis": learn_basis(priced, keeps_mean, compute.device, matmul_dtype(compute), generator).cpu()}

    for index, run in enumerate(runs):
        pipeline.progress("Learning rotations", index, len(runs))
        bases += [pipeline.cache.get(f"basis-{index}", partial(learn, run))["basis"]] * len(run)
    pipeline.progress("Learning rotations", len(runs), len(runs))
    return [*bases, bases[0]]


def learn_basis(
    priced: Sequence[tuple[NormSample, float]],
    keeps_mean: bool,
    device: torch.device,
    dtype: torch.dtype,
    generator: torch.Generator,
) -> torch.Tensor:
    """`priced` has each norm's sample, with the KL that a channel's zeros are worth. Matmuls are in `dtype`."""
    values = [(each.values - each.values.float().mean(0)).to(device, dtype) for each, _ in priced]
    norms = [
        _Norm(x, (each.fisher / price).to(device, dtype), generator)
        for x, (each, price) in zip(values, priced, strict=True)
    ]
    basis = identity = torch.eye(values[0].shape[1], device=device)
    move, steps = torch.zeros_like(identity), min(MAX_STEPS, len(basis))
    optimizer = torch.optim.Adam([move], LEARNING_RATE / len(basis) ** 0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for step in range(steps):
        narrow, gradient = basis.to(dtype), torch.zeros_like(basis)
        for norm in norms:
            if step % CHOICE_EVERY == 0:
                norm.choose_clips(narrow)
            gradient += norm.gradient(narrow)
        gradient = (narrow.T @ gradient.to(dtype)).float()
        move.grad = gradient - gradient.T
        optimizer.step()
        schedule.step()
        if keeps_mean:
            move -= move.mean(0) + move.mean(1, keepdim=True)
        basis = basis @ torch.linalg.solve(identity - move, identity + move)
        move.zero_()
    optimizer.state.clear()  # An optimizer is part of a reference cycle.
    return basis


class _Norm:
    """One norm's centered outputs, and their Fisher matrix over the price of zeros."""

    def __init__(self, values: torch.Tensor, fisher: torch.Tensor, generator: torch.Generator) -> None:
        self._values, self._fisher, self._generator = values, fisher, generator

    def choose_clips(self, basis: torch.Tensor) -> None:
        """Give each channel the sign and the floor, in standard deviations, whose zeros are worth the most."""
        rotated = (self._draw(CHOICE_TOKENS) @ basis).float()
        ordered, shares = rotated.sort(0).values, torch.arange(0, STEPS, 2, device=basis.device) / STEPS
        ranks, deviations = (shares * len(rotated)).long(), _rms(rotated)
        floors = torch.cat([ordered[ranks], -ordered[-1 - ranks]]) / deviations
        floors[:: len(shares)] = UNCLIPPED
        signs = torch.tensor([1.0, -1.0], device=basis.device).repeat_interleave(len(shares))
        tails = ((floor * deviations - sign * rotated).relu_() for sign, floor in zip(signs, floors, strict=True))
        lost = torch.stack([_rms(tail - tail.mean(0)).square() for tail in tails])
        importance = (self._fisher @ basis * basis).sum(0, dtype=torch.float32)
        best = (lost * importance / 2 - shares.repeat(2)[:, None]).argmin(0)
        self._signs, self._floors = signs[best], floors.gather(0, best[None])[0]

    def gradient(self, basis: torch.Tensor) -> torch.Tensor:
        """Return the gradient of the estimated KL on a minibatch. Autograd would repeat the largest matmul."""
        inputs, weighted = self._draw(STEP_TOKENS), (self._fisher @ basis).float()
        rotated = (inputs @ basis).float().mul_(self._signs)
        importance, deviations = (weighted * basis).sum(0), _rms(rotated)
        tails = (self._floors * deviations - rotated).relu_()
        centered = tails - tails.mean(0)
        lost = (tails * centered).mean(0)
        centered *= tails.sign_()
        # The first term is there because a floor scales with its channel's deviation.
        by_rotated = rotated.mul_(self._floors * centered.mean(0) / deviations).sub_(centered)
        by_rotated *= importance * self._signs / len(inputs)
        return weighted.mul_(lost).add_(inputs.T @ by_rotated.to(inputs.dtype))

    def _draw(self, tokens: int) -> torch.Tensor:
        rows = torch.randint(len(self._values), (tokens,), generator=self._generator)
        return self._values[rows.to(self._values.device)]


def _rms(values: torch.Tensor) -> torch.Tensor:
    return values.square().mean(0).sqrt().clamp(min=1e-12)
