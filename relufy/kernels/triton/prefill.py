"""Matmuls for prefill. Many tokens have few zero activations in common, so they use cuBLAS."""

from collections.abc import Callable
from dataclasses import replace

import torch

from relufy.formats.bit_planes import HADAMARD
from relufy.formats.weight_formats import pad_to_groups
from relufy.formats.weights import Matrix
from relufy.kernels.batch import GPU_SLAB

# Dequantizes a matrix's columns, from a given column on, into a slab whose rows hold whole groups.
Unpack = Callable[[Matrix, int, torch.Tensor], None]


def multiply(x: torch.Tensor, matrix: Matrix, unpack: Unpack) -> torch.Tensor:
    """Return the matmul in the dtype of `x`. Weights in any other format are converted one slab at a time."""
    y = x.new_empty(len(x), matrix.outputs)
    step = matrix.outputs if matrix.format.storage == x.dtype else _slab_outputs(matrix)
    for outputs in (slice(first, min(first + step, matrix.outputs)) for first in range(0, matrix.outputs, step)):
        torch.mm(x, _slab(matrix, outputs, x.dtype, unpack), out=y[:, outputs])
    return y if matrix.bias is None else y + matrix.bias


def _slab_outputs(matrix: Matrix) -> int:
    return max(1, GPU_SLAB // matrix.inputs // HADAMARD) * HADAMARD  # A block of the rotation has whole groups.


def _slab(matrix: Matrix, outputs: slice, dtype: torch.dtype, unpack: Unpack) -> torch.Tensor:
    """Return the weights of those outputs as [in, out]."""
    if not matrix.format.encoding.packed:
        return (matrix.weight if matrix.in_out else matrix.weight.T)[:, outputs].to(dtype)
    part = matrix if matrix.in_out else replace(matrix, weight=matrix.weight[outputs])
    first, columns = (outputs.start, outputs.stop - outputs.start) if matrix.in_out else (0, matrix.inputs)
    slab = part.weight.new_empty(len(part.weight), pad_to_groups(columns), dtype=dtype)
    unpack(part, first, slab)
    return slab[:, :columns] if matrix.in_out else slab[:, :columns].T
