"""Many tokens on a GPU. They have few zeros in common, so they go to cuBLAS and to torch's fused attention."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from relufy.formats.packing import GROUP, count_groups
from relufy.formats.weights import Matrix
from relufy.kernels import reference
from relufy.kernels.batch import GPU_SLAB
from relufy.models.families.family import ModelConfig

# It fills a slab, whose rows hold whole groups, with a packed matrix's columns from a first one on.
Unpack = Callable[[Matrix, int, torch.Tensor], None]


def multiply(x: torch.Tensor, matrix: Matrix, unpack: Unpack) -> torch.Tensor:
    """Return the product in fp32. Weights in another format than that of `x` are widened a slab at a time."""
    y = x.new_empty(len(x), matrix.outputs, dtype=torch.float32)
    step = matrix.outputs if matrix.weight.dtype == x.dtype else count_groups(max(1, GPU_SLAB // matrix.inputs)) * GROUP
    for outputs in (slice(first, min(first + step, matrix.outputs)) for first in range(0, matrix.outputs, step)):
        y[:, outputs] = x @ _slab(matrix, outputs, x.dtype, unpack)
    return y


def attend(
    config: ModelConfig, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, seen: torch.Tensor
) -> torch.Tensor:
    """Compute `reference.attend` in the dtype of the queries."""
    if config.score_cap:  # No fused kernel caps its scores.
        return reference.attend(config, queries.float(), keys, values, seen)
    # CUDA's flash kernel takes no mask, and its memory-efficient one no grouped queries. Given both, torch holds all
    # the scores three times over. So the heads of a group go in as further tokens of one head.
    folded, keys, values = (each.to(queries.dtype).contiguous()[None] for each in (queries.flatten(1, 2), keys, values))
    mask = seen.repeat(queries.shape[1], 1)
    mixed = functional.scaled_dot_product_attention(folded, keys, values, mask, scale=config.score_scale)
    return mixed.reshape(queries.shape)


def _slab(matrix: Matrix, outputs: slice, dtype: torch.dtype, unpack: Unpack) -> torch.Tensor:
    """Return the weights of those outputs as [in, out]."""
    if not matrix.packing:
        return (matrix.weight if matrix.in_out else matrix.weight.T)[:, outputs].to(dtype)
    part = matrix if matrix.in_out else replace(matrix, weight=matrix.weight[outputs])
    first, columns = (outputs.start, outputs.stop - outputs.start) if matrix.in_out else (0, matrix.inputs)
    slab = part.weight.new_empty(len(part.weight), count_groups(columns) * GROUP, dtype=dtype)
    unpack(part, first, slab)
    return slab[:, :columns] if matrix.in_out else slab[:, :columns].T
