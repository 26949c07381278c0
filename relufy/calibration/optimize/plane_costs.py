"""Quantizing a matrix to bit planes, and estimating the KL of reading less of each plane.

An input `x` whose row has an error adds `x ** 2` times that error's cost to the KL. Each plane lowers the cost by a
*gain*, so it is most worth reading where `x ** 2` times the gain is largest. A gain's square root is a *sensitivity*.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn import functional

from relufy import onednn
from relufy.calibration.pipeline.sensitivity import SAMPLED_VALUES, STEPS
from relufy.calibration.quantization.planes import TINY, Quantized, quantize_planes
from relufy.formats.bit_planes import PLANES, BitPlanes
from relufy.formats.weights import Matrix

MAX_EXACT_ROWS = 16
# Each output's Fisher information is shrunk toward the mean of all: by a share, and by a prior for rare experts.
FISHER_FLOOR, PRIOR_TOKENS = 0.05, 8
SLOPE_EVERY = 3  # The gradient at the inputs costs a matmul, so it is computed for one token in this many.


class Samples(NamedTuple):
    """What one expert saw of the calibration text."""

    inputs: torch.Tensor  # [tokens, inputs]
    gradients: torch.Tensor  # [tokens, outputs], of the loss on labels that were sampled from the model.
    sinks: torch.Tensor  # [tokens] in bool. Attention sinks read every plane.


class PlaneCosts(NamedTuple):
    """KL is in nats per token. Step `n` leaves a plane unread for the `n` percent of the inputs that need it least."""

    kl: torch.Tensor  # [PLANES, STEPS + 1]. The last is that of never reading the plane.
    cutoffs: torch.Tensor  # [PLANES, STEPS]
    density: torch.Tensor  # [PLANES, STEPS], the share that is read. Exact zeros never are.
    residual_kl: torch.Tensor  # [exact rows + 1]: of reading all planes, by how many of the exact rows are kept.


def estimate_planes(stacked: torch.Tensor, samples: list[Samples], tokens: int) -> tuple[Matrix, PlaneCosts]:
    """Return the experts' matrix with all planes and all candidates for exact rows, which `trimmed` chooses from."""
    squares = torch.stack([each.gradients[~each.sinks].float().square_().sum(0) for each in samples])
    counts = torch.tensor([len(each.sinks) for each in samples], device=squares.device)[:, None]
    mean = squares.sum() / (counts.sum() * squares.shape[1]) + TINY
    fishers = (squares + PRIOR_TOKENS * mean) / (counts + PRIOR_TOKENS) + FISHER_FLOOR * mean
    experts = [_Expert(*each) for each in zip(stacked.chunk(len(samples)), fishers, samples, strict=True)]

    residuals = torch.stack([each.residuals for each in experts]) / tokens
    largest, exact_rows = residuals.topk(min(MAX_EXACT_ROWS, residuals.shape[1]))
    residual_kl = (residuals.sum() - functional.pad(largest.sum(0).cumsum(0), (1, 0))).clamp(min=0)
    curves = [_curve(experts, plane, tokens) for plane in range(PLANES)]
    kl, cutoffs, density = (torch.stack(each).cpu() for each in zip(*curves, strict=True))
    exact_weights = torch.stack([each.weights(rows) for each, rows in zip(experts, exact_rows, strict=True)])
    return _as_matrix(experts, exact_rows, exact_weights), PlaneCosts(kl, cutoffs, density, residual_kl.cpu())


def trimmed(matrix: Matrix, planes: int, exact_rows: int) -> Matrix:
    """Return a matrix from `estimate_planes` with only its first planes and exact rows."""
    whole = matrix.format
    assert isinstance(whole, BitPlanes)
    rows, weights = whole.exact_rows[:, :exact_rows], whole.exact_weights[:, :exact_rows]
    row_scales, sensitivities = whole.row_scales.scatter(1, rows.long(), 0), whole.sensitivities[:, :planes]
    kept = replace(
        whole, planes=planes, row_scales=row_scales, sensitivities=sensitivities, exact_rows=rows, exact_weights=weights
    )
    return Matrix(matrix.weight[:, :planes], kept)


class _Expert:
    def __init__(self, stored: torch.Tensor, fisher: torch.Tensor, samples: Samples) -> None:
        self._stored, weights = stored, stored.to(fisher.device, torch.float32, copy=True)
        self.quantized = quantized = quantize_planes(weights, fisher)
        ordinary = (~samples.sinks).nonzero()[:, 0]
        few = ordinary[::SLOPE_EVERY]
        dropping = _dropping_costs(weights, quantized, samples.inputs[few].float(), samples.gradients[few].float())
        # A row's noise cannot matter much more than the row itself does.
        costs = quantized.errors * (2 * dropping / (quantized.errors[0] + TINY)).clamp(max=1)
        costs[0] = dropping
        self.gains = (-costs.diff(dim=0)).maximum(1e-3 * costs[1:]) + TINY

        # Tokens differ in their gradients. Those with massive activations have tiny ones.
        scales = quantized.column_scales[: weights.shape[1]]
        energy = torch.cat([(each.float() * scales).square().sum(1) for each in samples.gradients.split(256)])
        self.token_weights = energy / ((energy[ordinary] if len(ordinary) else energy).mean() + TINY)
        self.inputs, self.ordinary = samples.inputs, ordinary
        self.energy = self.token_weights @ samples.inputs.float().square()
        self.residuals = self.energy * costs[PLANES] / 2

    def weights(self, rows: torch.Tensor) -> torch.Tensor:
        """Return those rows without their outliers."""
        weights = self._stored[rows.cpu()].to(rows.device, torch.float32)
        places, outliers = (rows[:, None] == self.quantized.outlier_rows).nonzero(as_tuple=True)
        weights[places, self.quantized.outlier_columns[outliers]] = 0
        return weights


def _dropping_costs(
    weights: torch.Tensor, quantized: Quantized, x: torch.Tensor, gradients: torch.Tensor
) -> torch.Tensor:
    """Return twice the KL of dropping each input, for each unit of its square."""
    diagonal = quantized.errors[0]
    if not len(x) or not (slopes := onednn.matmul(gradients, weights)).any():
        return diagonal
    # The inputs' own gradients are noisy on so little text, so the diagonal estimate has half of the say.
    measured = slopes.square().mean(0)
    costs = measured.sqrt() * (diagonal * (measured.mean() / (diagonal.mean() + TINY))).sqrt()
    # At a fragile site, the losses of a token's small inputs add up in step and not at random.
    expected = x.square() * costs
    sample = expected.flatten()[:: expected.numel() // SAMPLED_VALUES | 1]
    small = expected <= sample[sample > 0].quantile(0.25) if sample.any() else expected < 0
    coherence = (x * slopes * small).sum(1).square().sum() / ((expected * small).sum() + TINY)
    return costs * coherence.clamp(min=1)


def _curve(experts: list[_Expert], plane: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return a plane's KL, cutoff and density at each step, from a sample of the inputs."""
    generator, scores, weights = torch.Generator().manual_seed(0), [], []
    total = sum(len(each.ordinary) * each.inputs.shape[1] for each in experts)
    for each in (each for each in experts if len(each.ordinary)):
        sizes = len(each.ordinary), each.inputs.shape[1]
        count = -(-sizes[0] * sizes[1] * SAMPLED_VALUES // (4 * total))
        token, row = (torch.randint(size, (count,), generator=generator).to(each.inputs.device) for size in sizes)
        scores.append(each.inputs[each.ordinary[token], row].float().abs() * each.gains[plane, row].sqrt())
        weights.append(each.token_weights[each.ordinary[token]])
    values, order = torch.cat(scores).sort()
    cutoffs = values[torch.arange(STEPS, device=values.device) * len(values) // STEPS]
    cutoffs[0] = 0
    skipped = torch.searchsorted(values, cutoffs, right=True)
    sums = (
        functional.pad((values.double().square() * torch.cat(weights)[order]).cumsum(0), (1, 0)) * total / len(values)
    )
    whole = torch.stack([each.energy @ each.gains[plane] for each in experts]).sum().double().maximum(sums[-1])
    return torch.cat([sums[skipped], whole[None]]) / (2 * tokens), cutoffs, 1 - skipped / len(values)


def _as_matrix(experts: list[_Expert], exact_rows: torch.Tensor, exact_weights: torch.Tensor) -> Matrix:
    parts = [each.quantized for each in experts]
    most = max(len(each.outlier_rows) for each in parts)

    def stacked(name: str) -> torch.Tensor:
        tensors = [getattr(each, name) for each in parts]
        # Experts with fewer outliers get zeros in column 0.
        return torch.stack([functional.pad(each, (("outlier" in name) * (most - len(each)), 0)) for each in tensors])

    extras = {name: stacked(name) for name in Quantized._fields if name not in ("codes", "errors")}
    extras["sensitivities"] = torch.stack([each.gains.sqrt() for each in experts]).bfloat16()
    extras |= {"exact_rows": exact_rows.int(), "exact_weights": exact_weights}
    packing = BitPlanes(exact_weights.shape[2], PLANES, **{name: each.cpu() for name, each in extras.items()})
    return Matrix(packing.from_stored(torch.cat([each.codes.cpu() for each in parts], 1)), packing)
