"""The arithmetic of a bit-plane matmul in torch. It defines what every backend computes."""

import torch
from torch.nn import functional

from relufy.formats.bit_planes import (
    INPUT_GROUP,
    MAX_LANE_SUM,
    MULTIPLIER_BUDGET,
    STEP_ROWS,
    BitPlanes,
    decode_levels,
    hadamard,
)
from relufy.formats.weights import Matrix


def input_depths(
    x: torch.Tensor, matrix: Matrix, dense: torch.Tensor | None, experts: torch.Tensor | None = None
) -> torch.Tensor:
    """Return how many planes each input reads. A NaN reads all, and so does every nonzero input of a `dense` token.

    `experts` has each token's expert, if the matrix has several.
    """
    assert isinstance(matrix.format, BitPlanes)
    thresholds = matrix.format.thresholds(matrix.cutoffs)
    if experts is not None:
        thresholds = thresholds[experts]
    if dense is not None:
        thresholds = thresholds.where(~dense[:, None, None], 0)
    return (~(x.abs()[:, None] <= thresholds)).sum(1, dtype=torch.uint8)


def quantize_inputs(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return int8 values times their group's integer multiplier, and each token's scale, both in fp32.

    The sums of their products with the levels are exact in int32, so they depend on neither the kernel nor the batch.
    """
    groups = functional.pad(values, (0, -values.shape[1] % INPUT_GROUP)).unflatten(1, (-1, INPUT_GROUP))
    lanes = groups.unflatten(2, (-1, STEP_ROWS // 4, 2, 2))
    lane_sums = (lanes.abs().sum((3, 5)) + lanes.sum((3, 5)).abs()) / 2  # Of the sign that has the larger sum.
    steps = (groups.abs().amax(2) / 127).maximum(lane_sums.amax((2, 3)) / MAX_LANE_SUM)[..., None]
    unit = steps.sum(1, keepdim=True).clamp(min=1e-30) / (MULTIPLIER_BUDGET - 2 * groups.shape[1])
    # This rounds up. `ceil` would be unstable, since the quotient is a whole number whenever one group dominates.
    multipliers = (steps / unit + 1.25).floor()
    integers = (groups * (multipliers * unit).reciprocal()).round() * multipliers
    return integers.flatten(1)[:, : values.shape[1]], unit[:, 0]


def finish_outputs(sums: torch.Tensor, x: torch.Tensor, planes: BitPlanes) -> torch.Tensor:
    """From the scaled sums of the levels, return the outputs: rotate back, and add the exact rows and the outliers."""
    y = (hadamard(sums) * planes.column_scales)[:, : planes.columns]
    y = y.addmm(x[:, planes.exact_rows[0]], planes.exact_weights[0])
    # Unlike `index_add_`, this sums in a fixed order on a GPU.
    products = x.T[planes.outlier_rows[0]] * planes.outlier_values.T
    y.T.index_put_((planes.outlier_columns[0],), products, accumulate=True)
    return y


def multiply_planes(x: torch.Tensor, matrix: Matrix, dense: torch.Tensor | None) -> torch.Tensor:
    """Return the matmul without its bias, for inputs that are already normalized and thresholded."""
    planes, depths = matrix.format, input_depths(x, matrix, dense)
    assert isinstance(planes, BitPlanes)
    integers, unit = quantize_inputs((x * planes.row_scales).where(depths > 0, 0))
    sums = x.new_zeros(len(x), planes.stored_columns)
    for rows in planes.slabs(matrix.weight):
        for depth in range(1, planes.planes + 1):
            sums.addmm_(
                integers[:, rows].where(depths[:, rows] == depth, 0), decode_levels(matrix.weight[rows], depth).float()
            )
    return finish_outputs(sums * unit, x, planes)
