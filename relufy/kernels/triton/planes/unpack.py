"""Dequantizing bit planes at full depth, for the cuBLAS matmuls of a prefill."""

import triton
import triton.language as tl

from relufy.kernels.triton.loads import load_once, side_by_side
from relufy.kernels.triton.planes.inputs import place_value
from relufy.kernels.triton.planes.operands import PlanesOperand
from relufy.kernels.triton.planes.outputs import BLOCK, STAGES, load_column_scales

STEP = tl.constexpr(16)  # The outliers that are added at once.


@triton.jit(do_not_specialize=["first"])
def unpack_planes(matrix: PlanesOperand, y: tl.tensor, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> None:
    """Fill `y`, [rows, count], with the weights from column `first` on. A program takes ROWS of one block."""
    DTYPE: tl.constexpr = y.dtype.element_ty
    rows, offsets = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    left, inside = (first // BLOCK + tl.program_id(0)) * BLOCK, rows < matrix.HEIGHT
    levels = tl.zeros([ROWS, BLOCK // 4, 2, 2], tl.int32)
    for plane in tl.static_range(matrix.PLANES):
        starts = matrix.codes + (plane * matrix.plane_rows + rows).to(tl.int64) * matrix.ROW_BYTES + left // 4
        codes = load_once(starts + tl.arange(0, BLOCK // 4)[None, :], inside).to(tl.int32)
        levels += (2 * (side_by_side(codes, codes >> 2, codes >> 4, codes >> 6) & 3) - 3) * place_value(plane)
    # Levels and signs are small integers, so this product is exact.
    weights = tl.dot(tl.reshape(levels, [ROWS, BLOCK]).to(DTYPE), _signs().to(DTYPE), input_precision="ieee")
    weights *= tl.load(matrix.row_scales + rows, inside, 0.0) * load_column_scales(matrix, 0, left + offsets)

    done, stop = (
        tl.load(matrix.outliers_before + left),
        tl.load(matrix.outliers_before + tl.minimum(left + BLOCK, matrix.WIDTH)),
    )
    while done < stop:
        entries = done + tl.arange(0, STEP)
        own_rows = tl.load(matrix.outlier_rows + entries, entries < stop, -1)[None, :] == rows
        own_columns = tl.load(matrix.outlier_columns + entries, entries < stop, -1)[:, None] == left + offsets
        values = tl.where(own_columns, tl.load(matrix.outlier_values + entries, entries < stop, 0.0)[:, None], 0.0)
        weights = tl.dot(own_rows.to(DTYPE), values.to(DTYPE), weights, input_precision="ieee")
        done += STEP
    done, stop = 0, tl.cast(matrix.exact, tl.int32)
    while done < stop:
        entries = done + tl.arange(0, STEP)
        own_rows = tl.load(matrix.exact_rows + entries, entries < stop, -1)[None, :] == rows
        places = entries[:, None] * matrix.WIDTH + left + offsets
        values = tl.load(
            matrix.exact_weights + places, (entries[:, None] < stop) & (left + offsets < matrix.WIDTH), 0.0
        )
        weights = tl.dot(own_rows.to(DTYPE), values.to(DTYPE), weights, input_precision="ieee")
        done += STEP
    columns = tl.program_id(0) * BLOCK + offsets
    tl.store(y + rows * count + columns, weights, inside & (columns < count))


@triton.jit
def _signs() -> tl.tensor:
    """Return the Hadamard matrix, with its rows in the order of a block's fields."""
    at = tl.arange(0, BLOCK)
    shared, parity = (at % 4 * (BLOCK // 4) + at // 4)[:, None] & at[None, :], tl.zeros([BLOCK, BLOCK], tl.int32)
    for bit in tl.static_range(STAGES):
        parity ^= shared >> bit
    return 1 - 2 * (parity & 1)
