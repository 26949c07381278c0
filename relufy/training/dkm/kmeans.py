"""Soft clustering of one matrix, with gradients, that saves no matrix-sized tensor for the backward pass.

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
    """Return each weight as an attention-weighted mix of the centroids, times its row and column scales.

    k-means starts from `centroids`.
    """
    return _SoftWeights.apply(weights, rows, columns, centroids, temperature)


def settled(
    weights: torch.Tensor, centroids: torch.Tensor, temperature: float, iterations: int = ITERATIONS
) -> torch.Tensor:
    """Return the centroids after the k-means iterations."""
    _, values, counts = _distinct(_bits(weights))
    return _k_means(values, counts, centroids, temperature, iterations)


def nearest(weights: torch.Tensor, centroids: torch.Tensor) -> torch.Tensor:
    """Return the index of each weight's nearest centroid. The centroids must be in ascending order."""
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
        grad_soft = (incoming * rows[:, None]).mul_(columns).flatten()
        totals = torch.bincount(bits, grad_soft, VALUES)[present]
        (slopes,) = torch.autograd.grad(soft, own, torch.ones_like(soft), retain_graph=True)
        (pulls,) = torch.autograd.grad(soft, shared, totals)
        grad_weights = _spread(pulls / counts, present, bits).addcmul_(grad_soft, _spread(slopes, present, bits))
        grad_scales = _spread(soft.detach(), present, bits).view_as(weights).mul_(incoming)
        grad_rows, grad_columns = (grad_scales * columns).sum(1), grad_scales.mul_(rows[:, None]).sum(0)
        return grad_weights.view_as(weights), grad_rows, grad_columns, None, None


def _bits(weights: torch.Tensor) -> torch.Tensor:
    return weights.detach().bfloat16().flatten().view(torch.uint16).int()


def _distinct(bits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the bit patterns that occur, their values, and their counts."""
    counts = torch.bincount(bits, minlength=VALUES)
    present = counts.nonzero()[:, 0]
    return present, (present.int() << 16).view(torch.float32), counts[present].float()


def _spread(by_value: torch.Tensor, present: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return by_value.new_zeros(VALUES).index_copy_(0, present, by_value).index_select(0, bits)


def _attention(values: torch.Tensor, centroids: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return [centroids, values]. Callers must not use it in a matmul, which autocast would downcast."""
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
        # Each centroid has a tiny mass of its own, so that an empty cluster stays where it is.
        centroids = ((mass * values).sum(1) + 1e-6 * centroids) / (mass.sum(1) + 1e-6)
    return centroids
