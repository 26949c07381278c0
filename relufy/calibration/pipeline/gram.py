"""Sums of `x x^T` over tokens, and their Cholesky factors."""

import torch

from relufy.errors import NotFinite

BAND = 512


def add_gram(gram: torch.Tensor, x: torch.Tensor) -> None:
    """To the lower triangle alone, which is half the work. The products are in the dtype of `x`, [tokens, inputs]."""
    channels = x.T.contiguous()
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(channels), BAND):
            stop = start + BAND
            gram[start:stop, :stop] += channels[start:stop] @ channels[:stop].T


def mirrored(gram: torch.Tensor) -> torch.Tensor:
    """The whole matrix, in the place of its lower triangle."""
    return gram.tril_().add_(gram.tril(-1).T)


def damped_root(matrix: torch.Tensor, damping: float) -> torch.Tensor:
    """With `damping` on the diagonal, or more: sums of bf16 products can be short of positive definite."""
    if not matrix.isfinite().all():  # No damping would help, and the loop would never end.
        raise NotFinite("An activation on this text")
    diagonal, failed = matrix.diagonal().clone(), True
    while failed:
        matrix.diagonal().copy_(diagonal + damping)
        root, failed = torch.linalg.cholesky_ex(matrix)
        damping *= 4
    return root
