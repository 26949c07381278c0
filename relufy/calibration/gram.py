"""Gram matrices, XᵀX over tokens, and their Cholesky factors."""

import torch

from relufy.errors import NotFinite

BAND = 512


def add_gram(gram: torch.Tensor, x: torch.Tensor) -> None:
    """Accumulate XᵀX into the lower triangle of `gram`. `x` is [tokens, inputs], and sets the matmul's dtype."""
    channels = x.T.contiguous()
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(channels), BAND):
            stop = start + BAND
            gram[start:stop, :stop] += channels[start:stop] @ channels[:stop].T


def symmetrize(gram: torch.Tensor) -> torch.Tensor:
    """Copy the lower triangle to the upper one, in place."""
    for start in range(0, len(gram), BAND):
        band = slice(start, start + BAND)
        gram[:start, band] = gram[band, :start].T
        gram[band, band] = gram[band, band].tril() + gram[band, band].tril(-1).T
    return gram


def damped_cholesky(matrix: torch.Tensor, damping: float) -> torch.Tensor:
    """Add `damping` to the diagonal in place, or more if needed: sums of bf16 matmuls may not be positive definite."""
    if not matrix.sum().isfinite():  # No damping would help, and the loop would never end.
        raise NotFinite("An activation on this text")
    diagonal, failed = matrix.diagonal().clone(), True
    while failed:
        matrix.diagonal().copy_(diagonal + damping)
        root, failed = torch.linalg.cholesky_ex(matrix)
        damping *= 4
    return root
