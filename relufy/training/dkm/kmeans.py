"""Soft clustering of one matrix, with gradients, that keeps nothing of the matrix's size for the backward pass.

In bf16, a matrix has a few thousand distinct values. k-means over those, weighted by their counts, is k-means over the
matrix. A weight's bits are its index among them, so no index is stored, and there is nothing to offload or to shard.
"""

from typing import Any

import torch

ITERATIONS = 3
VALUES = 1 << 16


def soft_weights(
    weights: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, centroids: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Each weight as the mix of the centroids that it attends to, times its row's and its column's scales.

    k-means starts from `centroids`.
    """
    return _SoftWeights.apply(weights, rows, columns, centroids, temperature)


def settled(
    weights: torch.Tensor, centroids: torch.Tensor, temperature: float, iterations: int = ITERATIONS
) -> torch.Tensor:
    """Where the centroids come to."""
    _, values, counts = _distinct(_bits(weights))
    return _k_means(values, counts, centroids, temperature, iterations)


def nearest(weights: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """Each weight's index among the centroids, which ascend."""
    return torch.bucketize(weights, (centroids[1:] + centroids[:-1]) / 2, out_int32=True)


class _SoftWeights(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weights: torch.Tensor,
        rows: torch.Tensor,
        columns: torch.Tensor,
        centroids: torch.Tensor,
        temperature: float,
    ) -> torch.Tensor:
        context.save_for_backward(weights, rows, columns, centroids)
        context.temperature, bits = temperature, _bits(weights)
        present, values, counts = _distinct(bits)
        soft = _mixed(values, _k_means(values, counts, centroids, temperature), temperature)
        return _spread(soft, present, bits).view_as(weights).mul_(rows[:, None]).mul_(columns)

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """A weight changes its own soft value. Through the centroids, it changes every other one too."""
        (weights, rows, columns, centroids), temperature = context.saved_tensors, context.temperature
        present, values, counts = _distinct(bits := _bits(weights))
        with torch.enable_grad():
            own, shared = values.clone().requires_grad_(), values.clone().requires_grad_()
            soft = _mixed(own, _k_means(shared, counts, centroids, temperature), temperature)
        to_soft = (incoming * rows[:, None]).mul_(columns).flatten()
        totals = torch.bincount(bits, to_soft, VALUES)[present]
        (slopes,) = torch.autograd.grad(soft, own, torch.ones_like(soft), retain_graph=True)
        (pulls,) = torch.autograd.grad(soft, shared, totals)
        to_weights = _spread(pulls / counts, present, bits).addcmul_(to_soft, _spread(slopes, present, bits))
        to_scales = _spread(soft.detach(), present, bits).view_as(weights).mul_(incoming)
        to_rows, to_columns = (to_scales * columns).sum(1), to_scales.mul_(rows[:, None]).sum(0)
        return to_weights.view_as(weights), to_rows, to_columns, None, None


def _bits(weights: torch.Tensor) -> torch.Tensor:
    return weights.detach().bfloat16().flatten().view(torch.uint16).int()


def _distinct(bits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The patterns that occur, their values, and their counts."""
    counts = torch.bincount(bits, minlength=VALUES)
    present = counts.nonzero()[:, 0]
    return present, (present.int() << 16).view(torch.float32), counts[present].float()


def _spread(by_value: torch.Tensor, present: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return by_value.new_zeros(VALUES).index_copy_(0, present, by_value).index_select(0, bits)


def _attention(values: torch.Tensor, centroids: torch.Tensor, temperature: float) -> torch.Tensor:
    """[centroids, values]. No matrix product follows it, since autocast would round one."""
    return ((values - centroids[:, None]).square() / -temperature).softmax(0)


def _mixed(values: torch.Tensor, centroids: torch.Tensor, temperature: float) -> torch.Tensor:
    return (_attention(values, centroids, temperature) * centroids[:, None]).sum(0)


def _k_means(
    values: torch.Tensor,
    counts: torch.Tensor,
    centroids: torch.Tensor,
    temperature: float,
    iterations: int = ITERATIONS,
) -> torch.Tensor:
    for _ in range(iterations):
        mass = _attention(values, centroids, temperature) * counts
        # A trace of its own, so that a centroid without weights stays where it is.
        centroids = ((mass * values).sum(1) + 1e-6 * centroids) / (mass.sum(1) + 1e-6)
    return centroids
