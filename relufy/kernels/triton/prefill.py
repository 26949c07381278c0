"""Prefill on a GPU. Many tokens have few zero activations in common, so they use cuBLAS and torch's fused attention."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from relufy.formats.weight_formats import pad_to_groups
from relufy.formats.weights import Matrix
from relufy.kernels import reference
from relufy.kernels.batch import GPU_SLAB
from relufy.models.spec import ModelConfig

# Dequantizes a matrix's columns, from a given column on, into a slab whose rows hold whole groups.
Unpack = Callable[[Matrix, int, torch.Tensor], None]


def multiply(x: torch.Tensor, matrix: Matrix, unpack: Unpack) -> torch.Tensor:
    """Return the matmul in fp32. Weights that are not in the dtype of `x` are converted one slab at a time."""
    y = x.new_empty(len(x), matrix.outputs, dtype=torch.float32)
    step = matrix.outputs if matrix.format.storage == x.dtype else pad_to_groups(max(1, GPU_SLAB // matrix.inputs))
    for outputs in (slice(first, min(first + step, matrix.outputs)) for first in range(0, matrix.outputs, step)):
        y[:, outputs] = x @ _slab(matrix, outputs, x.dtype, unpack)
    return y


def attend(
    config: ModelConfig, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
) -> torch.Tensor:
    """Compute `reference.attend` in the dtype of the queries."""
    if config.score_cap:  # No fused kernel supports soft-capping.
        return reference.attend(config, queries.float(), keys, values, visible)
    # CUDA's flash attention takes no mask, and its memory-efficient kernel has no grouped-query attention. Given both,
    # torch holds three copies of the scores. A group's heads are therefore folded into the token axis of one head.
    folded, keys, values = (each.to(queries.dtype).contiguous()[None] for each in (queries.flatten(1, 2), keys, values))
    mask = visible.repeat(queries.shape[1], 1)
    mixed = functional.scaled_dot_product_attention(folded, keys, values, mask, scale=config.score_scale)
    return mixed.reshape(queries.shape)


def _slab(matrix: Matrix, outputs: slice, dtype: torch.dtype, unpack: Unpack) -> torch.Tensor:
    """Return the weights of those outputs as [in, out]."""
    if not matrix.format.encoding.packed:
        return (matrix.weight if matrix.in_out else matrix.weight.T)[:, outputs].to(dtype)
    part = matrix if matrix.in_out else replace(matrix, weight=matrix.weight[outputs])
    first, columns = (outputs.start, outputs.stop - outputs.start) if matrix.in_out else (0, matrix.inputs)
    slab = part.weight.new_empty(len(part.weight), pad_to_groups(columns), dtype=dtype)
    unpack(part, first, slab)
    return slab[:, :columns] if matrix.in_out else slab[:, :columns].T
