"""The structure in which the bit-plane kernels take a matrix. Fields in capitals are compile-time constants."""

from typing import Any, NamedTuple

import triton.language as tl

from relufy.formats.bit_planes import PLANES, BitPlanes
from relufy.formats.weights import Matrix


class PlanesOperand(NamedTuple):
    """The tensors are those of `BitPlanes`. Counts differ by layer, so they are no constants."""

    codes: Any
    plane_rows: Any  # The distance between planes, in rows.
    row_scales: Any
    sensitivities: Any
    cutoffs: Any
    column_scales: Any
    bias: Any
    outliers_before: Any
    outlier_rows: Any
    outlier_columns: Any
    outlier_values: Any
    exact_rows: Any
    exact_weights: Any
    outliers: Any  # One expert's number of them.
    exact: Any
    PLANES: Any
    HEIGHT: Any  # The rows of one expert.
    WIDTH: Any
    ROW_BYTES: Any  # Of one plane.


def planes_operand(matrix: Matrix) -> PlanesOperand:
    planes, (_, count, row_bytes) = matrix.format, matrix.weight.shape
    assert isinstance(planes, BitPlanes)
    return PlanesOperand(
        codes=matrix.weight,
        plane_rows=matrix.weight.stride(1) // row_bytes,
        cutoffs=tuple(map(float, matrix.cutoffs + (PLANES - count) * (0,))),
        bias=matrix.bias,
        outliers_before=planes.outliers_before,
        # Triton compiles a kernel again for an integer that is 1 or a multiple of 16, but not for a float.
        outliers=float(planes.outlier_rows.shape[1]),
        exact=float(planes.exact_rows.shape[1]),
        # The interpreter confuses an empty tensor with its neighbor in the file.
        **{name: each if each.numel() else each.new_empty(1) for name, each in planes.extras().items()},
        PLANES=tl.constexpr(count),
        HEIGHT=tl.constexpr(matrix.height),
        WIDTH=tl.constexpr(planes.columns),
        ROW_BYTES=tl.constexpr(row_bytes),
    )
