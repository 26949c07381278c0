"""The structures that the bit-plane kernels take. Fields in capitals are compile-time constants."""

from typing import Any, NamedTuple

import triton.language as tl

from relufy.formats.bit_planes import PLANES, BitPlanes
from relufy.formats.weights import Matrix


class PlanesOperand(NamedTuple):
    """The tensors are those of `BitPlanes`, or None if empty. Counts differ by layer, so they are no constants."""

    codes: Any
    plane_rows: Any  # The distance between planes, in rows.
    row_scales: Any
    sensitivities: Any
    cutoffs: Any
    column_scales: Any
    bias: Any
    outlier_rows: Any
    outlier_columns: Any
    outlier_values: Any
    outliers: Any
    exact_rows: Any
    exact_weights: Any
    exact: Any
    PLANES: Any
    HEIGHT: Any  # The rows of one expert.
    WIDTH: Any
    ROW_BYTES: Any  # Of one plane.


class QuantizedInputs(NamedTuple):
    """What `quantize_inputs` stores for each token."""

    floats: Any  # [tokens, inputs], after the norm and the threshold.
    integers: Any  # [tokens, inputs] in int8.
    depths: Any  # [tokens, inputs] in int8.
    steps: Any  # [tokens, groups], what an integer of each group stands for.


def planes_operand(matrix: Matrix) -> PlanesOperand:
    planes, (_, count, row_bytes) = matrix.format, matrix.weight.shape
    assert isinstance(planes, BitPlanes)
    return PlanesOperand(
        codes=matrix.weight,
        plane_rows=matrix.weight.stride(1) // row_bytes,
        cutoffs=tuple(map(float, matrix.cutoffs + (PLANES - count) * (0,))),
        bias=matrix.bias,
        outliers=planes.outlier_rows.shape[1],
        exact=planes.exact_rows.shape[1],
        **{name: each if each.numel() else None for name, each in planes.extras().items()},
        PLANES=tl.constexpr(count),
        HEIGHT=tl.constexpr(matrix.height),
        WIDTH=tl.constexpr(planes.columns),
        ROW_BYTES=tl.constexpr(row_bytes),
    )
